"""The xpu path, with a queue of the SYCL CPU device standing in for torch's stream."""

import ctypes
import threading
from types import SimpleNamespace

import pytest
import torch

from hoststep._backends import Row, Work, launch
from hoststep._backends.sycl import launch as sycl_launch
from hoststep._backends.sycl import queues
from hoststep._ir import F32, Buffer, Kernel, scalar

XPU = torch.device("xpu", 1)

WAIT_FOR_FLAG = """
kernel void hold(ulong flag) { while (!*(volatile global int *)flag); }
"""


@pytest.fixture
def stream(sycl, monkeypatch):
    queue = sycl.SyclQueue("cpu", property="in_order")
    streams = {XPU: SimpleNamespace(sycl_queue=queue.addressof_ref())}
    monkeypatch.setattr(torch.xpu, "current_stream", streams.__getitem__)
    monkeypatch.delenv("HOSTSTEP_TARGET")
    return queue


def test_the_queue_is_the_current_streams_own(stream, sycl):
    for _ in range(2):  # The first wrapper must not destroy what it only borrowed.
        with queues.current_queue(XPU) as queue:
            assert queue == stream
            assert queue != sycl.SyclQueue("cpu", property="in_order")


def test_launches_wait_their_turn_and_keep_their_own_arguments(stream, sycl, monkeypatch):
    uploads = []  # torch's allocator does not reuse a device's memory ahead of its stream.

    def upload(words, device):
        assert device == XPU
        uploads.append(words.clone())
        return uploads[-1]

    monkeypatch.setattr(sycl_launch, "upload", upload)
    data = Buffer("data", torch.float32)
    kernel = Kernel("append", [data], {data: data.load() * 10.0 + scalar("digit", F32)})
    row = Row(kernel, 5, None, XPU)
    first, second = torch.zeros(5), torch.zeros(5)

    flag = torch.zeros(1, dtype=torch.int32)
    hold = sycl.program.create_program_from_source(stream, WAIT_FOR_FLAG).get_sycl_kernel("hold")
    rescue = threading.Timer(30, flag.fill_, [1])  # A launch that blocks fails instead of hanging.
    rescue.start()
    try:
        stream.submit_async(hold, [ctypes.c_uint64(flag.data_ptr())], [1])
        for tensor, digit in (first, 1), (second, 2), (first, 3):
            row.addresses[0], row.scalars[0] = tensor.data_ptr(), digit
            launch([row], Work.PASSES)
        assert not first.any() and not second.any()
    finally:
        rescue.cancel()
        flag.fill_(1)
        stream.wait()
    assert (first.tolist(), second.tolist()) == ([13.0] * 5, [2.0] * 5)
