"""Stands a plain contiguous tensor in for one whose memory cannot be used as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, strided

from hoststep._backends.memory import is_backed
from hoststep.distributed._checks import is_wrapper, why_unwritable
from hoststep.distributed._errors import Unwritten


def plain_address(tensor: Tensor) -> int:
    """Where the tensor's values lie in order, or 0 if they do not."""
    if type(tensor) is not Tensor and is_wrapper(tensor):
        return 0
    if tensor.layout is not strided or not tensor.is_contiguous():
        return 0
    if tensor.is_neg() or tensor.is_conj():
        return 0
    address = tensor.data_ptr()
    return address if is_backed(tensor, address, tensor.nbytes) else 0


@contextmanager
def writing_to(tensor: Tensor) -> Iterator[None]:
    """Lets torch write to a parameter or an inference tensor, on any thread."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def plain_copy(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def write_back(tensor: Tensor, result: Tensor) -> None:
    if not (reason := why_unwritable(tensor)):
        try:
            with writing_to(tensor):
                tensor.copy_(result)
        except RuntimeError as error:
            reason = str(error)
    if reason:
        raise Unwritten(f"hoststep allreduce cannot write its result: {reason}")
