"""The xpu path, with queues of the SYCL CPU device standing in for torch's streams."""

import ctypes
import threading
from types import SimpleNamespace

import pytest
import torch

from hoststep._backends import Row, Work, launch
from hoststep._backends.gpu.sycl.backend import SYCL
from hoststep._backends.gpu.sycl.runtime import XpuRuntime
from tests.backends.gpu.test_driver import APPEND

XPU = torch.device("xpu", 1)

KERNELS = """
kernel void hold(ulong flag) { while (!*(volatile global int *)flag); }
kernel void copy(ulong to, ulong from) {
    ((global uchar *)to)[get_global_id(0)] = ((global uchar *)from)[get_global_id(0)];
}
"""


class Stream:
    def __init__(self, dpctl):
        self.queue, self.awaited = dpctl.SyclQueue("cpu", property="in_order"), []
        self.sycl_queue, self.wait_stream = self.queue.addressof_ref(), self.awaited.append
        self._program = dpctl.program.create_program_from_source(self.queue, KERNELS)

    def submit(self, name, size, *tensors):
        arguments = [ctypes.c_uint64(tensor.data_ptr()) for tensor in tensors]
        self.queue.submit_async(self._program.get_sycl_kernel(name), arguments, [size])


@pytest.fixture
def xpu(dpctl, monkeypatch):
    """As torch does, it keeps memory alive, and makes copies, in the order of the stream."""
    import dpctl.program

    state, kept = SimpleNamespace(stream=Stream(dpctl)), []

    def empty(size, device, pin_memory=False, real=torch.empty, **options):
        kept.append(real(size, **options))
        kept[-1].is_staged = pin_memory
        return kept[-1]

    def copy_(target, source, non_blocking=False, real=torch.Tensor.copy_):
        if not getattr(source, "is_staged", False):
            return real(target, source)
        assert non_blocking
        return state.stream.submit("copy", len(source), target, source)

    def fetch(_, memory):
        state.stream.queue.wait()
        return memory

    monkeypatch.setattr(SYCL, "_devices", {})
    monkeypatch.setattr(torch.xpu, "current_stream", lambda device: {XPU: state.stream}[device])
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_)
    monkeypatch.setattr(XpuRuntime, "fetch", fetch)
    return state


def append(row, tensor, digit):
    row.addresses[0], row.scalars[0] = tensor.data_ptr(), digit
    launch([row], Work.KERNELS)


def test_launches_wait_their_turn_and_keep_their_own_arguments(xpu):
    row, first, second = Row(APPEND, 5, None, XPU), torch.zeros(5), torch.zeros(5)
    flag = torch.zeros(1, dtype=torch.int32)
    rescue = threading.Timer(30, flag.fill_, [1])  # A launch that blocks fails instead of hanging.
    rescue.start()
    try:
        xpu.stream.submit("hold", 1, flag)
        for tensor, digit in (first, 1), (second, 2), (first, 3):
            append(row, tensor, digit)
        assert not first.any() and not second.any()
    finally:
        rescue.cancel()
        flag.fill_(1)
        xpu.stream.queue.wait()
    assert (first.tolist(), second.tolist()) == ([13.0] * 5, [2.0] * 5)


def test_another_stream_first_waits_for_the_last_one(xpu, dpctl):
    row, tensor, streams = Row(APPEND, 5, None, XPU), torch.zeros(5), (xpu.stream, Stream(dpctl))
    for digit, xpu.stream in enumerate(streams * 2, 1):  # A borrowed queue outlives its wrapper.
        append(row, tensor, digit)
        xpu.stream.queue.wait()
    assert tensor.tolist() == [1234.0] * 5
    assert [stream.awaited for stream in streams] == [[streams[1]], [streams[0]] * 2]
