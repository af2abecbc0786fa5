"""How the CUDA back end uses the driver: contexts, streams, staging, errors and refusals."""

import ctypes
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import hoststep
from hoststep._backends import Row, Work, check_served, launch
from hoststep._backends.gpu import backend
from hoststep._backends.gpu import device as gpu_device
from hoststep._backends.gpu.cuda import driver as cuda_driver
from hoststep._backends.gpu.cuda import runtime, system
from hoststep._backends.gpu.cuda.backend import CUDA
from hoststep._ir import F32, Buffer, Kernel, scalar
from tests.backends.gpu.machines import simulated
from tests.backends.gpu.toolkit import toolkit_file

DATA = Buffer("data", torch.float32)
APPEND = Kernel("append", [DATA], {DATA: DATA.load() * 10.0 + scalar("digit", F32)})
GPU = torch.device("cuda", 0)


class Digits:
    """Each launch appends a digit to a number, which so records their order and their scalars."""

    def __init__(self, device):
        self.tensor, self.row = torch.zeros(5, device=device), Row(APPEND, 5, None, device)
        self.row.addresses[0] = self.tensor.data_ptr()

    def append(self, *digits, beside=()):
        for digit in digits:
            for each in self, *beside:
                each.row.scalars[0] = digit
            launch([each.row for each in (self, *beside)], Work.KERNELS)

    def number(self):
        (found,) = set(self.tensor.tolist())
        return found


def current_context():
    return cuda_driver.Driver().handle("cuCtxGetCurrent")


def test_launches_follow_the_current_stream_and_each_other(cuda):
    with cuda() as device:
        digits, streams = Digits(device), [torch.cuda.Stream(device) for _ in range(2)]
        digits.append(1)
        for digit, stream in zip((2, 3, 4), streams * 2, strict=False):
            with torch.cuda.stream(stream):
                digits.append(digit)
        with torch.cuda.stream(streams[0]):
            digits.tensor.add_(1)  # It waits for its own stream alone.
            digits.append(6)
            assert digits.number() == 12356


def test_a_queued_launch_keeps_its_table_and_its_staging_memory(cuda, monkeypatch):
    monkeypatch.setattr(CUDA, "_devices", {})  # A real GPU must not keep such small stagings.
    monkeypatch.setattr(runtime, "STAGING_BYTES", 24)
    monkeypatch.setattr(gpu_device, "MOST_TABLE_WORDS", 1)
    monkeypatch.setattr(backend, "self_check", lambda *_: None)
    with cuda() as device:
        one, other = Digits(device), Digits(device)
        for digit in range(1, 8):
            one.append(digit)
            other.append(8 - digit)
        assert (one.number(), other.number()) == (1234567, 7654321)


def test_staging_memory_is_used_again_and_never_waited_for(monkeypatch):
    monkeypatch.setattr(runtime, "STAGING_BYTES", 128)
    with simulated(eager=True) as driver:
        digits = Digits(GPU)
        digits.append(*range(100))
        assert (driver.counts.calls["cuMemHostAlloc"], driver.counts.waits) == (1, 0)
        assert driver.counts.bytes_to_device > 5 * 128


def test_a_new_thread_has_no_context_and_is_left_with_none(cuda):
    def work():
        before = current_context()
        digits.append(2)
        return before, current_context()

    with cuda() as device, ThreadPoolExecutor(1) as pool:
        digits = Digits(device)
        digits.append(1)
        assert pool.submit(work).result() == (0, 0)
        assert digits.number() == 12


def test_two_gpus_and_the_cpu_share_a_launch_whichever_context_is_current(cuda):
    with cuda(devices=2):
        first, *others = map(Digits, map(torch.device, ("cuda:1", "cpu", "cuda:0", "cuda:1")))
        api = cuda_driver.Driver()
        for ordinal in 0, 1:
            context = api.handle("cuDevicePrimaryCtxRetain", ordinal)
            api.cuCtxPushCurrent_v2(context)
            first.append(ordinal + 1, beside=others)
            assert api.handle("cuCtxPopCurrent_v2") == context
        assert [each.number() for each in (first, *others)] == [12] * 4


