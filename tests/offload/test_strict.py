"""The stand-in punishes what CUDA punishes, and offload gives the right result on it."""

import threading

import pytest
import torch

import hoststep
from tests.offload import strict
from tests.offload.strict import PLACE


def read(tensor):
    return tensor.to("cpu", copy=True).tolist()


def test_work_is_late_until_something_waits():
    with strict.Machine() as machine:
        host = machine.pinned_bytes(8).view(torch.float32)
        host.copy_(torch.ones(2, device=PLACE) * 3, non_blocking=True)
        assert host.tolist() != [3, 3]
        machine.record_event(machine.current_stream()).synchronize()
        assert host.tolist() == [3, 3]


@pytest.mark.parametrize("recorded", [False, True])
def test_freed_memory_is_reused_unless_a_stream_was_recorded(recorded):
    with strict.Machine() as machine:
        host, values = machine.pinned_bytes(64).view(torch.float32), [torch.ones(16, device=PLACE)]
        machine.wait_stream(machine.download, machine.current_stream())
        machine.submit(
            machine.download, lambda: host.copy_(values[0], non_blocking=True), values * recorded
        )
        values.clear()
        machine.reset_peak()
        assert machine.allocated == 64 * recorded
        machine.record_event(machine.current_stream()).synchronize()
    assert host.eq(1).all() == recorded


def test_hooks_run_on_another_thread_and_bytes_are_counted():
    threads = []
    with strict.Machine() as machine:
        param = torch.ones(1000, device=PLACE, requires_grad=True)
        param.register_post_accumulate_grad_hook(lambda _: threads.append(threading.get_ident()))
        (param * param).sum().backward()
        assert read(param.grad) == [2] * 1000
        assert machine.peak >= 12_000
        machine.reset_peak()
        assert machine.allocated == 8000
    assert threads != [threading.get_ident()]


def test_host_and_device_tensors_do_not_mix():
    with strict.Machine(), pytest.raises(RuntimeError, match="on the host and on the device"):
        torch.ones(2, device=PLACE) + torch.ones(2)


@pytest.mark.parametrize("schedule", ["late", "download", "upload", 1])
def test_offload_gives_the_plain_result(schedule):
    def train(place, offload):
        torch.manual_seed(0)
        params = [torch.randn(size).to(place).requires_grad_() for size in (600, 100, 30)]
        optimizer = hoststep.AdamW(params, lr=0.1, offload=offload)
        for _ in range(3):
            for _ in range(2):
                sum((param * param).sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [read(param.detach()) for param in params]

    with strict.Machine(schedule):
        found = train(PLACE, offload=True)
    assert found == train("cpu", offload=False)
