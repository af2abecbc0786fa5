"""Checks, on Linux or Windows, that a launch runs on the threads that torch started."""

import ctypes
import os
import sys
import threading

import torch

from hoststep._backends import Work, launch
from hoststep._backends.cpu import jit
from hoststep._ir import Buffer, Kernel
from hoststep._placement.binding import bind

_SNAPSHOT_OF_THREADS = 4


def _thread_ids():
    if sys.platform != "win32":
        return set(map(int, os.listdir("/proc/self/task")))
    kernel32 = ctypes.WinDLL("kernel32")
    kernel32.CreateToolhelp32Snapshot.restype = ctypes.c_void_p
    snapshot = ctypes.c_void_p(kernel32.CreateToolhelp32Snapshot(_SNAPSHOT_OF_THREADS, 0))
    entry = (ctypes.c_uint32 * 7)(28)  # THREADENTRY32: its size, a spare, the thread, the process.
    found, advance = set(), kernel32.Thread32First
    while advance(snapshot, entry):
        if entry[3] == os.getpid():
            found.add(entry[2])
        advance = kernel32.Thread32Next
    kernel32.CloseHandle(snapshot)
    return found


def check_that_torchs_threads_work():
    """Call it before anything else has run in parallel."""
    before = _thread_ids()
    torch.set_num_threads(2)
    tensor = torch.ones(2**17).add_(1)
    torchs, workers, both = _thread_ids() - before, set(), threading.Event()

    @ctypes.CFUNCTYPE(None)
    def stand_in_for_the_kernel():
        workers.add(threading.get_native_id())
        if len(workers) < 2:
            both.wait(60)  # Or the first thread could do all the work.
        both.set()

    buffer = Buffer("x", torch.float32)
    row = bind(Kernel("increment", [buffer], {buffer: buffer.load() + 1.0}), [tensor])
    row.record.first_sweep = jit.address_of(stand_in_for_the_kernel)
    launch([row], Work.KERNELS)
    helpers = workers - {threading.get_native_id()}
    assert len(workers) == 2 and helpers <= torchs, f"{workers} worked, and torch has {torchs}"
