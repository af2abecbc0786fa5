"""x86 orders ordinary loads and stores so strongly that no run on it shows a missing barrier."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import torch

from hoststep._backends.cpu import builtin, collective, jit, loops
from hoststep._backends.cpu.targets import choose_target, targets_for
from hoststep._kernels.allreduce import allreduce_kernel, staging_kernel
from tests.tools import ARM_COMPILER, ARM_EMULATOR, needs_arm_tools


def body_of(function, triple):
    target = targets_for(triple)[0]
    assembly = jit.assembly(collective.source(target), target)
    return re.search(rf"^{function}:(.*?)^\.Lfunc_end", assembly, re.S | re.M)[1]


@pytest.mark.parametrize(
    ("triple", "function", "instructions"),
    [
        ("aarch64-unknown-linux-gnu", "raise_counter", ["stlr", "ldar"]),
        ("aarch64-unknown-linux-gnu", "await_counter", ["ldar", "isb", "ldaxr", "stlxr"]),
        ("x86_64-unknown-linux-gnu", "raise_counter", ["xchgq"]),
        ("x86_64-unknown-linux-gnu", "await_counter", ["pause", "lock"]),
    ],
)
def test_counters_release_and_acquire(triple, function, instructions):
    assert set(instructions) <= set(body_of(function, triple).split())


def test_a_builtin_runs_without_the_gil():
    holds_gil = ctypes.pythonapi.PyGILState_Check
    call = builtin.without_gil(ctypes.cast(holds_gil, ctypes.c_void_p).value, choose_target(""))
    assert (holds_gil(), ctypes.c_int(call(b"", 0, 0)).value) == (1, 0)


def test_arm_build_sums_under_qemu(tmp_path):
    needs_arm_tools()
    target = targets_for("aarch64-unknown-linux-gnu")[0]
    kernels = {
        "sum": allreduce_kernel(torch.float32, 3, False),
        "stream": staging_kernel(streaming=True),
    }
    sources = {
        name: loops.source(kernel, target).replace("@stores", f"@{name}")
        for name, kernel in kernels.items()
    }
    for name, source in (sources | {"collective": collective.source(target)}).items():
        (tmp_path / f"{name}.o").write_bytes(jit.object_file(source, target))
    macros = [
        f"-D{name}={getattr(collective, name)}"
        for name in ("DONE", "STALLED", "WOKEN", "REGION_BYTES")
    ]
    inputs = [Path(__file__).with_name("arm_ranks.c"), *tmp_path.glob("*.o")]
    program = tmp_path / "ranks"
    subprocess.run([ARM_COMPILER, "-static", *macros, *inputs, "-o", program], check=True)
    subprocess.run([ARM_EMULATOR, program], check=True, timeout=120)
