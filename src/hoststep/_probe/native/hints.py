"""Prefetches the objects that the probe will come to, from where they were at the last step."""

import ctypes

from hoststep._backends.cpu.targets import CACHE_LINE
from hoststep._backends.llvm_text import Function
from hoststep._probe.native.objects import (
    Offsets,
)
from hoststep._probe.records import (
    HINTED_WATCHES,
    HINTS_EACH,
    SlotRecord,
    word_of,
)

_SLOTS_AHEAD = 2
_STORAGE_IN_HANDLE, _KEYS_IN_DICT = 2, 4  # Only for prefetching, so it does no harm if they move.


def _hints(code: Function, slot: str, index: str | int) -> str:
    """The first are for the state dict, and the next for each watch."""
    return code.element(
        f"[{HINTS_EACH} x ptr]", code.element("ptr", slot, word_of(SlotRecord.hints)), index
    )


def leave_hints(code: Function, index: str, tensor: str, offsets: Offsets) -> None:
    with code.when(code.integer("icmp slt", index, HINTED_WATCHES)):
        hints = _hints(code, "%slot", code.integer("add", index, 1))
        handle = code.read("ptr", tensor, offsets.handle_in_tensor)
        inside = (
            code.read("ptr", handle, i) for i in (_STORAGE_IN_HANDLE, offsets.counter_in_handle)
        )
        for place, hint in enumerate((tensor, handle, *inside)):
            code.write("ptr", hint, hints, place)


def leave_state_hints(code: Function, state: str) -> None:
    for place, hint in enumerate((state, code.read("ptr", state, _KEYS_IN_DICT))):
        code.write("ptr", hint, _hints(code, "%slot", 0), place)


def _prefetch(code: Function, address: str, size: int = 1) -> None:
    for offset in range(0, size, CACHE_LINE):
        code.prefetch(code.element("i8", address, offset))


def prefetch_slots(code: Function, slots: str, index: str, count: str, offsets: Offsets) -> None:
    """After a pass over the weights, a slot's objects are some forty lines out of the cache."""
    near, far = (
        code.read(
            "ptr", slots, code.smaller(code.integer("add", index, n), code.integer("sub", count, 1))
        )
        for n in (_SLOTS_AHEAD, 2 * _SLOTS_AHEAD)
    )
    _prefetch(code, far, ctypes.sizeof(SlotRecord) + CACHE_LINE)
    for field, size in (SlotRecord.row, 3 * CACHE_LINE), (SlotRecord.addresses, 2 * CACHE_LINE):
        _prefetch(code, code.get(near, field, "ptr"), size)
    for place, size in enumerate((CACHE_LINE, 3 * CACHE_LINE)):
        _prefetch(code, code.read("ptr", _hints(code, near, 0), place), size)
    watches = code.smaller(code.get(near, SlotRecord.watch_count), HINTED_WATCHES)
    with code.loop(0, watches) as watch:
        hints = _hints(code, near, code.integer("add", watch, 1))
        for place, size in enumerate(
            (1, 8 * offsets.keys_in_handle + CACHE_LINE, 2 * CACHE_LINE, 1)
        ):
            _prefetch(code, code.read("ptr", hints, place), size)
