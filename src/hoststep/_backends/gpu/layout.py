"""What the host and a GPU's kernels agree on: how work is cut up, and the table of rows.

The table is made of 64-bit words. It has a column for each of `Column`, of a variant's `geometry`
and of its `addressed` buffers, with a word for each row. The sets of scalars follow. So what
changes from step to step, the gradients' addresses and the scalars, lies together at the end.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from typing import NamedTuple

from hoststep._backends.llvm_text import Fields
from hoststep._backends.strides import Strides
from hoststep._ir import BAND, CHUNK, SUM_LANES, Buffer, Kernel, Type, Value, reachable

WORD = 8
GROUP = 128
"""Threads in a group, which CUDA calls a block and SYCL a work-group."""
TILE = 4096
"""Elements that one group stores."""
TEAMS = GROUP // SUM_LANES
"""A team has a thread for each lane of a sum, and reduces one chunk."""
COLUMNS_PER_THREAD = 4
"""In a reduction along the height."""

ENTRIES = "reduce", "finish", "store"
"""The entry points that a kernel can have, in the order in which they are launched."""


class Column(Fields):
    FIRST_TO_REDUCE = auto()
    """The first of the row's groups, in each of ENTRIES."""
    FIRST_TO_FINISH = auto()
    FIRST_TO_STORE = auto()
    SCRATCH = auto()
    """The first of its words of scratch memory."""
    START = auto()
    STOP = auto()
    ORDINAL = auto()
    FIRST_INDEX = auto()
    SCALARS = auto()
    """Where in the table its scalars start."""


class Spacing(Enum):
    """Where a strided buffer keeps the elements of the fastest dimension."""

    ADJACENT = auto()
    REPEATED = auto()
    APART = auto()


class Cuts(NamedTuple):
    """How a row's reductions are cut up. A tensor's own are those of a single line.

    The row's scratch memory holds a total for each reduction of the tensor, then the results of
    the chunks, then those of the bands. A line of one chunk, or a column of one band, needs none.
    """

    lines: int
    height: int
    width: int
    chunks: int
    """In a line."""
    bands: int
    """In a plane."""
    strips: int
    """The bands of all planes."""
    columns: int
    """Of all planes."""
    groups_across: int
    """Those that reduce along the width. Those for the height come after."""
    finishers_across: int
    first_band_word: int


class Needs(NamedTuple):
    """What a row's reductions take."""

    to_reduce: int
    to_finish: int
    scratch: int


Key = str | tuple[str, int] | tuple[str, Buffer] | tuple[str, Buffer, int]


@dataclass(frozen=True)
class Variant:
    """A kernel, and what its code assumes about strides. Rows that share one share a launch."""

    kernel: Kernel
    dimensions: int = 0
    spacings: tuple[tuple[Buffer, Spacing], ...] = ()
    """Of the buffers that are not plain arrays."""
    picked: tuple[Buffer, ...] = ()

    @cached_property
    def across(self) -> tuple[Value, ...]:
        """The reductions of the tensor, or along the width."""
        return tuple(value for value in self.kernel.reductions if value.attr != "height")

    @cached_property
    def down(self) -> tuple[Value, ...]:
        return tuple(value for value in self.kernel.reductions if value.attr == "height")

    @cached_property
    def entries(self) -> tuple[str, ...]:
        wanted = self.kernel.reductions, self.kernel.reductions, self.kernel.stores
        return tuple(name for name, work in zip(ENTRIES, wanted, strict=True) if work)

    @cached_property
    def geometry(self) -> tuple[Key, ...]:
        """The columns that stay the same for as long as a row lives."""
        dimensions = range(self.dimensions)
        return (
            *(Cuts._fields if self.kernel.reductions else ()),
            *(("size", dim) for dim in dimensions),
            *(("stride", buffer, dim) for buffer, _ in self.spacings for dim in dimensions),
            *(("picks", buffer) for buffer in self.picked),
        )

    @cached_property
    def addressed(self) -> tuple[Buffer, ...]:
        """The buffers in use. Those that are only read, as a gradient is, come last."""
        kernel = self.kernel
        read = [buffer for buffer in kernel.buffers if buffer in kernel.loaded]
        read.sort(key=lambda buffer: not buffer.uniform)
        return tuple(dict.fromkeys([*kernel.stores, *kernel.results, *read]))

    @cached_property
    def roots(self) -> tuple[Value, ...]:
        gate = () if self.kernel.gate is None else (self.kernel.gate,)
        return (*self.kernel.reductions, *self.kernel.stores.values(), *gate)

    @cached_property
    def scalars(self) -> tuple[tuple[str | Value, Type], ...]:
        """A word each, already in the type that is used, so a device needs no float64 for them."""
        return tuple((value.attr, value.type) for value in reachable(self.roots, "scalar"))

    @cached_property
    def columns(self) -> int:
        return len(Column) + len(self.geometry) + len(self.addressed)


_shared_variant = cache(Variant)


def describe_strides(kernel: Kernel, strides: Strides | None) -> tuple[Variant, dict[Key, int]]:
    """The variant that walks these strides, and the geometry that they make."""
    if strides is None:
        return _shared_variant(kernel), {}
    # A picked dimension is never the fastest, whose elements a thread takes together.
    padding = (1,) * (len(strides.sizes) == 1 and any(strides.picks))
    sizes = (*padding, *strides.sizes)
    geometry: dict[Key, int] = {("size", dim): size for dim, size in enumerate(sizes)}
    spacings, picked = [], []
    picks = strides.picks or (0,) * len(kernel.buffers)
    for buffer, steps, pick in zip(kernel.buffers, strides.of_buffers, picks, strict=True):
        if not steps or buffer not in kernel.walked:
            continue
        steps = (*padding, *steps)
        geometry |= {("stride", buffer, dim): step for dim, step in enumerate(steps)}
        spacing = {0: Spacing.REPEATED, 1: Spacing.ADJACENT}.get(steps[0], Spacing.APART)
        spacings.append((buffer, spacing))
        if pick:
            picked.append(buffer)
            geometry["picks", buffer] = pick
    if not spacings:
        return _shared_variant(kernel), {}
    return _shared_variant(kernel, len(sizes), tuple(spacings), tuple(picked)), geometry


def _parts(count: int, size: int) -> int:
    return -(-count // size)


def cut(variant: Variant, planes: int, height: int, width: int) -> tuple[Cuts, Needs]:
    """An empty line or column counts as one piece, so that its result is written."""
    across, down = len(variant.across), len(variant.down)
    lines, columns = planes * height, planes * width
    chunks, bands = max(_parts(width, CHUNK), 1), max(_parts(height, BAND), 1)
    strips = planes * bands
    groups_across = _parts(lines * chunks, TEAMS) if across else 0
    groups_down = _parts(strips * _parts(width, COLUMNS_PER_THREAD), GROUP) if down else 0
    finishers_across = _parts(lines, TEAMS) if across and chunks > 1 else 0
    finishers_down = _parts(columns, GROUP) if down and bands > 1 else 0
    first_band_word = across + (across * lines * chunks if chunks > 1 else 0)
    cuts = Cuts(
        lines=lines,
        height=height,
        width=width,
        chunks=chunks,
        bands=bands,
        strips=strips,
        columns=columns,
        groups_across=groups_across,
        finishers_across=finishers_across,
        first_band_word=first_band_word,
    )
    needs = Needs(
        to_reduce=groups_across + groups_down,
        to_finish=finishers_across + finishers_down,
        scratch=first_band_word + (down * strips * width if bands > 1 else 0),
    )
    return cuts, needs
