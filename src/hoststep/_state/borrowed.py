"""Loads state without copying it, and yet never writes into a checkpoint that its caller keeps.

A load borrows the tensors that `torch.load` made. Before anything writes to one, it is settled:
copied if the checkpoint still has it, and otherwise simply kept.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.weak import WeakIdKeyDictionary

_borrowed = WeakIdKeyDictionary()


def may_borrow(tensor: Tensor) -> bool:
    """Whether it is as `torch.load` left it. Any other may be a running optimizer's, or NumPy's."""
    plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.is_shared()
    as_loaded = plain and not tensor.is_inference() and tensor._version == 1
    return as_loaded and not tensor.untyped_storage().resizable()


def borrow(tensor: Tensor) -> Tensor:
    _borrowed[alias := tensor.detach()] = True
    return alias


def _users(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def settle(values: Iterable[Any]) -> None:
    for value in values if _borrowed else ():
        if isinstance(value, Tensor) and value in _borrowed:
            with torch.inference_mode(False):
                if _users(value) > _users(torch.empty(1, device="cpu")):
                    value.data = value.clone()
                increment_version(value)  # So that no other optimizer borrows it from this one.
            del _borrowed[value]
