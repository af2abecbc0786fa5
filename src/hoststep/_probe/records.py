"""What Python and the probe agree on, in 64-bit words."""

import ctypes
from typing import Any

from hoststep._backends.words import word_fields


class Verdict:
    """What a probe found, as bits. With none, the table's rows are ready for one launch."""

    REGROUP = 1
    """The groups no longer list the table's parameters. No slot was looked at."""
    REREAD = 2
    """Some groups are marked as changed. No slot was looked at."""
    DIFFERS = 4
    """The slots in `differing` are not what they expect to be."""
    TANGLED = 8
    """Some tensor that will be written shares memory with another."""
    SPECIAL = 16
    """Some slot needs more than a launch on the CPU."""


class Role:
    READ = 0
    WRITTEN = 1
    COUNTED = 2
    """Written, without a change of autograd version."""


class TableRecord(ctypes.Structure):
    _fields_ = word_fields(
        "slots",
        "slot_count",
        "groups",  # For each group: its record, and how many of the slots are its.
        "group_count",
        "active",  # Filled with the index of each slot that has a gradient.
        "rows",  # Filled with their rows.
        "active_count",
        "differing",
        "differing_count",
        "spans",  # Four arrays of `room` pairs: all spans, the written ones, and two to sort in.
        "room",
        "sorted",  # The written spans in order, and disjoint, unless sorted_count is negative.
        "sorted_count",
    )


HINTED_WATCHES, HINTS_EACH = 6, 4


class SlotRecord(ctypes.Structure):
    _fields_ = (
        *word_fields(
            "weight",
            "watches",  # Zero until the slot is built.
            "watch_count",
            "state_length",  # The size of its state dict, or zero if Python finds its tensors.
            "row",
            "addresses",
            "links",  # Pairs of a place among `addresses`, and another row's word that needs it.
            "link_words",
            "verdict",
        ),
        # Where objects were at the last step, so that they can be prefetched. Never dereferenced.
        ("hints", ctypes.c_int64 * (HINTS_EACH * (1 + HINTED_WATCHES))),
    )


class CallRecord(ctypes.Structure):
    """For the one native call that probes a table of one slot, and updates it."""

    _fields_ = word_fields(
        "table",
        "numbers",
        "limits",  # For each number, the least that this call takes, and the first too large.
        "launch",
        "workshop",
    )


class WatchRecord(ctypes.Structure):
    _fields_ = word_fields(
        "key",
        "place",
        "role",
        "kind",
        "dispatch_keys",
        "dtype",
        "device_index",
        "item_size",
        "extent",
        "dimensions",
        "shape",  # The sizes, the strides, then the words that the tensor must hold.
        "content_length",
    )


class GroupRecord(ctypes.Structure):
    """It has an OptionRecord for each item of the param group, in the dict's order."""

    _fields_ = word_fields("options", "option_count", "changed")


class OptionRecord(ctypes.Structure):
    _fields_ = (
        *word_fields(
            "key",
            "expected",  # The object that was read, NEVER, or ANYTHING.
            "number",  # Zero, or where a float from `low` to below `high` goes without Python.
        ),
        *((name, ctypes.c_double) for name in ("expected_number", "low", "high")),
    )


def word_of(field: Any) -> int:
    """Its place in its record."""
    place: int = field.offset // 8
    return place


NEVER = 1
"""Expected in place of an object that can change from within, such as a list or a tensor."""
ANYTHING = 2
"""Expected under a key that is no option."""
