"""Whether a tensor's memory is there. Every address that machine code gets is checked here."""

from collections.abc import Sequence

import torch
from torch import Tensor


def extent(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
    return (last + 1) * dtype.itemsize if all(shape) else 0


def span_of(tensor: Tensor) -> tuple[int, int]:
    """A strided tensor's address and extent."""
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.nbytes
    return tensor.data_ptr(), extent(tensor.dtype, tensor.shape, tensor.stride())


def is_wrapper(tensor: Tensor) -> bool:
    """Whether Python code, and not the tensor's own memory, says what its values are."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_backed(tensor: Tensor, address: int, size: int) -> bool:
    """Whether `size` bytes from `address` lie in the tensor's storage, which can be freed."""
    if not size:
        return True
    storage = tensor.untyped_storage()
    try:
        start = storage.data_ptr()
    except RuntimeError:  # A ZeroTensor's or a wrapper subclass's has a size and no memory.
        return False
    return 0 < start <= address <= start + storage.nbytes() - size


def check_backed(tensor: Tensor, role: str) -> None:
    """Raises ValueError unless every element of a strided tensor lies in its storage."""
    if not is_backed(tensor, *span_of(tensor)):
        raise ValueError(f"{role}'s storage has been freed or is too small")


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for stride, size in sorted(pair for pair in zip(strides, shape, strict=True) if pair[1] > 1):
        if stride == 0:
            return True
        if stride <= reach:  # Interleaved dimensions: only counting the addresses can tell.
            offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
            for step, length in zip(strides, shape, strict=True):
                offsets = (offsets[:, None] + step * torch.arange(length, device="cpu")).flatten()
            return len(offsets.unique()) < len(offsets)
        reach += stride * (size - 1)
    return False