def test_threads_launch_side_by_side(cuda):
    with cuda() as device, ThreadPoolExecutor(3) as pool:
        each, start = [Digits(device) for _ in range(3)], threading.Barrier(3)

        def work(digit):
            start.wait()
            each[digit - 1].append(*[digit] * 6)

        list(pool.map(work, (1, 2, 3)))
        assert [digits.number() for digits in each] == [111111, 222222, 333333]


def test_only_what_changed_is_sent_and_equal_scalars_once():
    with simulated() as driver:
        first, *others = (Digits(GPU) for _ in range(50))
        first.append(1, beside=others)

        def sent(digit):
            driver.reset_counts()
            first.append(digit, beside=others)
            assert (driver.counts.launches, driver.counts.waits) == (1, 0)
            return driver.counts.bytes_to_device

        assert (sent(1), sent(2)) == (0, 8)
        moved = others[-1].tensor = others[-1].tensor.clone()
        others[-1].row.addresses[0] = moved.data_ptr()
        assert (sent(2), sent(3)) == (8, 8)
        assert {each.number() for each in (first, *others)} == {11223}


def test_no_python_runs_for_each_row():
    def calls(rows):
        listed, events = [Digits(GPU) for _ in range(rows)], []
        listed[0].append(1, beside=listed[1:])
        addresses = (ctypes.c_uint64 * rows)(*(each.row.address for each in listed))
        sys.setprofile(lambda frame, *_: events.append(frame.f_code.co_filename))
        try:
            CUDA.launch(ctypes.addressof(addresses), rows)
        finally:
            sys.setprofile(None)
        return sum("_backends" in name for name in events)

    with simulated():
        assert calls(40) == calls(2) > 0


def test_a_table_that_failed_to_be_sent_is_sent_again():
    with simulated() as driver:
        digits = Digits(GPU)
        digits.append(1)
        driver.failures = {"cuMemcpyHtoDAsync_v2": 2}
        with pytest.raises(RuntimeError, match=r"CUDA error 2 \(CUDA_ERROR_OUT_OF_MEMORY"):
            digits.append(2)
        driver.failures = {}
        digits.append(2)
        assert (digits.number(), current_context()) == (12, 0)


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        ("cuModuleLoadDataEx", 221, "could not load Kernel.*libnvidia-ptxjitcompiler"),
        ("cuMemHostAlloc", 2, "empty_cache"),
        ("cuLaunchKernel", 12345, r"error 12345 \(unknown\)"),
    ],
)
def test_an_error_names_the_call_and_leaves_the_step_untaken(call, code, message):
    with simulated() as driver:
        weight = torch.ones(3, device=GPU)
        weight.grad, driver.failures = torch.ones_like(weight), {call: code}
        optimizer = hoststep.Adam([weight], lr=0.5)
        with pytest.raises(RuntimeError, match=message):
            optimizer.step()
        driver.failures = {}
        optimizer.step()
        assert weight.tolist() == pytest.approx([0.5] * 3)
        assert optimizer.state[weight]["step"] == 1


def test_a_driver_that_is_too_old_gives_its_log():
    with simulated(version=9020), pytest.raises(RuntimeError, match=r"Upgrade.*\n.*ptxas fatal"):
        Digits(GPU)


def test_capture_is_refused_before_anything_is_written(cuda):
    with cuda() as device:
        weight = torch.ones(3, device=device)
        weight.grad, optimizer = torch.ones_like(weight), hoststep.Adam([weight], lr=0.25)
        optimizer.step()
        with capturing(), pytest.raises(RuntimeError, match="outside the graph"):
            optimizer.step()
        assert weight.tolist() == pytest.approx([0.75] * 3)
        assert optimizer.state[weight]["step"] == 1


def capturing():
    if torch.backends.cuda.is_built():
        return torch.cuda.graph(torch.cuda.CUDAGraph())
    stream = torch.cuda.Stream()
    stream.queue.capturing = True
    return torch.cuda.stream(stream)


