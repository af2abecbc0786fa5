"""Finds tensors that share memory, which threads must not update at the same time."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

from torch import Tensor

from hoststep._backends.memory import span_of


class Spans:
    """A fixed set of address ranges."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        ordered = sorted(span for span in spans if span[0] < span[1])
        self._starts = [start for start, _ in ordered]
        self._reaches = list(accumulate((end for _, end in ordered), max))

    @property
    def disjoint(self) -> bool:
        return all(map(int.__le__, self._reaches, self._starts[1:]))

    def meets(self, start: int, end: int) -> bool:
        before = bisect_left(self._starts, end)
        return before > 0 and start < end and self._reaches[before - 1] > start


def lie_apart(tensors: Iterable[Tensor]) -> bool:
    """False also of views that only interleave."""
    return Spans((start, start + size) for start, size in map(span_of, tensors)).disjoint


def waves(written: list[list[tuple[int, int]]]) -> list[list[int]]:
    """Given each slot's written ranges: lists of slots, each after all earlier ones that it meets.

    Ranges that overlap, directly or through others, make a pile, and a pile's slots take turns.
    """
    piles: list[list[int]] = [[] for _ in written]
    pile = reach = 0
    for start, end, slot in sorted((*span, s) for s, spans in enumerate(written) for span in spans):
        pile += start >= reach
        reach = max(reach, end)
        piles[slot].append(pile)
    free_from: dict[int, int] = {}
    found: list[list[int]] = []
    for slot, own in enumerate(piles):
        wave = max((free_from.get(pile, 0) for pile in own), default=0)
        free_from |= dict.fromkeys(own, wave + 1)
        if wave == len(found):
            found.append([])
        found[wave].append(slot)
    return found
