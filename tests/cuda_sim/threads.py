"""The threads of some blocks of a launch: which are running, and when they last met."""

import numpy as np

from tests.cuda_sim.errors import Fault
from tests.cuda_sim.memory import WARP

_ID_BITS = 40


class Threads:
    """Threads are numbered block by block, and each block is padded to whole warps."""

    def __init__(self, grid, block, blocks, counts):
        self.grid, self.block, self.counts = grid, block, counts
        self._block_size = block[0] * block[1] * block[2]
        self.stride = -(-self._block_size // WARP) * WARP
        self.count = len(blocks) * self.stride
        self._first = blocks.start * self.stride
        self.alive = np.arange(self.count) % self.stride < self._block_size
        self.active = np.flatnonzero(self.alive)
        self.spaces = {}
        self.undefined = {}
        """For each register of the running code that has any, its threads with no defined value."""
        self._time = 1
        # For each thread, the time before which the accesses of others are behind it.
        self._block_met, self._warp_met, self._warp_read = np.zeros((3, self.count), np.int64)

    def special(self, name):
        """A register such as %tid.x, for every thread."""
        number = np.arange(self.count) + self._first
        if name == "%laneid":
            return (number % WARP).astype(np.uint32)
        kind, axis = name[1:-2], "xyz".index(name[-1])
        sizes = self.block if kind.endswith("tid") else self.grid
        if kind.startswith("n"):
            return np.full(1, sizes[axis], np.uint32)
        index = number % self.stride if kind == "tid" else number // self.stride
        return (index // np.prod(sizes[:axis], dtype=int) % sizes[axis]).astype(np.uint32)

    def each(self, values):
        """A value that is the same in all threads is held once. This spells it out."""
        return values if len(values) == len(self.active) else values.repeat(len(self.active), 0)

    def need(self, register, use):
        if register in self.undefined and self.undefined[register].any():
            raise Fault(f"{use} depends on an unwritten register, lane or piece of shared memory")

    def mark(self, register, undefined):
        if undefined is not None and undefined.any():
            self.undefined[register] = self.each(undefined)
        else:
            self.undefined.pop(register, None)

    def stamps(self):
        return self.active + (self._time << _ID_BITS | self._first)

    def races(self, stamps, reads):
        """Which earlier accesses are not ordered before the running threads'."""
        if not np.count_nonzero(stamps):
            return np.False_
        me = self.active
        time, other = stamps >> _ID_BITS, (stamps & (1 << _ID_BITS) - 1) - self._first
        in_warp = self._warp_read if reads else self._warp_met
        ordered = (other // self.stride == me // self.stride) & (time < self._block_met[me])
        ordered |= (other // WARP == me // WARP) & (time < in_warp[me])
        return ~ordered & (other != me) & (stamps != 0)

    def meet(self, how):
        """A shuffle or vote orders no writes, but the loads before it have been made."""
        self._time += 1
        clock = {"block": self._block_met, "warp": self._warp_met}.get(how, self._warp_read)
        clock[self.active] = self._time
        if how == "warp":
            self._warp_read[self.active] = self._time

    def warp_bits(self, flags):
        """From a flag for every thread, each thread's warp's flags as 32 bits."""
        return np.packbits(flags, bitorder="little").view(np.uint32).repeat(WARP)

    def spread(self, values):
        """From the running threads to all threads, with zeros for the others."""
        everyone = np.zeros(self.count, values.dtype)
        everyone[self.active] = values
        return everyone
