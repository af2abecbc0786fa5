"""The one check between tensors and machine code: it gives the row that runs a kernel on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hoststep._backends import Row, Work, check_served, launch
from hoststep._backends.memory import check_backed
from hoststep._ir import Kernel
from hoststep._kernels import square_sum_kernel
from hoststep._placement.checks import check_addressable
from hoststep._placement.layout import (
    Order,
    Picks,
    Shape,
    Walk,
    memory_order,
    plan_picked_walk,
    plan_walk,
)

Frame = tuple[Shape, Order, torch.device]
"""The indices that a kernel visits, in which order, and where."""


def check(
    kernel: Kernel,
    tensors: Sequence[Tensor | None],
    frame: Frame | None = None,
    picks: Picks | None = None,
) -> tuple[Walk, torch.device]:
    """`tensors` are real, and in the order of `kernel.buffers`. By default the first is the frame.

    None stands for a plain array whose address the caller fills in later.
    """
    given = [(b.name, t) for b, t in zip(kernel.buffers, tensors, strict=True) if t is not None]
    for name, tensor in given:
        check_addressable(tensor, name)
    lead = kernel.buffers[0].name
    shape, order, device = frame or (
        given[0][1].shape,
        memory_order(given[0][1]),
        given[0][1].device,
    )
    for name, tensor in given:
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {lead} is on {device}")
    check_served(device)
    descriptions = tuple(None if t is None else (t.dtype, t.shape, t.stride()) for t in tensors)
    planned = kernel, descriptions, tuple(shape), order
    walk = plan_picked_walk(*planned, picks) if picks else plan_walk(*planned)
    for name, tensor in given:
        check_backed(tensor, name)
    return walk, device


def bind(
    kernel: Kernel,
    tensors: Sequence[Tensor | None],
    frame: Frame | None = None,
    picks: Picks | None = None,
    **options: Any,
) -> Row:
    """`options` are the row's. It is good while the caller keeps the tensors as they are."""
    walk, device = check(kernel, tensors, frame, picks)
    row = Row(kernel, *walk, device, **options)
    for place, tensor in enumerate(tensors):
        row.addresses[place] = 0 if tensor is None else tensor.data_ptr()
    return row


def run_once(row: Row, scalars: Mapping[Any, float]) -> None:
    """For a row whose tensors share no memory."""
    for place, source in enumerate(row.kernel.scalars):
        row.scalars[place] = scalars[source]
    launch([row], Work.KERNELS)


def square_sums(tensors: Sequence[Tensor]) -> list[float]:
    """Of real tensors on the host, with the bits that a step's own norm gives them."""
    sums, rows = torch.zeros(len(tensors), 2, dtype=torch.float64, device="cpu"), []
    for tensor, own in zip(tensors, sums, strict=True):
        kernel = square_sum_kernel(tensor.dtype)
        rows.append(bind(kernel, [tensor, *own[: len(kernel.results)]]))
    launch(rows, Work.KERNELS)
    found: list[float] = sums[:, 0].tolist()
    return found
