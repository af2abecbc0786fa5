"""Ways to see what a step does on the way, for what its results cannot show."""

import ctypes
import weakref

from hoststep._backends import Row, Work
from hoststep._backends.cpu import driver, launch
from hoststep._probe.slot import Slot


def watch_launches(monkeypatch):
    """A list that gets, for each launch that writes a weight, the names of its rows' kernels."""
    launches, rows = [], weakref.WeakValueDictionary()
    make_row, entry_point = Row.__init__, driver.entry_point

    def remember(row, *arguments, **options):
        make_row(row, *arguments, **options)
        rows[row.address] = row

    def watched_entry_point(*target):
        """Native code calls the driver too, so this is a C function of the same type."""
        call = entry_point(*target)

        def record(shop, listed, count, work, *factors):
            if (work or 0) & Work.KERNELS and count:
                addresses = (ctypes.c_uint64 * count).from_address(listed)
                kernels = [rows[address].kernel for address in addresses]
                if any(b.name == "weight" for kernel in kernels for b in kernel.stores):
                    launches.append([kernel.name for kernel in kernels])
            return call(shop, listed, count, work, *factors)

        return type(call)(record)

    monkeypatch.setattr(Row, "__init__", remember)
    monkeypatch.setattr(driver, "entry_point", watched_entry_point)
    monkeypatch.setattr(launch, "_per_thread", launch._PerThread())
    return launches


def watch_builds(monkeypatch):
    """A list that gets the name of each slot as it is built."""
    names, fill = [], Slot.fill

    def record(slot, *arguments, **options):
        names.append(slot.name)
        fill(slot, *arguments, **options)

    monkeypatch.setattr(Slot, "fill", record)
    return names
