"""Takes a step that needs more than one launch: new state, backups, waves, shards or offload."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.autograd.graph import increment_version

from hoststep._backends import Work, launch
from hoststep._placement import shards
from hoststep._placement.checks import Naming
from hoststep._placement.offload.transfer import Piece, Transfer
from hoststep._step import undo
from hoststep._step.mending import Mended
from hoststep._step.slot import ParameterSlot

Factors = tuple[float, float]


def check_scalars(step: Mended, factors: Factors) -> None:
    slots = [step.table.slots[index] for index in step.active]
    if faulty := launch([slot.row for slot in slots], Work.SCALARS, factors):
        slots[faulty - 1].refuse(step.state_of(slots[faulty - 1]))


def adopt_state(step: Mended, slot: ParameterSlot) -> dict[str, object]:
    """Puts the slot's new state in the optimizer's. Gives what that replaced."""
    new = step.new_states.pop(id(slot.weight), None)
    if new is None:
        return {}
    state = step.states.setdefault(slot.weight, {})
    old = {key: state.get(key, undo.ABSENT) for key in {**state, **new}}
    for key in state.keys() - new.keys():
        del state[key]
    state.update(new)
    return {key: value for key, value in old.items() if value is not new.get(key, undo.ABSENT)}


class Updating:
    """The caller holds signals back. A slot's bookkeeping follows its update at once."""

    def __init__(self, step: Mended, factors: Factors, past: list[undo.Entry] | None) -> None:
        """With `undo`, each slot's entry is appended to `past`."""
        self._step, self._slots, self._factors, self._past = step, step.table.slots, factors, past
        self._entries: dict[int, undo.Entry] = {}

    def run(self) -> None:
        step, slots = self._step, [self._slots[index] for index in self._step.active]
        for index, slot in zip(step.active, slots, strict=True) if self._past is not None else ():
            selection = step.gradients[index].selection if index in step.gradients else None
            self._entries[index] = undo.Entry.before(slot, step.state_of(slot), selection)
        # A DTensor, and a weight on a device, are not the tensors that kernels see.
        unseen = [slot.weight for slot in slots if step.transfer or shards.is_sharded(slot.weight)]
        increment_version(step.written + unseen)
        divided = [slot for slot in slots if slot.split and slot.row.sums]
        if divided:
            launch([slot.row for slot in divided], Work.SUMS)
            shards.add_across_ranks([s.split for s in divided], [s.row.sums for s in divided])
        if step.transfer:
            self._run_offloaded(step.transfer)
        else:
            for wave in step.waves:
                self._run_wave(wave)

    def _run_wave(self, wave: Sequence[int]) -> None:
        batches: dict[int, list[int]] = defaultdict(list)
        for index in wave:
            slot, given = self._slots[index], self._step.given[index]
            if slot.stages and given:
                with Naming(slot.name), torch.no_grad():
                    backups = slot.run_stages(given, self._step.gradients[index], self._factors)
                if index in self._entries:
                    self._entries[index].backups = backups
                self._finish([index])
            else:
                batches[Work.STEP & ~Work.SUMS if slot.split else Work.STEP].append(index)
        for work, batch in batches.items():
            launch([self._slots[index].row for index in batch], work, self._factors)
            self._finish(batch)

    def _finish(self, indices: Sequence[int]) -> None:
        if self._past is None and not self._step.new_states:
            return
        for index in indices:
            slot = self._slots[index]
            replaced = adopt_state(self._step, slot)
            if slot.trades:
                undo.trade(slot, self._step.state_of(slot))
            if self._past is not None:
                self._entries[index].replaced = replaced
                self._past.append(self._entries[index])

    def _run_offloaded(self, transfer: Transfer) -> None:
        step, slots = self._step, self._slots
        places: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for number, wave in enumerate(step.waves):
            for index in wave:
                places[id(slots[index].weight)].append((number, index))
        whole = {
            key
            for key, found in places.items()
            if len(step.waves) > 1 or slots[found[0][1]].stages or slots[found[0][1]].row.sums
        }

        def run(pieces: list[Piece]) -> None:
            weight, start, stop = pieces[0]
            found = [place for piece in pieces for place in places[id(piece.weight)]]
            if stop - start < weight.numel():
                row, reals = slots[found[0][1]].row, 1 + weight.is_complex()
                row.span = start * reals, stop * reals
                try:
                    launch([row], Work.PASSES | Work.CELLS * (stop == weight.numel()))
                finally:
                    row.span = 0, row.elements
                self._finish([found[0][1]] * (stop == weight.numel()))
                return
            for number in sorted({number for number, _ in found}):
                self._run_wave([index for wave, index in found if wave == number])

        transfer.update(run, whole)
