"""Finds the OpenMP runtime that torch uses, so that both share one pool of threads."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from hoststep._backends.cpu.jit import address_of

_BUNDLED = {"darwin": "libomp.dylib", "win32": "libiomp5md.dll"}


@dataclass(frozen=True)
class Runtime:
    route: str
    """The interface that the driver forks by: "gomp" or "kmp"."""
    fork: int
    helper: int
    keep_alive: object


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return address_of(getattr(library, symbol))


def gomp_runtime(library: ctypes.CDLL) -> Runtime:
    fork, helper = _address(library, "GOMP_parallel"), _address(library, "omp_get_thread_num")
    return Runtime("gomp", fork, helper, library)


def kmp_runtime(library: ctypes.CDLL) -> Runtime:
    helpers = (ctypes.c_void_p * 2)(
        _address(library, "__kmpc_global_thread_num"), _address(library, "__kmpc_push_num_threads")
    )
    fork = _address(library, "__kmpc_fork_call")
    return Runtime("kmp", fork, ctypes.addressof(helpers), (library, helpers))


@cache
def find_runtime() -> Runtime | None:
    """None if this build of torch has no OpenMP."""
    try:
        if sys.platform in _BUNDLED:
            bundled = Path(torch.__file__).parent / "lib" / _BUNDLED[sys.platform]
            # conda's builds keep the runtime beside Python, where its bare name finds it.
            return kmp_runtime(ctypes.CDLL(str(bundled) if bundled.exists() else bundled.name))
        # Opening libgomp by name would start a second pool when another runtime is preloaded.
        process = ctypes.CDLL(None)
        if hasattr(process, "GOMP_parallel"):
            return gomp_runtime(process)
        # torch's ARM wheels keep it out of the global scope, among their extension's dependencies.
        return gomp_runtime(ctypes.CDLL(torch._C.__file__))
    except (OSError, AttributeError):
        return None
