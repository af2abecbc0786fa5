"""What keeps a tensor from being read or written. torch's own copies do not look, and crash."""

from collections.abc import Sequence

import torch

from hoststep._backends.memory import check_backed, is_wrapper, overlaps_itself
from hoststep._placement.overlap import lie_apart

# In torch's words for an expanded tensor.
_OVERLAPS = "more than one element of the tensor refers to a single memory location; use a clone()"


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The strided CPU tensors that hold its values, as far as it tells."""
    if is_wrapper(tensor):
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        members = (getattr(tensor, name) for name in names)
        return [part for each in members if isinstance(each, torch.Tensor) for part in _parts(each)]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    return [tensor] if tensor.layout is torch.strided and tensor.is_cpu else []


def share_memory(tensors: Sequence[torch.Tensor]) -> bool:
    return not lie_apart(part for tensor in tensors for part in _parts(tensor))


def why_unreadable(tensor: torch.Tensor) -> str:
    """Empty if it can be read."""
    try:
        for part in _parts(tensor):
            if part._is_zerotensor():
                return "the tensor is a ZeroTensor, which has no memory; use a clone()"
            check_backed(part, "the tensor")
    except ValueError as error:
        return str(error)
    return ""


def why_unwritable(tensor: torch.Tensor) -> str:
    """Empty if it can be read and written."""
    if reason := why_unreadable(tensor):
        return reason
    if not tensor.is_sparse:  # A sparse result replaces the parts, and does not write to them.
        for part in _parts(tensor):
            if not part.is_contiguous() and overlaps_itself(part.shape, part.stride()):
                return _OVERLAPS
    return ""
