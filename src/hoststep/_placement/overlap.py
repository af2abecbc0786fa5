"""Finds tensors that share memory, which threads must not update at the same time."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate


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


def waves(written: list[list[tuple[int, int]]]) -> list[int]:
    """For each task, given its written ranges: a wave after every earlier task that it overlaps."""
    earlier: list[set[int]] = [set() for _ in written]
    open_spans: list[tuple[int, int]] = []
    for start, end, task in sorted((*span, t) for t, spans in enumerate(written) for span in spans):
        open_spans = [span for span in open_spans if span[0] > start]
        for _, other in open_spans:
            if other != task:
                earlier[max(task, other)].add(min(task, other))
        open_spans.append((end, task))
    numbers: list[int] = []
    for tasks in earlier:
        numbers.append(max((numbers[task] + 1 for task in tasks), default=0))
    return numbers
