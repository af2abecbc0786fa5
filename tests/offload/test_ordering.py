"""Results do not depend on when a device runs its work, and do depend on every wait."""

import contextlib
import types
from functools import partial

import pytest
import torch

import hoststep
from hoststep._placement.offload import buckets
from hoststep._placement.offload import device as devices
from tests.offload import late
from tests.offload.support import accelerator, backward, offloaded, plain

SCHEDULES = ["late", "download", "upload", "checksums", "at once", 1, 2, 3]
SETUPS = {
    "AdamW": (hoststep.AdamW, {}),
    "clipped": (hoststep.AdamW, {"max_grad_norm": 1.0}),
    "Lamb": (hoststep.Lamb, {}),
}
SIZES = (600, 100, 256, 30)


def train(setup, machine, offload):
    """All that a model would do on the device goes through the compute stream.

    Returns the weights that each forward and each backward saw.
    """
    torch.manual_seed(0)
    on_device = partial(machine.submit, machine.current_stream())
    params = [torch.randn(size, requires_grad=True) for size in SIZES]
    kind, options = SETUPS[setup]
    optimizer = kind(params, lr=0.1, offload=offload, **options)
    seen, grads = [], {}

    def read_weights():
        on_device(lambda: seen.append(torch.cat(params)))

    def write_gradient(param):
        on_device(partial(param.grad.data.copy_, grads[param]))

    for param in params:
        param.register_post_accumulate_grad_hook(write_gradient)
    for step in range(8):
        read_weights()
        if step in (2, 6):
            on_device(partial(params[0].data.copy_, torch.randn(SIZES[0])))
        optimizer.zero_grad()
        previous, grads = grads, {param: torch.randn_like(param) for param in params}
        backward(params, list(map(torch.zeros_like, params)))
        if step in (3, 5):
            # The last step's checksums describe these, so a checksum read too soon matches.
            grads = previous
            machine.begin_a_download()
            for param in params:
                write_gradient(param)
        read_weights()
        optimizer.step()
    read_weights()
    machine.finish()
    return torch.stack(seen)


def expected(setup):
    return train(setup, late.Machine("at once"), offload=False)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_any_schedule_gives_the_plain_result(setup, schedule, monkeypatch):
    machine = late.install(monkeypatch, late.Machine(schedule))
    assert torch.equal(train(setup, machine, offload=True), expected(setup))


def test_removing_any_wait_breaks_the_result(monkeypatch, downloads):
    right = expected("AdamW")

    def attempt(schedule, dropped=None):
        downloads.clear()
        machine = late.install(monkeypatch, late.Machine(schedule, dropped))
        return torch.equal(train("AdamW", machine, offload=True), right), machine.waits

    waits = attempt("late")[1]
    (of_hooks,) = (wait for wait in waits if wait[0].startswith("early_copies.py"))
    assert len(waits) == 8
    for wait in waits - {of_hooks}:
        assert not all(attempt(schedule, wait)[0] for schedule in SCHEDULES), wait

    # The step verifies early copies, so without their wait they are only wasted.
    assert attempt("download")[0]
    needed = sum(downloads)
    assert attempt("download", of_hooks)[0]
    assert sum(downloads) > needed


def test_a_step_overlaps_its_copies_with_its_updates(monkeypatch):
    machine = late.install(monkeypatch, late.Machine("late"))
    param = torch.ones(8 * buckets.BUCKET_ELEMENTS, requires_grad=True)
    optimizer = hoststep.SGD([param], lr=1.0, offload=True)
    backlog, submit = [], machine.submit

    def note_uploads(stream, work, touched=()):
        if stream is machine.upload:
            backlog.append(len(machine.download.queue))
        submit(stream, work, touched)

    machine.submit = note_uploads
    backward([param], [torch.ones_like(param)])
    optimizer.step()
    assert backlog == list(range(28, -1, -4))  # Each bucket waited for its own copies only.
    assert param.eq(1).all()  # The host waited for no upload.
    machine.record_event(machine.current_stream()).force()
    assert param.eq(0).all()


@pytest.mark.parametrize("pinned", [False, True])
def test_only_pinned_memory_is_copied_without_blocking(pinned, monkeypatch):
    late.install(monkeypatch, late.Machine("at once")).pins = pinned
    flags, copy = set(), torch.Tensor.copy_

    def noted(self, source, non_blocking=False):
        flags.add(non_blocking)
        return copy(self, source)

    monkeypatch.setattr(torch.Tensor, "copy_", noted, raising=False)
    param = torch.ones(3)
    param.grad = torch.ones(3)
    hoststep.SGD([param], offload=True).step()
    assert flags == {pinned}


def test_device_queues_work_on_its_stream_and_protects_the_memory(monkeypatch):
    log = []

    @contextlib.contextmanager
    def stream(chosen):
        log.append(("enter", chosen))
        yield
        log.append("leave")

    module = types.SimpleNamespace(Stream=lambda device: object(), stream=stream, set_device=print)
    monkeypatch.setattr(torch, "xpu", module)
    device = devices.Device(torch.device("xpu", 1))
    tensor = types.SimpleNamespace(record_stream=lambda stream: log.append(("record", stream)))
    device.submit(device.upload, lambda: log.append(torch.is_grad_enabled()), [tensor])
    assert device.pins and device.upload is not device.download and not device.is_capturing()
    assert log == [("enter", device.upload), False, "leave", ("record", device.upload)]


@pytest.mark.parametrize("name", ["cpu", "cuda", "xpu"])
def test_torch_has_all_that_device_calls(name):
    module = getattr(torch, name)
    assert callable(module.current_stream) and callable(module.stream)
    assert callable(module.Stream.wait_stream)
    assert all(callable(getattr(module.Event, m)) for m in ("record", "query", "synchronize"))


@pytest.mark.gpu
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("side_stream", [False, True])
def test_a_busy_gpu_with_large_buckets(setup, side_stream, monkeypatch):
    """The offloaded run never waits for the device, except within its steps."""
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1 << 22)
    device, (kind, options) = accelerator(), SETUPS[setup]
    module = getattr(torch, device.type)

    def run(build):
        torch.manual_seed(0)
        params = [torch.randn(n << 20, device=device, requires_grad=True) for n in (9, 1, 4, 2)]
        optimizer, ballast = build(kind, params, device, **options), torch.eye(4096, device=device)
        for step in range(8):
            optimizer.zero_grad()
            loss = sum((param * param).sum() for param in params)
            for _ in range(10):
                ballast = ballast @ ballast
            loss.backward()
            if step % 3 == 2:
                params[0].grad.data.neg_()
                params[2].data.add_(1)
            optimizer.step()
        return torch.cat(params).detach().cpu()

    with module.stream(module.Stream(device) if side_stream else None):
        assert torch.equal(run(offloaded), run(plain))
