"""Takes a step that needs more than one launch: it feeds the executor, and keeps the books."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._backends import Work, launch
from hoststep._placement import shards
from hoststep._placement.checks import Naming
from hoststep._placement.offload.transfer import Piece
from hoststep._step import calls, undo
from hoststep._step.executor import Executor, read_numbers
from hoststep._step.job import Cursor
from hoststep._step.mending import Mended
from hoststep._step.slot import ParameterSlot


class Step(Mended):
    """A weight's bookkeeping follows its update at once, so it steps whole or not at all."""

    shared: Mapping[tuple[Any, str], float] = {}
    """The executor's, for the groups and rules of the weights that have stepped."""

    def run(self, past: undo.Past | None, pause: Callable[[], None] = lambda: None) -> None:
        """With `undo`, what takes it back is appended to `past`. The caller holds signals back."""
        slots = [self.table.slots[index] for index in self.active]
        self._past, self.executor = past, Executor(self._finish, pause)
        self._cursors: dict[int, Cursor] = {}
        self._entries: dict[ParameterSlot, undo.Entry] = {}
        self._copies: dict[ParameterSlot, list[tuple[Tensor, Tensor, bool]]] = {}
        self._indices = dict(zip(slots, self.active, strict=True))
        for slot, index in self._indices.items() if past is not None else ():
            selection = self.gradients[index].selection if index in self.gradients else None
            self._entries[slot] = undo.Entry.before(slot, self.state_of(slot), selection)
        # A DTensor, and a weight on a device, are not the tensors that kernels see.
        unseen = [s.weight for s in slots if s.offloaded or shards.is_sharded(s.weight)]
        increment_version(self.written + unseen)
        try:
            for slot in (slot for slot in slots if slot.storage.shared_formulas):
                for state, number in slot.shared_numbers():
                    self.executor.share(slot, state, number)
            with torch.no_grad():
                self._run_placed()
        finally:  # The executor refers to the step, which must let go of the gradients at once.
            if shared := self.executor.shared:
                owners = {x for slot in self.stepped for x in (slot.group, slot.group.rule)}
                self.shared = {key: number for key, number in shared.items() if key[0] in owners}
            del self.executor

    def _run_placed(self) -> None:
        slots, first = self.table.slots, set(self.waves[0])
        on_host = {index for index in self.active if slots[index].offloaded}
        # A Combine needs all of its weights at once. Where they can, they then wait for their turn.
        together = {index for index in self.active if slots[index].schedule.combines}
        cursors = self._cursors_of(sorted(together | (first - on_host)))
        for index in together:
            cursor = self._cursors[index]
            if index not in first or (index in on_host and not cursor.job.schedule.calls):
                cursor.stop = cursor.job.schedule.first_write
        if self.transfer and together & on_host:
            self.transfer.wait_for_all()
        try:
            self.executor.run(cursors)
            for wave in self.waves[1:]:
                self._run_wave(index for index in wave if index not in on_host)
        except BaseException:
            if self.transfer and together & on_host:  # Some may have stepped, and must go back.
                self.transfer.update(lambda _: None, ())
            raise
        if self.transfer:
            self._run_on_host(on_host)

    def _cursors_of(self, indices: Iterable[int]) -> list[Cursor]:
        found = []
        for index in indices:
            if index not in self._cursors:
                slot = self.table.slots[index]
                job, given = slot.job, self.given[index]
                if job is None:
                    assert given
                    with Naming(slot.name):
                        job, backups, copies = slot.sparse_job(given, self.gradients[index])
                    self._copies[slot] = copies
                    if slot in self._entries:
                        self._entries[slot].backups = backups
                    self._held.append(backups)
                state = self.state_of(slot) if job.schedule.opaque else {}
                self._cursors[index] = Cursor(job, slot, state, index in self.ghosts)
            cursor = self._cursors[index]
            cursor.stop = len(cursor.job.rows)
            found.append(cursor)
        return found

    def _run_wave(self, indices: Iterable[int]) -> None:
        cursors = self._cursors_of(indices)
        if len(self.waves) > 1:  # An earlier wave may have advanced the same count.
            launch([cursor.job.row for cursor in cursors], Work.SCALARS, self.grad_factor)
        self.executor.run(cursors)

    def _is_divisible(self, index: int) -> bool:
        """Whether all that is left to do can be done to each part of the weight alone."""
        slot, cursor = self.table.slots[index], self._cursors.get(index)
        is_writing = (cursor.at if cursor else 0) == slot.schedule.first_write
        return is_writing and slot.job is not None and not slot.schedule.update.reductions

    def _run_on_host(self, indices: Iterable[int]) -> None:
        assert self.transfer
        wave_of = {index: number for number, wave in enumerate(self.waves) for index in wave}
        places: dict[int, list[int]] = defaultdict(list)
        for index in sorted(indices):
            places[id(self.table.slots[index].weight)].append(index)

        def run(pieces: list[Piece]) -> None:
            found = sorted(index for piece in pieces for index in places[id(piece.weight)])
            weight, start, stop = pieces[0]
            if stop - start == (length := shards.local(weight).numel()):
                for number in sorted({wave_of[index] for index in found}):
                    self._run_wave(index for index in found if wave_of[index] == number)
                return
            (cursor,), reals = self._cursors_of(found), 1 + weight.is_complex()
            (row,) = cursor.job.rows[cursor.at]
            row.span = start * reals, stop * reals
            try:
                launch([row], Work.KERNELS)
            finally:
                row.span = 0, row.elements
            if stop == length:
                self.executor.advance([cursor])
                self.executor.run([cursor])

        whole = {key for key, own in places.items() if own[1:] or not self._is_divisible(own[0])}
        self.transfer.update(run, whole)

    def _finish(self, cursors: list[Cursor]) -> None:
        self.stepped += (cursor.slot for cursor in cursors)
        cells = [
            (c, *pair) for c in cursors if not c.job.first for pair in c.job.schedule.cells.items()
        ]
        numbers = read_numbers([cursor.job.scratch[name] for cursor, _, name in cells])
        for (cursor, key, _), number in zip(cells, numbers, strict=True):
            self.state_of(cursor.slot)[key].data.fill_(number)
        for cursor in cursors:
            slot = cursor.slot
            for tensor, values, per_block in self._copies.get(slot, ()):
                selection = self.gradients[self._indices[slot]].selection
                assert selection
                selection.put(tensor, values, per_block)
            replaced = self.adopt_state(slot, cursor)
            if slot.trades:
                undo.trade(slot, self.state_of(slot))
            if self._past is not None:
                self._entries[slot].replaced = replaced
                self._past.append(self._entries[slot])

    def adopt_state(self, slot: ParameterSlot, cursor: Cursor | None) -> dict[str, object]:
        """Puts the slot's new state in the optimizer's. Gives what that replaced."""
        new = self.new_states.pop(id(slot.weight), None)
        self._around.has_new_state |= new is not None
        if cursor and cursor.job.schedule.opaque:
            new = (new or self.states[slot.weight]) | calls.opaque_state(cursor)
        if new is None:
            return {}
        state = self.states.setdefault(slot.weight, {})
        old = {key: state.get(key, undo.ABSENT) for key in {**state, **new}}
        for key in state.keys() - new.keys():
            del state[key]
        state.update(new)
        return {key: value for key, value in old.items() if value is not new.get(key, undo.ABSENT)}

    def make_state(self) -> None:
        """Takes no step. Only a rule's calls can show what shape its opaque state has."""
        slots = {index: self.table.slots[index] for index in self.active}
        cursors = {}
        if any(slot.schedule.opaque for slot in slots.values()):
            if self.transfer:
                self.transfer.wait_for_all()
            cursors = {i: Cursor(s.job, s, self.state_of(s)) for i, s in slots.items() if s.job}
            for cursor in cursors.values():
                cursor.stop = cursor.job.schedule.first_write
            Executor(lambda _: None).run(list(cursors.values()))
        for index, slot in slots.items():
            self.adopt_state(slot, cursors.get(index))
            slot.forget()
