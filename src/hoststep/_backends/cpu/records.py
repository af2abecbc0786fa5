"""What Python tells the driver: about its threads and scratch memory, and about each row."""

import ctypes

from hoststep._backends.row import Record
from hoststep._backends.words import word_fields


class Route:
    """How the driver runs a row, as bits. The rows of one route share their launch's threads."""

    STORING = 1
    REDUCING = 2
    """One sweep, which may store as well."""
    TWICE = 4
    """A sweep that reduces, then one that stores."""
    BY_LINE = 8


class Shop(ctypes.Structure):
    _fields_ = word_fields(
        "threads",
        "fork",
        "fork_helper",
        "scratch",
        "scratch_per_thread",
        "carry",
        "cursors",
        "partials",  # For reductions by line.
        "partial_room",  # In doubles.
    )


class CpuRecord(Record):
    _fields_ = word_fields(
        "first_sweep",
        "strides",  # A description, or zero.
        "gathers",  # Whether the sweeps find buffers with strides in the scratch area.
        "partials",  # Of each chunk, or of each tile from `first_tile`.
        "partials_each",
        "first_stores",
        "finish",  # Adds up the partials, and writes the results.
        "totals",
        "second_sweep",
    )
    arrays: tuple[object, ...]
    """Keeps alive what the fields point to."""


class LinesRecord(CpuRecord):
    """The unit of work is a tile: `tile_lines` lines, of at most CHUNK columns."""

    _fields_ = word_fields(
        "planes",
        "height",
        "width",
        "tile_lines",
        "stretch",  # The lines after which a new tile must start: a plane's, or all.
        "tiles_across",
        "tiles_down",  # In a stretch.
        "tiles",
        "first_tile",  # The driver takes as many at once as it has room for partials.
        "end_tile",
    )
