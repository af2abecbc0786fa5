import platform
import shutil

import pytest
import torch

from hoststep._backends.cpu import targets
from tests.backends.cpu.workload import assert_same_outcome, finish, inputs, outcome, start_module

X86 = "x86_64-unknown-linux-gnu"
HASWELL = {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
SKYLAKE = HASWELL | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@pytest.fixture
def pretend(monkeypatch):
    def forget():
        targets.host_features.cache_clear()
        targets.available_targets.cache_clear()

    def pretend(triple, features):
        def report():
            if features is None:
                raise RuntimeError("failed to get host cpu features.")
            return {name: name in features for name in SKYLAKE}

        monkeypatch.setattr(targets.llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(targets.llvm, "get_host_cpu_features", report)
        forget()

    yield pretend
    forget()


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        (X86, SKYLAKE, "avx512"),
        (X86, HASWELL | {"avx512f", "avx512cd"}, "avx2"),
        (X86, HASWELL - {"f16c"}, "generic"),
        (X86, {"avx"}, "generic"),
        (X86, None, "generic"),
        ("x86_64-pc-windows-msvc", HASWELL, "avx2"),
        ("aarch64-unknown-linux-gnu", None, "neon"),
        ("arm64-apple-darwin23.0.0", set(), "neon"),
        ("powerpc64le-unknown-linux-gnu", set(), "generic"),
    ],
)
def test_features_choose_the_target(pretend, triple, features, expected):
    pretend(triple, features)
    assert targets.choose_target().name == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("avx512", "cannot run on this CPU"), ("neon", "cannot run"), ("sse9", "is not one of")],
)
def test_a_target_that_cannot_run_is_refused_before_any_write(pretend, monkeypatch, name, message):
    pretend(X86, HASWELL)
    monkeypatch.setenv("HOSTSTEP_TARGET", name)
    tensors = inputs("adamw")
    with pytest.raises(ValueError, match=f"HOSTSTEP_TARGET='{name}'.*{message}"):
        outcome("adamw", tensors)
    assert_same_outcome(tensors, inputs("adamw"))


@pytest.mark.exhaustive
def test_older_cpus_get_their_target_and_the_same_bits(tmp_path):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user on x86-64")
    expected = {"Haswell": ["avx2", "avx2", "generic"], "Nehalem": ["generic", "generic"]}
    processes = {}
    for cpu in expected:
        torch.save({name: inputs(name) for name in ("lamb", "lion-fp16")}, tmp_path / cpu)
        emulator = "qemu-x86_64", "-cpu", cpu
        processes[cpu] = start_module("older_cpu", tmp_path / cpu, emulator=emulator)
    for cpu, process in processes.items():
        finish(process)
        names, results = torch.load(tmp_path / cpu)
        assert names == expected[cpu]
        for name, result in results.items():
            assert_same_outcome(result, outcome(name))
