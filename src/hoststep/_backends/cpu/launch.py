"""Calls the driver, with the threads and the scratch memory that it needs."""

import contextlib
import ctypes
import mmap
import os
import threading
from array import array
from collections.abc import Iterator

from torch import get_num_threads

from hoststep._backends.cpu import carrying, driver, openmp, strided
from hoststep._backends.cpu.driver import CHUNK
from hoststep._backends.cpu.targets import choose_target, target_variable
from hoststep._backends.cpu.threads import choose_threads
from hoststep._backends.environment import watcher
from hoststep._backends.words import start_of, words

_ENOUGH_TO_SPARE_ONE = 8

_needs = (0, False, os.getpid())
"""Of all rows so far: the most buffers of a strided one, and whether one carries a value. Then the
process, since threads do not survive a fork."""
_needs_lock = threading.Lock()


def reserve(strided_buffers: int, carries: bool) -> None:
    global _needs
    if strided_buffers > _needs[0] or carries > _needs[1]:
        with _needs_lock:
            _needs = max(_needs[0], strided_buffers), _needs[1] or carries, _needs[2]


class Workshop:
    """What one Python thread's launches share. Only the pages that are used take memory."""

    def __init__(self, threads: int) -> None:
        buffers, carries, _ = _needs
        runtime = openmp.find_runtime()
        self.call = driver.entry_point(
            choose_target("generic"), runtime.route if runtime else "gomp"
        )
        each = strided.scratch_bytes(buffers)
        size = threads * each + carries * carrying.MOST_CHUNKS * CHUNK * 8
        self.memory = mmap.mmap(-1, size or 1, access=mmap.ACCESS_COPY)
        scratch = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        fork, helper = (runtime.fork, runtime.helper) if runtime else (0, 0)
        self.cursors = words((threads + 1) * driver.CURSOR_WORDS)
        carry, cursors = scratch + threads * each, start_of(self.cursors) + 4 * driver.CURSOR_WORDS
        # In the order of driver.Shop.
        self.record = array("Q", (threads, fork, helper, scratch, each, carry, cursors))
        self.address = start_of(self.record)


class _PerThread(threading.local):
    workshop: Workshop
    circumstances: object = None
    """Those under which `workshop` is known to be the right one."""


_per_thread = _PerThread()
_threads_variable, _ranks_variable = watcher("HOSTSTEP_NUM_THREADS"), watcher("LOCAL_WORLD_SIZE")


def _outdate_workshops() -> None:
    global _needs
    _needs = *_needs[:2], os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_outdate_workshops)


def circumstances() -> tuple[object, ...]:
    """All that the choice of a thread's workshop and target depends on."""
    return _threads_variable(), _ranks_variable(), target_variable(), get_num_threads(), _needs


def workshop() -> Workshop:
    if (now := circumstances()) != _per_thread.circumstances:
        _per_thread.circumstances = None
        _per_thread.workshop = Workshop(choose_threads().number)
        _per_thread.circumstances = now
    return _per_thread.workshop


@contextlib.contextmanager
def sparing_a_core() -> Iterator[None]:
    """For launches beside a busy thread: a team waits for any member that has lost its core."""
    record = workshop().record
    threads = record[0]
    try:
        record[0] -= threads >= _ENOUGH_TO_SPARE_ONE
        yield
    finally:
        record[0] = threads


def launch_listed(rows: int, count: int, work: int, grad_factor: float, clip_factor: float) -> int:
    """`launch`, for an array of the addresses of rows that all run on the CPU."""
    shop = workshop()
    return shop.call(shop.address, rows, count, work, grad_factor, clip_factor)
