"""Turns a kernel into a SPIR-V module."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import llvmlite

from hoststep._backends.gpu.entry import PARAMETERS, Entry
from hoststep._backends.gpu.layout import GROUP, Variant
from hoststep._backends.gpu.source import source
from hoststep._backends.gpu.sycl import emit

# OpenCL's built-ins, by their mangled names.
_GROUP_ID = "_Z12get_group_idj"
_LOCAL_ID = "_Z12get_local_idj"
_BARRIER = "_Z7barrierj"
_LOCAL_AND_GLOBAL_FENCE = 3


class SyclEntry(Entry):
    """A device chooses the size of its sub-groups, so threads meet as a whole group."""

    native_half = False  # fp16 is optional in SPIR-V, and so are its subnormals.

    def __init__(self, name: str) -> None:
        group_size = f"!reqd_work_group_size !{{i32 {GROUP}, i32 1, i32 1}}"
        super().__init__(f"define spir_kernel void @{name}({PARAMETERS}) {group_size}")
        self.group = self.call("i64", _GROUP_ID, ("i32", 0))
        self.thread = self.call("i64", _LOCAL_ID, ("i32", 0))

    def sync_warp(self) -> None:
        self.call("void", _BARRIER, ("i32", _LOCAL_AND_GLOBAL_FENCE))

    def largest_among(self, value: str, threads: int) -> str:
        self.do(f"store i32 {value}, {self.shared('i32', GROUP, self.thread)}")
        self.sync_warp()
        first = self.integer("and", self.thread, -threads)
        for neighbour in range(threads):
            theirs = self.shared("i32", GROUP, self.integer("add", first, neighbour))
            value = self.larger(value, self.let(f"load i32, {theirs}"))
        self.sync_warp()
        return value


@cache
def spirv(variant: Variant) -> bytes:
    done = subprocess.run(
        [sys.executable, "-S", emit.__file__],  # -S: no site hook may print, or import more.
        input=source(SyclEntry, variant).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])},
        check=False,
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace")
        raise RuntimeError(f"LLVM could not turn {variant.kernel} into SPIR-V:\n{reason}")
    return done.stdout
