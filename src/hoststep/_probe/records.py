"""What Python and the probe agree on, in 64-bit words."""

from enum import auto

from hoststep._backends.llvm_text import Fields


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


class TableField(Fields):
    SLOTS = auto()
    SLOT_COUNT = auto()
    GROUPS = auto()
    """For each group: its record, and how many of the slots are its."""
    GROUP_COUNT = auto()
    ACTIVE = auto()
    """Filled with the index of each slot that has a gradient."""
    ROWS = auto()
    """Filled with their rows."""
    ACTIVE_COUNT = auto()
    DIFFERING = auto()
    DIFFERING_COUNT = auto()
    SPANS = auto()
    """Four arrays, of ROOM pairs each: this probe's spans, the written ones, and two to sort in."""
    ROOM = auto()
    SORTED = auto()
    """The written spans in order, if SORTED_COUNT is not negative. They are then disjoint."""
    SORTED_COUNT = auto()


class SlotField(Fields):
    WEIGHT = auto()
    WATCHES = auto()
    """Zero until the slot is built."""
    WATCH_COUNT = auto()
    STATE_LENGTH = auto()
    """The size of its state dict, or zero if only Python can find its tensors."""
    ROW = auto()
    ADDRESSES = auto()
    LINKS = auto()
    """Pairs of a place among ADDRESSES, and a word of another row that gets the same address."""
    LINK_WORDS = auto()
    VERDICT = auto()
    HINTS = auto()
    """Where objects were at the last step, so that they can be prefetched. Never dereferenced."""


HINTED_WATCHES, HINTS_EACH = 6, 4
SLOT_WORDS = SlotField.HINTS + HINTS_EACH * (1 + HINTED_WATCHES)


class CallField(Fields):
    """For the one native call that probes a table of one slot, and updates it."""

    TABLE = auto()
    NUMBERS = auto()
    LIMITS = auto()
    """For each number, the least that this call takes, and the first that is too large."""
    LAUNCH = auto()
    WORKSHOP = auto()


class WatchField(Fields):
    KEY = auto()
    PLACE = auto()
    ROLE = auto()
    CLASS = auto()
    DISPATCH_KEYS = auto()
    DTYPE = auto()
    DEVICE_INDEX = auto()
    ITEM_SIZE = auto()
    EXTENT = auto()
    DIMENSIONS = auto()
    SHAPE = auto()
    """The sizes, the strides, then the words that the tensor must hold."""
    CONTENT_LENGTH = auto()


class GroupField(Fields):
    OPTIONS = auto()
    OPTION_COUNT = auto()
    CHANGED = auto()


class OptionField(Fields):
    KEY = auto()
    EXPECTED = auto()
    """The object that was read, zero if the group had none, or NEVER."""
    NUMBER = auto()
    """Zero, or where a float from LOW to below HIGH is put without asking Python."""
    EXPECTED_NUMBER = auto()
    LOW = auto()
    HIGH = auto()


NEVER = 1
"""Expected in place of an object that can change from within, such as a list or a tensor."""
