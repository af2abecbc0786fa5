"""Slots side by side: one native call probes them all, and one runs those with a gradient."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._backends import launch_listed
from hoststep._backends.words import start_of, words
from hoststep._placement import overlap
from hoststep._probe import native, plain
from hoststep._probe.records import Role, TableRecord, Verdict
from hoststep._probe.slot import Slot
from hoststep._probe.watches import Watches

Given = list[tuple[Tensor, ...] | None]
"""For each slot: its tensors, in the order of its watches, or None."""

_S = TypeVar("_S", bound=Slot)


class Table(Generic[_S]):
    """A slot may be in several. Whoever uses one holds the lock that guards its slots."""

    def __init__(self, slots: Sequence[_S], groups: Sequence[tuple[Any, int]] = ()) -> None:
        """`groups` has each `Group` with the number of slots that are its."""
        self.slots, self.groups = slots, [group for group, _ in groups]
        self._slots = array("Q", [slot.address for slot in slots])
        self._groups = array(
            "Q", [word for group, size in groups for word in (group.address, size)]
        )
        self._active, self._rows, self._differing = (words(len(slots)) for _ in range(3))
        self._rows_address = start_of(self._rows)
        self._record = TableRecord(
            slots=start_of(self._slots),
            slot_count=len(slots),
            groups=start_of(self._groups),
            group_count=len(groups),
            active=start_of(self._active),
            rows=self._rows_address,
            differing=start_of(self._differing),
        )
        self.address, self._room = ctypes.addressof(self._record), -1
        probe = native.find()
        self._native = None if isinstance(probe, str) else probe.call
        self.bump: Callable[[list[Tensor]], object] = (
            increment_version if isinstance(probe, str) else probe.bump
        )
        """Tells autograd of the writes to tensors that have just been probed."""

    def probe(
        self, groups: Any, states: Any, given: Given | None, held: list[Any], written: list[Tensor]
    ) -> int:
        """Checks every tensor, points the rows at them, and gives a `Verdict`.

        `groups` are the optimizer's, or None if they have just been read. A slot that is not
        `given` its tensors looks for them in the dict `states`; if that is None, it sits out.
        The tensors are appended to `held` and `written`, which keep them alive.
        """
        if self._native is None:
            if groups is not None:  # Looking at them would be no quicker than reading them.
                return Verdict.REGROUP
            verdict, active, differing = plain.probe(self.slots, states, given, held, written)
            self._note(active, differing)
            return verdict
        if self._room != (most := Watches.most):
            pairs, self._room = most * len(self.slots) + 1, -1
            self._spans = words(4 * 2 * pairs)
            self._record.spans, self._record.room = start_of(self._spans), pairs
            self._record.sorted = self._record.sorted_count = 0
            self._room = most
        return self._native(self.address, groups, states, given, held, written)

    def _note(self, active: list[int], differing: list[int]) -> None:
        """Records what the plain probe found."""
        self._record.active_count, self._record.differing_count = (
            len(active),
            len(differing),
        )
        self._active[: len(active)] = array("Q", active)
        self._differing[: len(differing)] = array("Q", differing)
        if not differing:
            self._rows[: len(active)] = array("Q", [self.slots[i].row.address for i in active])

    def active(self) -> list[int]:
        return self._active[: self._record.active_count].tolist()

    def has_idle(self) -> bool:
        """Whether some slot has no gradient."""
        return bool(self._record.active_count < len(self.slots))

    def differing(self) -> list[int]:
        return self._differing[: self._record.differing_count].tolist()

    def launch(self, work: int, grad_factor: float = 1.0) -> int:
        """Runs the active slots, after a verdict of zero. The result is `_backends.launch`'s."""
        count = self._record.active_count
        return launch_listed(self._rows_address, count, work, grad_factor)

    def untangle(self, given: Given) -> list[list[int]]:
        """After a verdict of TANGLED, with every active slot's tensors given: waves of slots.

        Those of a wave share no memory. Running the waves in turn is what torch's loop would do.
        A gradient that would change while it is read is replaced, in `given`, by a copy.
        """
        active = self.active()
        spans = [self.slots[index].spans() for index in active]
        written = [[(a, b) for a, b, role in own if role != Role.READ and a < b] for own in spans]
        everything = overlap.Spans(span for own in written for span in own)
        for index, own, own_written in zip(active, spans, written, strict=True):
            slot, tensors = self.slots[index], given[index]
            assert slot.watches and tensors
            if not overlap.Spans(own_written).disjoint:
                raise ValueError(f"{slot.name}: its weight and state tensors overlap in memory")
            start, end, _ = own[1]
            if everything.meets(start, end):
                weight, grad, *rest = tensors
                flat = (
                    grad.detach().as_strided(((end - start) // grad.element_size(),), (1,)).clone()
                )
                given[index] = weight, flat.as_strided(grad.shape, grad.stride()), *rest
                slot.row.addresses[slot.watches.each[1].place] = flat.data_ptr()
                slot.follow_links()
        return [[active[place] for place in wave] for wave in overlap.waves(written)]
