"""The state spaces of a launch. Each access is checked for alignment, bounds and races."""

from operator import itemgetter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.cuda_sim.errors import Fault

WARP = 32
WINDOWS = {"shared": 1 << 56, "local": 2 << 56, "param": 3 << 56}
"""What a generic address adds to an address in each space."""
_FIRST_PAGE = 4096
_ADDRESS_SPACE = SimpleNamespace(
    __array_interface__={
        "data": (_FIRST_PAGE, False),
        "shape": (1 << 48,),
        "typestr": "u1",
        "version": 3,
    }
)


class Region(NamedTuple):
    start: int
    stop: int
    owner: object = None
    """Keeps the memory alive."""


class _Bounds:
    def __init__(self, space, regions):
        spans = [(0, 0)]
        for start, stop, _ in sorted(regions, key=itemgetter(0, 1)):
            if start < spans[-1][1]:  # Two storages over the same memory.
                spans[-1] = spans[-1][0], max(stop, spans[-1][1])
            else:
                spans.append((start, stop))
        self.starts, self.stops = np.array(spans, np.int64).T.copy()
        self._space = space

    def find(self, addresses, size):
        """The region of each address."""
        if np.count_nonzero(misaligned := addresses & (size - 1)):
            self._refuse("misaligned", addresses[misaligned > 0], size)
        regions = self.starts.searchsorted(addresses, "right") - 1
        if np.count_nonzero(outside := (addresses > self.stops[regions] - size) | (regions < 0)):
            self._refuse("out-of-bounds", addresses[outside], size)
        return regions

    def _refuse(self, why, addresses, size):
        raise Fault(f"{why} access of {size} bytes at {self._space} address {addresses[0]:#x}")


class _History:
    """Who last read and wrote each place, and when. An access is known by its first byte."""

    def __init__(self, size):
        self.reads, self.writes = np.zeros(size, np.int64), np.zeros(size, np.int64)

    def read(self, places, threads):
        if threads.races(self.writes[places], reads=False).any():
            raise Fault("reads what another thread wrote, with no barrier between")
        self.reads[places] = threads.stamps()

    def write(self, places, threads, changes):
        """A write that leaves the bytes as they were harms nobody."""
        if (threads.races(self.reads[places], reads=True) & changes).any():
            raise Fault("overwrites what another thread read, with no barrier between")
        if (threads.races(self.writes[places], reads=False) & changes).any():
            raise Fault("overwrites what another thread wrote, with no barrier between")
        self.writes[places] = threads.stamps()


def _cells(memory, dtype, count):
    size = dtype.itemsize * count
    return memory[: len(memory) // size * size].view(dtype).reshape(-1, count)


def _scatter(cells, rows, values):
    """Gives which rows changed."""
    changes = (cells.take(rows, 0) != values).any(1)
    cells[rows] = values
    if np.count_nonzero(cells.take(rows, 0) != values):
        raise Fault("threads write different values to one address")
    return changes


class Global:
    """This process's own memory, where `regions` allow."""

    def __init__(self, regions):
        self._bounds = _Bounds("global", regions)
        self._bytes = np.asarray(_ADDRESS_SPACE)
        self._history = _History(0)
        # Where each region's history is, less its address. It gets one when first touched.
        self._offsets = np.zeros_like(self._bounds.starts)
        self._touched = np.zeros(len(self._offsets), bool)
        self._used = 0

    def _locate(self, addresses, size):
        regions = self._bounds.find(addresses, size)
        if not (touched := self._touched[regions]).all():
            for region in np.unique(regions[~touched]):
                start, stop = self._bounds.starts[region], self._bounds.stops[region]
                self._offsets[region], self._touched[region] = self._used - start, True
                self._used += stop - start
            if self._used > len(self._history.reads):
                old, self._history = self._history, _History(max(4 * self._used, 1 << 22))
                for kind in "reads", "writes":
                    known = np.flatnonzero(getattr(old, kind))
                    getattr(self._history, kind)[known] = getattr(old, kind)[known]
        return (addresses - _FIRST_PAGE) // size, addresses + self._offsets[regions]

    def load(self, addresses, dtype, count, threads, read_only=False):
        rows, places = self._locate(addresses, dtype.itemsize * count)
        if read_only and self._history.writes[places].any():
            raise Fault("ld.global.nc reads what this launch wrote")
        self._history.read(threads.each(places), threads)
        return _cells(self._bytes, dtype, count).take(rows, 0), None

    def store(self, addresses, values, threads):
        rows, places = self._locate(threads.each(addresses), values[0].nbytes)
        changes = _scatter(_cells(self._bytes, values.dtype, values.shape[1]), rows, values)
        self._history.write(places, threads, changes)


def lay_out(variables, dynamic_bytes=0):
    """Gives each variable no more alignment than it asks for, and a gap after it."""
    regions, end = {}, 0
    for variable in sorted(variables, key=lambda variable: variable.size is None):
        start = (end // 256 + 2) * 256 + variable.alignment % 256
        end = start + (dynamic_bytes if variable.size is None else variable.size)
        regions[variable.name] = Region(start, end)
    return regions


class Private:
    """A copy of some variables for each `sharers` threads: shared, local or parameter memory."""

    def __init__(self, space, regions, threads, sharers):
        self._bounds = _Bounds(space, regions)
        self._size = (int(self._bounds.stops[-1]) // 256 + 1) * 256
        self._sharers = sharers
        size = self._size * (threads // sharers)
        self._bytes, self._written = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
        self._history = _History(size)

    def _places(self, addresses, size, threads):
        self._bounds.find(addresses, size)
        return addresses + threads.active // self._sharers * self._size

    def load(self, addresses, dtype, count, threads, read_only=False):
        """Also gives which values were never written, or None."""
        size = dtype.itemsize * count
        places = self._places(addresses, size, threads)
        self._history.read(places, threads)
        values, written = (
            _cells(x, dtype, count).take(places // size, 0) for x in (self._bytes, self._written)
        )
        return values, ~written != 0 if np.count_nonzero(~written) else None

    def store(self, addresses, values, threads):
        size, layout = values[0].nbytes, (values.dtype, values.shape[1])
        places = self._places(addresses, size, threads)
        written = _cells(self._written, *layout)
        changes = _scatter(_cells(self._bytes, *layout), places // size, values)
        self._history.write(places, threads, changes | (written[places // size, 0] == 0))
        written[places // size] = np.iinfo(values.dtype).max


class Parameters:
    def __init__(self, regions, arguments):
        self._bounds = _Bounds("param", regions)
        self._bytes = np.zeros(self._bounds.stops[-1] + 256, np.uint8)
        for (start, stop, _), argument in zip(regions, arguments, strict=True):
            self._bytes[start:stop] = np.frombuffer(argument, np.uint8)

    def load(self, addresses, dtype, count, threads, read_only=False):
        self._bounds.find(addresses, size := dtype.itemsize * count)
        return _cells(self._bytes, dtype, count).take(addresses // size, 0), None

    def store(self, addresses, values, threads):
        raise Fault("writes to a kernel's parameter")
