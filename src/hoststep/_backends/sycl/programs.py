"""Compiles a kernel: to one SPIR-V module, and that for a device."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite

from hoststep._backends.sycl import emit, entries
from hoststep._backends.sycl.devices import import_dpctl
from hoststep._ir import F64, Kernel, Value

BUILD_OPTIONS = "-cl-fp32-correctly-rounded-divide-sqrt"
"""Intel's GPU compiler takes this spelling from Level Zero too."""


@cache
def spirv(kernel: Kernel) -> bytes:
    done = subprocess.run(
        [sys.executable, "-S", emit.__file__],  # -S: no site hook may print, or import more.
        input=entries.source(kernel).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])},
        check=False,
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace")
        raise RuntimeError(f"LLVM could not turn {kernel} into SPIR-V:\n{reason}")
    return done.stdout


def needs_float64(kernel: Kernel) -> bool:
    @cache
    def is_wide(value: Value) -> bool:
        return value.type is F64 or any(map(is_wide, value.args))

    return any(map(is_wide, [*kernel.sums, *kernel.stores.values()]))


@cache
def entry_points(kernel: Kernel, context: Any, device: Any) -> dict[str, Any]:
    """By name. They run on any queue of that context and device."""
    if not device.has_aspect_fp64 and needs_float64(kernel):
        raise RuntimeError(
            f"{device.name} has no float64 arithmetic, which gradient norms (max_grad_norm, "
            "skip_nonfinite), Lamb and float64 tensors need; "
            "pass offload=True to update on the host"
        )
    dpctl = import_dpctl()
    queue = dpctl.SyclQueue(context, device)
    program = dpctl.program.create_program_from_spirv(queue, spirv(kernel), BUILD_OPTIONS)
    return {name: program.get_sycl_kernel(name) for name in entries.needed(kernel)}