def test_one_gpu_that_is_capturing_stops_the_others_too():
    with simulated(devices=2) as driver:
        both = [Digits(torch.device("cuda", index)) for index in (0, 1)]
        for index in 0, 1:
            with driver.capturing(index), pytest.raises(RuntimeError, match="CUDA graph"):
                both[0].append(1, beside=both[1:])
        assert [digits.number() for digits in both] == [0, 0]


def test_a_forked_child_is_told_to_spawn_and_calls_no_driver():
    with simulated() as driver:
        digits = Digits(GPU)
        driver.reset_counts()
        child = mock.patch.object(os, "getpid", lambda: 0)
        with child, pytest.raises(RuntimeError, match="'spawn'"):
            digits.append(1)
        assert not driver.counts.calls


@pytest.mark.parametrize(
    ("hip", "reason"), [(None, r"sm_70\), which is older than sm_75"), ("6.4", r"AMD GPU \(ROCm\)")]
)
def test_older_gpus_and_rocm_are_pointed_to_offload(hip, reason, monkeypatch):
    with simulated(capability=(7, 0)):
        monkeypatch.setattr(torch.version, "hip", hip)
        weight = torch.ones(3, device=GPU)
        weight.grad = torch.ones_like(weight)
        with pytest.raises(ValueError, match=f"no kernels for .*cuda:0.*{reason}.*offload=True"):
            hoststep.SGD([weight], lr=0.25).step()
        hoststep.SGD([weight], lr=0.25, offload=True).step()
        assert weight.tolist() == [0.75] * 3


def test_mps_is_pointed_to_the_cpu():
    with pytest.raises(ValueError, match=r"no kernels for tensors on mps.*CPU.*torch\.optim"):
        check_served(torch.device("mps"))


@pytest.mark.parametrize(("platform", "name"), [("win32", "nvcuda.dll"), ("linux", "libcuda.so.1")])
def test_a_missing_driver_is_named(platform, name, monkeypatch):
    def missing(library):
        raise OSError(f"{library} was not found")

    monkeypatch.setattr(CUDA, "_devices", {})
    monkeypatch.setattr(system, "sys", mock.Mock(platform=platform))
    monkeypatch.setattr(system, "ctypes", mock.Mock(CDLL=missing))
    with pytest.raises(ValueError, match=f"{name} was not found.*offload=True"):
        check_served(GPU)


def test_prototypes_and_constants_are_those_of_cuda_h():
    header = toolkit_file("include/cuda.h", "nvidia-cuda-runtime").read_text()
    narrow = r"(int|unsigned int|CUdevice|CUresult|CUdevice_attribute) \w+"
    for name, types in cuda_driver.PROTOTYPES.items():
        plain = name.removesuffix("_v2")
        renamed = re.search(rf"#define {plain} +(?:\w+\()?(\w+)", header)
        assert (renamed[1] if renamed else plain) == name
        declared = re.search(rf"CUresult CUDAAPI {plain}\((.*?)\);", header, re.DOTALL)[1]
        sizes = [4 if re.fullmatch(narrow, each.strip()) else 8 for each in declared.split(",")]
        assert list(map(ctypes.sizeof, types)) == sizes, name

    def values(*names):
        return tuple(int(re.search(rf"\b{name} += (\w+)", header)[1], 0) for name in names)

    capability = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
    assert values(*capability) == cuda_driver.CAPABILITY_ATTRIBUTES
    log = "CU_JIT_ERROR_LOG_BUFFER", "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"
    assert values(*log) == cuda_driver.JIT_ERROR_LOG_OPTIONS
    assert values("CU_EVENT_DISABLE_TIMING") == (cuda_driver.EVENT_DISABLE_TIMING,)
    errors = values("CUDA_ERROR_NOT_READY", "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT")
    assert errors == (cuda_driver.NOT_READY, cuda_driver.STREAM_CAPTURE_IMPLICIT)
