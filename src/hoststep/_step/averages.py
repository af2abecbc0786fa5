"""Moves the averages of the weights that have no gradient. An update's kernel moves the rest."""

from collections.abc import Iterable

from hoststep._ir.interpreter import work_out
from hoststep._kernels import AVERAGE
from hoststep._kernels.around import average_kernel
from hoststep._placement.binding import bind, run_once
from hoststep._placement.checks import Naming, check_writable
from hoststep._state import lookup
from hoststep._state.tensors import States, raw
from hoststep._step import undo
from hoststep._step.slot import ParameterSlot


def find(slots: Iterable[ParameterSlot], states: States) -> list[ParameterSlot]:
    """Those that have an average to move, checked. One that never stepped is its own average."""
    found = {}
    for slot in slots:
        if slot.group.read["ema_decay"] is None:
            continue
        with Naming(slot.name):
            average = lookup.find_average(slot.weight, states.get(slot.weight, {}))
            if average is not None:
                lookup.check_readable(slot.weight, "the weight")
                check_writable(raw(average), f"state {AVERAGE!r}")
                found[id(slot.weight)] = slot
    return list(found.values())


def move(slot: ParameterSlot, states: States, past: undo.Past | None) -> None:
    state, options, numbers = states[slot.weight], slot.group.read, slot.group.named_numbers()
    average = raw(state[AVERAGE]).detach()
    if past is not None:
        past.append(undo.Overwritten(slot.name, slot.weight, AVERAGE, average.clone()))
    weight = raw(lookup.master_weight(slot.weight, state, options["rounding"], average.device))
    values = average.to(weight.dtype)  # The user may have cast it.
    kernel = average_kernel(weight.dtype, options["ema_warmup"])
    run_once(bind(kernel, [values, weight]), {s: work_out(s, numbers) for s in kernel.scalars})
    average.copy_(values)
