"""Cheap checks that a value which a rule has read is still the same. They run at every step."""

import math
from collections.abc import Callable, Collection
from numbers import Number
from operator import is_
from types import BuiltinMethodType, MethodType
from typing import Any

import torch

Check = Callable[[], bool]
PLAIN = (Number, str, bytes, type(None))
_LARGEST_TENSOR = 1024
"""A larger one is known by its version, which is cheaper than its contents."""


def is_array(thing: Any) -> bool:
    return hasattr(type(thing), "tolist") and hasattr(type(thing), "shape")


def _same(now: Any, seen: Any) -> bool:
    # repr tells 0.0 from -0.0, and finds NaN equal to itself.
    is_plain = type(now) is type(seen) and isinstance(now, PLAIN)
    return now is seen or (is_plain and repr(now) == repr(seen))


def _contents(value: Any) -> Any:
    """Something to compare with ==. It shares no memory with the value."""
    if isinstance(value, MethodType | BuiltinMethodType):
        return value
    if isinstance(value, PLAIN):
        return type(value), repr(value)
    if isinstance(value, torch.Tensor):
        is_large = value.numel() > _LARGEST_TENSOR and not value.is_inference()
        return value.shape, (value.data_ptr(), value._version) if is_large else repr(value.tolist())
    if is_array(value):
        return value.shape, value.tobytes() if math.prod(value.shape) else b""
    if isinstance(value, list | tuple | dict):
        return [_contents(part) for part in (value.items() if isinstance(value, dict) else value)]
    return id(value)


def same_object(read: Callable[..., Any], *arguments: Any) -> Check:
    seen = read(*arguments)
    return lambda: (now := read(*arguments)) is seen or _same(now, seen)


def same_contents(read: Callable[..., Any], *arguments: Any) -> Check:
    """For an array, or for what is made anew each time that it is read."""
    kept = read(*arguments)  # So that no other object takes the id of one of its parts.
    seen = _contents(kept), kept
    return lambda: bool(_contents(read(*arguments)) == seen[0])


def same_items(items: Collection[Any]) -> Check:
    seen = list(items)
    return lambda: (
        len(items) == len(seen) and (all(map(is_, items, seen)) or all(map(_same, items, seen)))
    )
