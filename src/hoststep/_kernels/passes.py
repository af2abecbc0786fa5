"""The three kinds of pass, and the schedule that lists them. All of it is plain data.

Passes hand values to each other in tensors that have names. A name is that of one of the update's
buffers, of a state, or of a scratch tensor that the schedule declares.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import torch

from hoststep._ir import Kernel, Value
from hoststep._kernels.tracing.paths import is_branch
from hoststep._kernels.tracing.traced import Dims


class Loop(NamedTuple):
    """A kernel, over the indices of some of the weight's dimensions."""

    kernel: Kernel
    dims: Dims
    plane: tuple[Dims, Dims] | None = None
    """For sums by line: the dimensions that make up the height, and the width."""


@dataclass(frozen=True, eq=False)
class Map:
    """Kernels that do not depend on each other, so that one launch runs them all."""

    loops: tuple[Loop, ...]


class Partial(NamedTuple):
    """A sum or a maximum over `reduced`, of which each shard has found its own part."""

    name: str
    is_maximum: bool
    reduced: Dims


class Total(NamedTuple):
    """A `hoststep.total`: `term` holds one weight's part, and `name` gets the sum."""

    key: Hashable
    term: str
    name: str


@dataclass(frozen=True, eq=False)
class Combine:
    """Finishes sums over all ranks, or else over all weights."""

    over_ranks: bool
    partials: tuple[Partial, ...] = ()
    counts_gradients: bool = False
    """The first one over ranks also tells each rank whether any other has a gradient."""
    totals: tuple[Total, ...] = ()
    shared: tuple[tuple[str, str], ...] = ()
    """Each state of the whole optimizer or of a group, and what holds its new value."""
    deficits: tuple[tuple[str, str], ...] = ()
    """Each state that must not be negative, and what holds the most by which it is."""


@dataclass(frozen=True, eq=False)
class Call:
    """A torch function. Its arguments and results exist only while the weight is being updated."""

    value: Value
    before: Map
    """Computes the arguments."""
    arguments: tuple[str | Value, ...]
    """A tensor's name, or else a number, an opaque state or another call's result."""
    results: Mapping[Value, str]
    """Those that kernels read."""


Pass = Map | Combine | Call


class Turn(IntEnum):
    """When weights have different passes to run next, the lowest of these goes first.

    So all that can share a launch or a collective does, and a call's results are used up before
    the next call makes more.
    """

    READ = 0
    RANKS = 1
    WRITE = 2
    CALL = 3
    WEIGHTS = 4


class Scratch(NamedTuple):
    dtype: torch.dtype
    dims: Dims
    transient: bool = False
    """It belongs to a call."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """Passes before `first_write` change only scratch, so a step can still be given up there."""

    passes: tuple[Pass, ...]
    first_write: int
    scalars: tuple[str | Value, ...]
    """Of every kernel. They all read one array."""
    dims: Dims
    """All of the weight's."""
    scratch: Mapping[str, Scratch] = field(default_factory=dict)
    lines: tuple[str, ...] = ()
    """The states that have a value for each row or column."""
    cells: Mapping[str, str] = field(default_factory=dict)
    """Each cell whose new value comes from tensors, and what holds that."""
    opaque: Mapping[str, Value] = field(default_factory=dict)
    roots: tuple[Value, ...] = ()
    """All that the update computes."""

    def reached_calls(self, arms: Callable[[Value], Sequence[Value]]) -> set[Value]:
        """The calls that are needed if each `if` of the rule leads only to its `arms`."""
        seen, left = set(), list(self.roots)
        while left:
            if (value := left.pop()) not in seen:
                seen.add(value)
                left += arms(value) if is_branch(value) else value.args
        return {value for value in seen if value.op == "torch_call"}

    @cached_property
    def unconditional_calls(self) -> set[Value]:
        return self.reached_calls(lambda _: ())

    @cached_property
    def update(self) -> Kernel:
        """The kernel that writes the weight."""
        writing = self.passes[self.first_write]
        assert isinstance(writing, Map)
        return writing.loops[0].kernel

    @cached_property
    def is_one_map(self) -> bool:
        return len(self.passes) == 1 and not self.opaque

    @cached_property
    def calls(self) -> bool:
        return any(isinstance(each, Call) for each in self.passes)

    @cached_property
    def combines(self) -> bool:
        return any(isinstance(each, Combine) for each in self.passes)

    @property
    def needs_host(self) -> bool:
        """Python or torch sees its values, so they cannot be those of a step that is skipped."""
        return bool(self.calls or self.opaque or self.alone_from)

    @cached_property
    def alone_from(self) -> int:
        """The pass after the last one that involves all weights."""
        together = [isinstance(each, Combine) and not each.over_ranks for each in self.passes]
        return max((place + 1 for place, found in enumerate(together) if found), default=0)

    @cached_property
    def turns(self) -> tuple[Turn, ...]:
        def turn_of(place: int, each: Pass) -> Turn:
            if isinstance(each, Combine):
                return Turn.RANKS if each.over_ranks else Turn.WEIGHTS
            if isinstance(each, Call):
                return Turn.CALL
            return Turn.READ if place < self.first_write else Turn.WRITE

        return tuple(turn_of(*pair) for pair in enumerate(self.passes))

    @cached_property
    def calls_on_every_rank(self) -> bool:
        """Opaque state, and results that go straight into another call, are whole on all ranks."""
        calls = (each for each in self.passes if isinstance(each, Call))
        given = (x for call in calls for x in call.arguments if isinstance(x, Value))
        return bool(self.opaque) or any(x.op not in ("constant", "scalar") for x in given)
