"""What the host and the kernels agree on: the table's layout, in 64-bit words."""

from enum import auto
from functools import cache

from hoststep._backends.llvm_text import Fields
from hoststep._ir import BLOCK, Kernel, Type, Value, reachable

GROUP = BLOCK
"""Work-items in a group: one for each element of a block, so a block_max is a group's reduction."""

CHUNK = 32 * BLOCK
"""Elements that one group visits. Sums depend on it in their last bits."""


class Field(Fields):
    """A row's record. The rows of a kernel are neighbours, and number their chunks from zero."""

    FIRST_CHUNK = auto()
    END_CHUNK = auto()
    START = auto()
    STOP = auto()
    ORDINAL = auto()
    FIRST_INDEX = auto()
    ADDRESSES = auto()
    """Where in the table the buffers' addresses start."""
    SCALARS = auto()
    """Where in the table the `scalar_slots` start."""
    SUMS = auto()
    """Where in the array of sums the row's start."""
    DIMENSIONS = auto()
    """Zero if every buffer is a plain array."""
    STRIDES = auto()
    """Where in the table the dimensions start, fastest first: a size, then each buffer's stride."""


@cache
def scalar_slots(kernel: Kernel) -> tuple[tuple[str | Value, Type], ...]:
    """A word each, already in the type that is used, so that a device needs no float64 for them."""
    used = reachable([*kernel.sums, *kernel.stores.values()], "scalar")
    return tuple(dict.fromkeys((value.attr, value.type) for value in used))
