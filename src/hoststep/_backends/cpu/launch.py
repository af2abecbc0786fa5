"""Calls the driver, with the threads and the scratch memory that it needs."""

import contextlib
import ctypes
import mmap
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from torch import get_num_threads

from hoststep._backends.cpu import carrying, driver, openmp, strided
from hoststep._backends.cpu.records import Shop
from hoststep._backends.cpu.targets import choose_target, target_variable
from hoststep._backends.cpu.threads import choose_threads
from hoststep._backends.environment import watcher
from hoststep._backends.words import start_of, words
from hoststep._ir import CHUNK

_ENOUGH_TO_SPARE_ONE = 8


class _Needs(NamedTuple):
    """The scratch memory that any row so far has asked for."""

    gathered_buffers: int = 0
    carries: int = False
    partials: int = 0


_needs, _needs_lock = _Needs(), threading.Lock()
_process = os.getpid()
"""Threads do not survive a fork."""


def reserve(gathered_buffers: int, carries: bool, partials: int) -> None:
    global _needs
    if gathered_buffers or carries or partials:
        with _needs_lock:
            _needs = _Needs(*map(max, _needs, (gathered_buffers, carries, partials)))


class Workshop:
    """What one Python thread's launches share. Only the pages that are used take memory."""

    def __init__(self, threads: int) -> None:
        needs, runtime = _needs, openmp.find_runtime()
        self.call = driver.entry_point(
            choose_target("generic"), runtime.route if runtime else "gomp"
        )
        each = strided.scratch_bytes(needs.gathered_buffers)
        carry_bytes = needs.carries * carrying.MOST_CHUNKS * CHUNK * 8
        size = threads * each + carry_bytes + 8 * needs.partials
        self.memory = mmap.mmap(-1, size or 1, access=mmap.ACCESS_COPY)
        scratch = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.cursors = words((threads + 1) * driver.CURSOR_WORDS)
        self.record = Shop(
            threads=threads,
            fork=runtime.fork if runtime else 0,
            fork_helper=runtime.helper if runtime else 0,
            scratch=scratch,
            scratch_per_thread=each,
            carry=scratch + threads * each,
            cursors=start_of(self.cursors) + 4 * driver.CURSOR_WORDS,
            partials=scratch + threads * each + carry_bytes,
            partial_room=needs.partials,
        )
        self.address = ctypes.addressof(self.record)


class _PerThread(threading.local):
    workshop: Workshop
    circumstances: object = None
    """Those under which `workshop` is known to be the right one."""


_per_thread = _PerThread()
_threads_variable, _ranks_variable = watcher("HOSTSTEP_NUM_THREADS"), watcher("LOCAL_WORLD_SIZE")


def _outdate_workshops() -> None:
    global _process
    _process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_outdate_workshops)


def circumstances() -> tuple[object, ...]:
    """All that the choice of a thread's workshop and target depends on."""
    return (
        _threads_variable(),
        _ranks_variable(),
        target_variable(),
        get_num_threads(),
        _needs,
        _process,
    )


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
    threads = record.threads
    try:
        record.threads -= threads >= _ENOUGH_TO_SPARE_ONE
        yield
    finally:
        record.threads = threads
