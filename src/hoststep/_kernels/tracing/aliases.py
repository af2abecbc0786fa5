"""Finds where a rule's meaning depends on whether a torch call returns one of its arguments.

A trace takes each result for a new tensor. That is wrong only if the two are one, the rule writes
to either in place, and then reads the other. A step checks the pairs for which that would happen.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

Pair = tuple[Hashable, int, int]
"""A call's site, and two places among its traced arguments followed by its results."""


@dataclass(eq=False)
class Memory:
    """That of one tensor, were it real."""

    views: list[Any]
    links: dict[Pair, Memory] = field(default_factory=dict)
    """The memories that a call may have made the same as this one."""
    doubts: set[Pair] = field(default_factory=set)
    """If one of these pairs is one tensor, this has missed a write."""

    def link(self, pair: Pair, other: Memory) -> None:
        self.links[pair], other.links[pair] = other, self

    def note_write(self) -> None:
        for pair, first in self.links.items():
            seen, left = {self, first}, [first]
            while left:
                memory = left.pop()
                memory.doubts.add(pair)
                # Two arguments of one call are not one tensor, whichever of them it returns.
                found = {x for (site, *_), x in memory.links.items() if site != pair[0]} - seen
                seen |= found
                left += found
