"""A slot: all that is known about one weight's update, kept for as long as it stays true."""

import ctypes
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

from hoststep._backends import Row
from hoststep._backends.words import start_of
from hoststep._probe.records import SlotRecord, Verdict
from hoststep._probe.watches import Watch, Watches, shared_watches


class Slot:
    """It keeps no tensor alive but its weight. The probe points its rows at the tensors."""

    row: Row
    watches: Watches | None = None
    state_length = 0
    special = False

    def __init__(self, name: str, weight: Any = None) -> None:
        self.name, self.weight = name, weight
        self._record = SlotRecord(weight=id(weight))
        self.address = ctypes.addressof(self._record)

    def forget(self) -> None:
        """Has it built again before its next update."""
        self._record.watches = 0
        self.watches = None

    def fill(
        self,
        watches: Sequence[Watch],
        row: Row,
        links: Sequence[tuple[int, Row, int]] = (),
        state_length: int = 0,
        special: bool = False,
    ) -> None:
        """With a `state_length`, the probe finds the tensors. Otherwise it is given them.

        Each link is a place among `row`'s addresses, and a place in another row that needs it too.
        """
        self.forget()
        self.row, self.links, self.state_length, self.special = row, links, state_length, special
        pairs = ((place, start_of(other.addresses) + 8 * at) for place, other, at in links)
        self._links = array("Q", chain.from_iterable(pairs))
        self.watches = shared_watches(tuple(watches))
        record = self._record
        record.watch_count, record.state_length = len(watches), state_length
        record.row, record.addresses = row.address, start_of(row.addresses)
        record.links, record.link_words = start_of(self._links), len(self._links)
        record.verdict = Verdict.SPECIAL if special else 0
        record.watches = self.watches.address  # Last, as it says that the rest is there.

    def follow_links(self) -> None:
        """What the native probe does after it has found the addresses."""
        for place, other, at in self.links:
            other.addresses[at] = self.row.addresses[place]

    def spans(self) -> list[tuple[int, int, int]]:
        """Each tensor's first byte, end and role, as the last probe found them."""
        assert self.watches
        pairs = zip(self.watches.each, self.watches.extents, strict=True)
        addresses = self.row.addresses
        return [(addresses[w.place], addresses[w.place] + size, w.role) for w, size in pairs]
