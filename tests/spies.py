"""Ways to see what a step does on the way, for what its results cannot show."""

import ctypes
import weakref

from hoststep import _backends
from hoststep._backends import Row, Work
from hoststep._step.slot import Slot


def watch_launches(monkeypatch):
    """A list that gets, for each launch that stores, the names of its rows' kernels."""
    launches, rows = [], weakref.WeakValueDictionary()
    make_row, launch_listed = Row.__init__, _backends.launch_listed

    def remember(row, *arguments, **options):
        make_row(row, *arguments, **options)
        rows[row.address] = row

    def record(listed, count, work, *factors):
        if work & Work.STORES and count:
            addresses = (ctypes.c_uint64 * count).from_address(listed)
            launches.append([rows[address].kernel.name for address in addresses])
        return launch_listed(listed, count, work, *factors)

    monkeypatch.setattr(Row, "__init__", remember)
    for module in ("hoststep._backends", "hoststep._step.table"):
        monkeypatch.setattr(f"{module}.launch_listed", record)
    return launches


def watch_builds(monkeypatch):
    """A list that gets the name of each slot as it is built."""
    names, fill = [], Slot.fill

    def record(slot, *arguments, **options):
        names.append(slot.name)
        fill(slot, *arguments, **options)

    monkeypatch.setattr(Slot, "fill", record)
    return names
