"""The decorator that keeps `torch.compile` out of a function."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch

_F = TypeVar("_F", bound=Callable[..., object])


def uncompiled(function: _F) -> _F:
    try:
        from torch._compile import _disable_dynamo as disable
    except ImportError:  # The public one imports the compiler at once, which takes a second.
        return cast(_F, torch.compiler.disable(function))
    return cast(_F, disable(function))
