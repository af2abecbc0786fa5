"""The one check between tensors and machine code: it gives the row that runs a kernel on them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from hoststep._backends import Row, Work, launch
from hoststep._backends.memory import check_backed
from hoststep._ir import Kernel, Value
from hoststep._placement.checks import check_addressable, check_device
from hoststep._placement.layout import (
    Walk,
    dense_strides,
    memory_order,
    plan_picked_walk,
    plan_walk,
)


def check(
    kernel: Kernel,
    tensors: Sequence[Tensor],
    picked: Sequence[bool] = (),
    rows: Tensor | None = None,
    open_end: bool = False,
) -> Walk:
    """`tensors` are real, and in the order of `kernel.buffers`. The first leads the walk.

    With `rows`, int64s that the caller has found to be in range, the `picked` ones give only those.
    With `open_end`, the last buffer has no tensor: it is a plain array that the caller provides.
    """
    lead = kernel.buffers[0].name
    for buffer, tensor in zip(kernel.buffers, tensors, strict=not open_end):
        check_addressable(tensor, buffer.name)
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"{buffer.name} is on {tensor.device}, but {lead} is on {tensors[0].device}"
            )
    check_device(tensors[0].device, lead)
    descriptions = tuple((tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors)
    if open_end:
        shape = tensors[0].shape
        plain = dense_strides(shape, memory_order(tensors[0]))
        descriptions += ((kernel.buffers[-1].dtype, shape, plain),)
    if rows is None:
        walk = plan_walk(kernel, descriptions)
    else:
        walk = plan_picked_walk(kernel, descriptions, picked, rows)
    for buffer, tensor in zip(kernel.buffers, tensors, strict=not open_end):
        check_backed(tensor, buffer.name)
    return walk


def bind(
    kernel: Kernel,
    tensors: Sequence[Tensor],
    picked: Sequence[bool] = (),
    rows: Tensor | None = None,
    open_end: bool = False,
    **options: Any,
) -> Row:
    """`options` are the row's. It is good while the caller keeps the tensors as they are."""
    row = Row(kernel, *check(kernel, tensors, picked, rows, open_end), tensors[0].device, **options)
    for place, tensor in enumerate(tensors):
        row.addresses[place] = tensor.data_ptr()
    return row


def run_once(row: Row, scalars: Mapping[Any, float]) -> list[float]:
    """For a row whose tensors share no memory. Gives its kernel's sums."""
    source: str | Value
    for place, source in enumerate(row.kernel.scalars):
        row.scalars[place] = scalars[source]
    launch([row], Work.PASSES | Work.KEEP_SUMS)
    return row.sums.tolist()
