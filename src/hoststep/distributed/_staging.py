"""Stands a plain contiguous tensor in for one whose memory cannot be used as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hoststep._backends.memory import is_backed
from hoststep.distributed._checks import why_unwritable
from hoststep.distributed._errors import Unwritten


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values lie in order at `data_ptr()`."""
    return (
        tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
        and is_backed(tensor, tensor.data_ptr(), tensor.nbytes)
    )


@contextmanager
def writing_to(tensor: torch.Tensor) -> Iterator[None]:
    """Lets torch write to a parameter or an inference tensor, on any thread."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def write_back(tensor: torch.Tensor, result: torch.Tensor) -> None:
    if not (reason := why_unwritable(tensor)):
        try:
            with writing_to(tensor):
                tensor.copy_(result)
        except RuntimeError as error:
            reason = str(error)
    if reason:
        raise Unwritten(f"hoststep allreduce cannot write its result: {reason}")
