import ctypes
import ctypes.util
import os
import platform
import threading

import pytest
import torch

from hoststep._backends.cpu import openmp, threads
from hoststep._placement.binding import bind, run_once
from tests.backends.cpu.pools import INCREMENT, working_threads
from tests.backends.cpu.workload import (
    KERNELS,
    assert_same_outcome,
    finish,
    inputs,
    outcome,
    run,
    scalars_of,
    start_module,
)
from tests.tools import linux_only

TORCHRUN = {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "4"}


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for variable in ("HOSTSTEP_NUM_THREADS", *TORCHRUN):
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize(
    ("environment", "torchs", "expected", "reason"),
    [
        ({}, 6, 6, "torch.get_num_threads"),
        ({"HOSTSTEP_NUM_THREADS": ""}, 6, 6, "torch.get_num_threads"),
        ({"HOSTSTEP_NUM_THREADS": "3"}, 6, 3, "HOSTSTEP_NUM_THREADS"),
        (TORCHRUN, 1, 4, "torchrun"),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "32"}, 1, 1, "torchrun"),
        (TORCHRUN | {"HOSTSTEP_NUM_THREADS": "1"}, 1, 1, "HOSTSTEP_NUM_THREADS"),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "1"}, 1, 1, "torch.get_num_threads"),
        (TORCHRUN, 2, 2, "torch.get_num_threads"),
        ({"OMP_NUM_THREADS": "1"}, 1, 1, "torch.get_num_threads"),
        ({"LOCAL_WORLD_SIZE": "4"}, 1, 1, "torch.get_num_threads"),
    ],
)
def test_thread_count_on_18_cores(monkeypatch, environment, torchs, expected, reason):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(18)), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: torchs)
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    chosen = threads.choose_threads()
    assert chosen.number == expected
    assert reason in chosen.reason


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "2,2", " ", "²", "99999999"])
def test_a_bad_thread_count_is_refused_before_any_write(monkeypatch, value):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", value)
    values = torch.zeros(5)
    with pytest.raises(ValueError, match="HOSTSTEP_NUM_THREADS"):
        run(INCREMENT, [values])
    assert not values.any()


def test_the_thread_count_can_change_between_runs(monkeypatch):
    values = torch.zeros(300, 2002)[:, ::2]
    row = bind(INCREMENT, [values])
    for count in (1, 4, 2, 5):
        monkeypatch.setenv("HOSTSTEP_NUM_THREADS", str(count))
        run_once(row, {})
    assert (values == 4).all()


@pytest.mark.parametrize("count", [1, 3])
@linux_only
def test_that_many_threads_do_the_work(monkeypatch, count):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", str(count))
    assert len(working_threads(count)) == count


def test_without_openmp_it_warns_and_uses_one_thread(monkeypatch):
    expected = outcome("lamb")
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "2")
    monkeypatch.setattr(openmp, "find_runtime", lambda: None)
    with pytest.warns(RuntimeWarning, match="one thread"):
        assert_same_outcome(outcome("lamb"), expected)


@linux_only
def test_torchs_pool_a_fork_and_the_route_of_macos_and_windows():
    library = ctypes.util.find_library("omp")
    if not library:
        pytest.skip("needs libomp5")
    assert {"shared", "forked", "kmp"} <= set(finish(start_module("pools", library)).split())


def test_python_runs_during_a_launch(monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "1")
    memory = bytearray(2**26)
    row = bind(INCREMENT, [torch.frombuffer(memory, dtype=torch.float32)])
    seen = threading.Event()

    def keep_launching():
        for _ in range(200):
            if not seen.is_set():
                run_once(row, {})

    samples = memoryview(memory).cast("f")[:: 2**20]
    launcher = threading.Thread(target=keep_launching)
    launcher.start()
    while launcher.is_alive():
        # `tolist` holds the GIL, so it sees a half-finished update only if the kernel does not.
        if len(set(samples.tolist())) > 1:
            seen.set()
    assert seen.is_set()


def _on_the_pool(action, count):
    """`action`'s result on each thread of torch's pool."""
    results, library = [], ctypes.CDLL(None)
    member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: results.append(action()))
    library.GOMP_parallel(member, None, count, 0)
    assert len(results) == count
    return results


@linux_only
def test_a_launch_inside_a_parallel_region_does_all_its_work(monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "4")
    tensors = [torch.zeros(100_000) for _ in range(2)]
    rows = [bind(INCREMENT, [values]) for values in tensors]
    _on_the_pool(lambda: run_once(rows.pop(), {}), 2)
    assert all((values == 1).all() for values in tensors)


@pytest.mark.parametrize("name", ["adamw", "lamb"])
@linux_only
def test_every_threads_float_mode_is_ignored_and_restored(monkeypatch, target, name):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "2")
    toward_zero = 0xC00 if platform.machine() == "x86_64" else 0xC00000
    set_rounding = ctypes.CDLL(None).fesetround
    subnormal, one, nearly_a_unit = 5e-324, 1.0, 0.9 * 2.0**-52

    def set_mode(hostile):
        set_rounding(toward_zero * hostile)
        torch.set_flush_denormal(hostile)

    def is_hostile():
        return subnormal * one == 0 and one + nearly_a_unit == one

    shape = (400_001,)
    expected, tensors = outcome(name, inputs(name, shape)), inputs(name, shape)
    numbers = scalars_of(name)
    copies = [[tensor.clone() for tensor in tensors] for _ in range(6)]
    try:
        _on_the_pool(lambda: set_mode(True), 2)
        assert all(_on_the_pool(is_hostile, 2))
        for copy in copies:
            run(KERNELS[name], copy, numbers)
        assert all(_on_the_pool(is_hostile, 2))
    finally:
        _on_the_pool(lambda: set_mode(False), 2)
    for copy in copies:
        assert_same_outcome(copy, expected)
