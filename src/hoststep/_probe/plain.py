"""The probe in plain Python: for a torch that the native one cannot read, and as its oracle."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from hoststep._backends.memory import is_backed
from hoststep._placement import overlap
from hoststep._placement.checks import is_addressable
from hoststep._probe.records import Role, Verdict
from hoststep._probe.slot import Slot
from hoststep._probe.watches import Form, Watch


def _fits(tensor: Any, watch: Watch, extent: int) -> bool:
    return (
        isinstance(tensor, Tensor)
        and is_addressable(tensor)
        and Form.of(tensor) == watch.form
        and is_backed(tensor, tensor.data_ptr(), extent)
        and (not watch.content or tuple(tensor.flatten().tolist()) == watch.content)
    )


def _find(slot: Slot, grad: Tensor, states: Mapping[Any, Any]) -> Sequence[Any]:
    state = states.get(slot.weight)
    if not slot.watches or not isinstance(state, dict) or not 0 < slot.state_length == len(state):
        return ()
    return slot.weight, grad, *(state.get(watch.key) for watch in slot.watches.each[2:])


def _check(slot: Slot, tensors: Sequence[Any], held: list[Any], written: list[Tensor]) -> bool:
    watches = slot.watches
    if not watches or len(tensors) != len(watches.each):
        return False
    if not all(map(_fits, tensors, watches.each, watches.extents)):
        return False
    for tensor, watch, extent in zip(tensors, watches.each, watches.extents, strict=True):
        slot.row.addresses[watch.place] = tensor.data_ptr() if extent else 0
        (written if watch.role == Role.WRITTEN else held).append(tensor)
    slot.follow_links()
    return True


def probe(
    slots: Sequence[Slot],
    states: Any,
    given: Any,
    held: list[Any],
    written: list[Tensor],
) -> tuple[int, list[int], list[int]]:
    """The verdict, the slots that have a gradient, and those of them that differ."""
    active, differing, verdict = [], [], 0
    for index, slot in enumerate(slots):
        tensors = given[index] if given else None
        if tensors is None:
            if states is None or (grad := slot.weight.grad) is None:
                continue
            tensors = _find(slot, grad, states)
        active.append(index)
        verdict |= Verdict.SPECIAL if slot.special else 0
        if not _check(slot, tensors, held, written):
            differing.append(index)
    if differing:
        return Verdict.DIFFERS, active, differing
    spans = [span for index in active for span in slots[index].spans()]
    writes = overlap.Spans((start, end) for start, end, role in spans if role != Role.READ)
    meets = (writes.meets(start, end) for start, end, role in spans if role == Role.READ)
    verdict |= 0 if writes.disjoint and not any(meets) else Verdict.TANGLED
    return verdict, active, differing
