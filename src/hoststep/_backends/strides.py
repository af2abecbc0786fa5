"""Where a row's elements live, when some of its buffers are not plain arrays."""

from typing import NamedTuple


class Strides(NamedTuple):
    """Element `i` is split into one index for each of `sizes`, the fastest first."""

    sizes: tuple[int, ...]
    of_buffers: tuple[tuple[int, ...] | None, ...]
    """In elements, for each of the kernel's buffers. None for a plain array, or one not walked."""
    picks: tuple[int, ...] = ()
    """For each buffer, zero or the address of int64s through which it looks up its slowest index.
    Only a back end that `follows_picks` takes them."""
