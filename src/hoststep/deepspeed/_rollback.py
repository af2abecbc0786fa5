"""Takes back an Adam step by inverting its formula, if it has an inverse."""

import math
from functools import cache, reduce
from operator import and_

import torch
from torch import Tensor

from hoststep._formats import Nearest
from hoststep._ir import F32, Buffer, Kernel, constant, select, tensor_sum
from hoststep._ir.interpreter import work_out
from hoststep._placement.binding import bind, run_once
from hoststep._probe.table import Given
from hoststep.deepspeed._rules import inverse_adam
from hoststep.deepspeed._settings import NUMBER_NAMES, Numbers, check_call
from hoststep.deepspeed._updates import conformed, updates_for

_SMALLEST_DIVISOR = torch.finfo(torch.float32).eps


class NoInverseError(RuntimeError):
    """Nothing has been written."""


@cache
def _rehearsal(kernel: Kernel) -> Kernel:
    """Writes nothing, and counts the elements for which `kernel` would store inf or NaN."""
    results = [Nearest(buffer.dtype).decode([value]) for buffer, value in kernel.stores.items()]
    known = reduce(and_, [abs(result) < math.inf for result in results])
    unknown = tensor_sum(select(known, constant(0, F32), 1.0))
    count = Buffer("count", torch.float64)
    return Kernel(f"rehearsal of {kernel.name}", [*kernel.buffers, count], {}, {count: unknown})


def roll_back(
    name: str, decoupled: bool, corrected: bool, tensors: tuple[Tensor, ...], numbers: Numbers
) -> None:
    check_call(numbers, corrected)
    named = dict(zip(NUMBER_NAMES, map(float, numbers), strict=False))
    half = any(getattr(moment, "dtype", None) is torch.float16 for moment in tensors[2:])
    variant = inverse_adam(decoupled or not named["weight_decay"], corrected, half)
    updates = updates_for(variant, tensors)
    given: Given = [tensors]
    prepared = updates.prepare([variant], given, lambda _: name)
    shrink = 1 - named["lr"] * named["weight_decay"] if decoupled else 1.0
    for divisor, reason in (
        (named["betas[0]"], "beta1 is 0, so the step erased the first moment"),
        (named["betas[1]"], "beta2 is 0, so the step erased the second moment"),
        (shrink, "lr * weight_decay is 1, so the step erased the weights"),
    ):
        if abs(divisor) < _SMALLEST_DIVISOR:
            raise NoInverseError(f"{name} changed nothing: {reason}")
    rehearsal = _rehearsal(updates.table.slots[0].row.kernel)
    scalars = {source: work_out(source, named) for source in rehearsal.scalars}
    count = torch.zeros((), dtype=torch.float64, device="cpu")
    run_once(bind(rehearsal, [*conformed(variant, given[0] or ()), count]), scalars)
    if unknown := count.item():
        cause = "inf or NaN" + (", or underflow in the fp16 moments," if half else "")
        raise NoInverseError(
            f"{name} changed nothing: {cause} has erased the past of {unknown:.0f} elements"
        )
    updates.run(prepared, [numbers])
