"""All that the CUDA back end takes from the machine and from torch. Tests replace these four."""

import ctypes
import sys
from typing import Any

import torch
from torch import Tensor


def load_library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def ordinal_of(device: torch.device) -> int | None:
    """None unless it is a CUDA device. torch and the driver number devices alike."""
    if device.type != "cuda":
        return None
    index: int | None = device.index
    return torch.cuda.current_device() if index is None else index


def current_stream(ordinal: int) -> int:
    """The calling thread's. Zero is the default stream of whichever context is current."""
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def allocate(ordinal: int, size: int) -> Tensor:
    """From torch's cache, which would leave the driver's own allocator nothing."""
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", ordinal))
