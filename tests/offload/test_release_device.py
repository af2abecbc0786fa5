"""Released gradients against the device: its schedule, its waits and its memory."""

import contextlib
import threading

import pytest
import torch
from torch import nn

from hoststep import SGD, AdamW
from hoststep._placement.offload import buckets
from hoststep._placement.offload import device as devices
from hoststep._step.step import Step
from tests.offload import late, strict
from tests.offload.loops import ones
from tests.offload.support import BUCKET, accelerator, offloaded, on_host, plain, released

pytestmark = pytest.mark.usefixtures("_all_pinned")
SCHEDULES = ["late", "download", "compute, upload", "upload", "at once", 1]
MIB = 1 << 20


def chain(params, ballast=lambda: None):
    """Backward reads each weight, and makes one gradient at a time."""
    hidden = params[0].new_ones(())
    for param in params:
        hidden = (hidden * param).mean()
        hidden.register_hook(lambda _: ballast())
    return hidden


def train(build, place, in_backward, sizes=(300, 30, 1100), ballast=lambda: None, **options):
    torch.manual_seed(0)
    params = [(torch.rand(size) + 0.5).to(place).requires_grad_() for size in sizes]
    optimizer = build(AdamW, params, place, lr=0.1, **options)
    for step in range(3):
        if step == 2:
            params[0].data.mul_(2)
        chain(params, ballast).backward()
        loss = chain(params, ballast)
        with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
            loss.backward()
        if not in_backward:
            optimizer.step()
            optimizer.zero_grad()
    return torch.cat(on_host(params))


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.01}], ids=["", "clipped"])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_any_schedule_gives_the_plain_result(schedule, in_backward, options):
    with strict.Machine(schedule):
        found = train(released, strict.PLACE, in_backward, **options)
    assert torch.equal(found, train(plain, "cpu", False, **options))


def test_removing_any_wait_of_the_gradient_queue_breaks_the_result():
    models = [(300, 30, 1100), (100,)]  # Only the first is too large to be under way at once.
    right = {sizes: train(plain, "cpu", False, sizes) for sizes in models}

    def attempt(sizes, schedule, dropped=None):
        with strict.Machine(schedule, dropped) as machine:
            found = train(released, strict.PLACE, False, sizes)
        return torch.equal(found, right[sizes]), machine.waits

    waits = {line for line, _ in attempt(models[0], "late")[1] if line.startswith("gradients.py")}
    assert len(waits) == 5 and all(attempt(models[1], schedule)[0] for schedule in SCHEDULES)
    for wait in waits:
        assert not all(attempt(m, s, wait)[0] for s in SCHEDULES for m in models), wait


def test_the_host_updates_on_its_own_thread_while_backward_goes_on(monkeypatch):
    monkeypatch.setattr("hoststep._step.in_backward.BATCH_ELEMENTS", BUCKET)
    threads, run = [], Step.run
    monkeypatch.setattr(
        Step, "run", lambda *given: threads.append(threading.current_thread().name) or run(*given)
    )
    with strict.Machine() as machine:
        params, uploaded = ones(strict.PLACE, *[BUCKET] * 4), threading.Event()
        optimizer, submit, seen = offloaded(SGD, params, strict.PLACE), machine.submit, []

        def note_uploads(stream, work, touched=()):
            submit(stream, work, touched)
            if stream is machine.upload:
                uploaded.set()

        machine.submit = note_uploads
        params[0].register_hook(lambda _: seen.append(uploaded.wait(60)))
        with optimizer.step_in_backward():
            chain(params).backward()
    assert seen == [True] and threads == ["hoststep_0"] * 4


HOW = ["step", "clip_grad_norm_", "in backward"]


class Scale(torch.autograd.Function):
    """Like `(hidden * weight).mean()`, with no tensor of the weight's size but its gradient."""

    @staticmethod
    def forward(context, hidden, weight):
        context.save_for_backward(weight)
        return hidden * weight[0]

    @staticmethod
    def backward(context, grad):
        (weight,) = context.saved_tensors
        return grad * weight[0], grad.expand_as(weight).clone()


def lean_chain(params):
    hidden = params[0].new_ones(())
    for param in params:
        hidden = Scale.apply(hidden, param)
    return hidden


def iterate(params, how):
    optimizer = released(AdamW, params, None)
    for _ in range(2):
        lean_chain(params).backward()
        with optimizer.step_in_backward() if how == "in backward" else contextlib.nullcontext():
            lean_chain(params).backward()
        if how == "clip_grad_norm_":
            nn.utils.clip_grad_norm_(params, 1e-6)
        if how != "in backward":
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("how", HOW)
def test_the_stand_in_holds_the_largest_gradient_and_a_fixed_amount(how, monkeypatch):
    """32 bytes for each element of a bucket are 512 MiB at the real size."""
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", bucket := 1 << 14)
    with strict.Machine() as machine:
        params = ones(strict.PLACE, *[bucket] * 8, 12 * bucket, *[bucket // 3] * 12)
        weights, largest = machine.allocated, params[8].nbytes
        iterate(params, how)
        assert largest < machine.peak - weights <= largest + 32 * bucket


@pytest.mark.gpu
@pytest.mark.parametrize("how", HOW)
def test_a_gpu_holds_the_largest_gradient_and_512_mib(how, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1 << 24)
    device = accelerator()
    module, params = getattr(torch, device.type), ones(device, *[16 * MIB] * 12, 64 * MIB, 1000)
    module.reset_peak_memory_stats(device)
    weights = module.memory_allocated(device)
    iterate(params, how)
    assert 256 * MIB < module.max_memory_allocated(device) - weights <= (256 + 512) * MIB


def test_the_host_holds_no_more_than_without_release(monkeypatch):
    def pinned(build):
        slabs = []
        with strict.Machine():
            pin = lambda size: slabs.append(size) or late.rounded_up(size)  # noqa: E731
            with monkeypatch.context() as patch:
                patch.setattr(devices, "pinned_bytes", pin)
                unused, *params = ones(strict.PLACE, 5000, 600, 30, 200, 1000)
                optimizer = build(AdamW, [unused, *params], None)
                for _ in range(2):
                    chain(params).backward()
                    optimizer.step()
        return slabs

    assert pinned(released) == pinned(offloaded) != []


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e-4}], ids=["", "clipped"])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("side_stream", [False, True])
def test_a_busy_gpu_with_large_buckets(side_stream, in_backward, options, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1 << 21)
    device = accelerator()
    module, square = getattr(torch, device.type), torch.eye(4096, device=device)

    def ballast():
        square @ square

    options = options | {"sizes": (9 * MIB, 1000, 4 * MIB, MIB, MIB), "ballast": ballast}
    with module.stream(module.Stream(device) if side_stream else None):
        found = train(released, device, in_backward, **options)
        assert torch.equal(found, train(plain, device, False, **options))
