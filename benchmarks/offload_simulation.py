"""Offload's pipeline against its slowest stage, on a simulated device. Run offload.py.

The scheduling, the updates and the clock are real. The device only keeps time: it moves no bytes,
so it takes none of the host's memory bandwidth, as a real copy would. A step is timed from the end
of backward until the next forward could start.
"""

import contextlib
import re
import statistics
import threading
import time
from functools import cached_property, partial
from unittest import mock

import torch

import hoststep
from hoststep._placement.offload import device, staging
from hoststep._placement.offload.threads import CopyThread

PCIE_4 = 25e9
DEVICE_SECONDS_PER_BYTE = 7 / 900e9  # Snapshot and checksum make seven passes, at 900 GB/s.
UPDATE_SECONDS_PER_BYTE = 13 / 900e9  # AdamW moves 26 bytes for each bf16 weight.
SNAPSHOT_SECONDS_PER_BYTE = 2 / 900e9
QUEUEING_SECONDS = 200e-6  # Of the host's time, for each copy or checksum of a bucket.


def wait_until(moment):
    """Lets other Python threads run, as a wait for a real device does."""
    while (left := moment - time.perf_counter()) > 0:
        time.sleep(left - 150e-6 if left > 300e-6 else 0)


class Stream:
    free_at = 0.0

    def spend(self, seconds):
        self.free_at = max(self.free_at, time.perf_counter()) + seconds


class Event:
    def __init__(self, moment):
        self.moment = moment

    def query(self):
        return time.perf_counter() >= self.moment

    def synchronize(self):
        wait_until(self.moment)


class TimedDevice:
    pins, torch_device = False, torch.device("cpu")

    def __init__(self):
        self._compute, self.download, self.upload = Stream(), Stream(), Stream()
        self.checksums = Stream()
        self.thread, self.copy_thread = threading.local(), CopyThread(self.select)
        self.bytes_per_second = PCIE_4

    def current_stream(self):
        return getattr(self.thread, "stream", None) or self._compute

    def is_capturing(self):
        return False

    @torch.no_grad()
    def submit(self, stream, work, touched=()):
        wait_until(time.perf_counter() + QUEUEING_SECONDS)
        before, self.thread.stream = getattr(self.thread, "stream", None), stream
        try:
            work()
        finally:
            self.thread.stream = before

    def wait_stream(self, later, earlier):
        later.free_at = max(later.free_at, earlier.free_at)

    def wait_event(self, stream, until):
        stream.free_at = max(stream.free_at, until.moment)

    def select(self):
        pass

    def record_event(self, stream):
        return Event(stream.free_at)

    def drain(self):
        wait_until(max(stream.free_at for stream in (self._compute, self.download, self.upload)))

    def seconds(self, size, crosses=True):
        return size * (DEVICE_SECONDS_PER_BYTE + crosses / self.bytes_per_second)


class TimedStaging:
    def __init__(self, timed_device):
        self.device, self.gradient_version = timed_device, 0
        self.real = staging.Staging(torch.device("cpu"))
        """For the first step, so that the updates have real numbers to work on."""

    def read(self, parts, host, checksum, copy):
        if self.real:
            self.real.read(parts, host, checksum, copy)
        checksum.tensor.fill_(0 if parts[0][1].requires_grad else self.gradient_version)
        self.device.thread.stream.spend(self.device.seconds(host.tensor.nbytes, copy))

    def write(self, parts, host, checksum):
        self.device.thread.stream.spend(self.device.seconds(host.tensor.nbytes))

    def snapshot(self, segment, grad):
        size = (segment.stop - segment.start) * grad.itemsize
        self.device.current_stream().spend(size * SNAPSHOT_SECONDS_PER_BYTE)
        return self.real and self.real.snapshot(segment, grad)

    def download(self, copies):
        if self.real:
            self.real.download(copies)
        size = sum(host.tensor.nbytes for _, host in copies)
        self.device.thread.stream.spend(size / self.device.bytes_per_second)


class Layer(torch.autograd.Function):
    """Its backward takes the device some time, and gives a gradient that was made before."""

    @staticmethod
    def forward(context, hidden, weight, grad, spend):
        context.grad, context.spend = grad, spend
        return hidden.clone()

    @staticmethod
    def backward(context, hidden):
        context.spend()
        return hidden, context.grad.detach(), None, None


class Simulation:
    def __init__(self, shapes, max_grad_norm, **options):
        self.device = TimedDevice()
        self.staging = TimedStaging(self.device)
        values = torch.randn(max(shape.numel() for shape in shapes), dtype=torch.bfloat16)
        self.params = [values[: s.numel()].view(s).clone().requires_grad_() for s in shapes]
        self.grads = [param.detach().clone() for param in self.params]
        self.size = sum(param.nbytes for param in self.params)
        with (
            mock.patch.object(device, "Device", lambda _: self.device),
            mock.patch.object(staging, "Staging", lambda _: self.staging),
        ):
            self.offloaded = hoststep.AdamW(
                self.params, max_grad_norm=max_grad_norm, offload=True, **options
            )
            self.backward()
            self.offloaded.step()
        self.staging.real, self.resident_size = None, 0
        for slot in self.offloaded._stepper.slots:
            if not slot.offloaded:  # Its kernel would run on the device, which only keeps time.
                slot.row.span = 0, 0
                self.resident_size += slot.weight.nbytes

    @cached_property
    def plain(self):
        """An optimizer without offload, over copies of the weights."""
        twins = [param.detach().clone() for param in self.params]
        for twin, grad in zip(twins, self.grads, strict=True):
            twin.grad = grad
        optimizer = hoststep.AdamW(twins, max_grad_norm=self.offloaded.defaults["max_grad_norm"])
        optimizer.step()
        return optimizer

    def backward(self, seconds=0.0):
        """Returns the moment at which it would end if nothing held the device up."""
        self.staging.gradient_version += 1
        hidden, compute = torch.zeros(()), self.device.current_stream()
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = None
            spend = partial(compute.spend, seconds * param.nbytes / self.size)
            hidden = Layer.apply(hidden, param, grad, spend)
        end = time.perf_counter() + seconds
        hidden.backward()
        return end

    def update_seconds(self):
        """The update stage alone: the same kernels, in one launch."""
        optimizer, start = self.plain, time.perf_counter()
        optimizer.step()
        return time.perf_counter() - start

    def step_seconds(self, stale):
        """Backward is taken to be long enough to hide early copies."""
        self.backward()
        self.device.drain()
        self.staging.gradient_version += stale
        start = time.perf_counter()
        self.offloaded.step()
        wait_until(start + self.resident_size * UPDATE_SECONDS_PER_BYTE)
        wait_until(self.device.current_stream().free_at)
        return time.perf_counter() - start

    def seconds_after(self, backward_seconds, in_backward):
        """All that the optimizer adds to a backward of that length."""
        self.offloaded.zero_grad()
        with self.offloaded.step_in_backward() if in_backward else contextlib.nullcontext():
            end = self.backward(backward_seconds)
        if not in_backward:
            self.offloaded.step()
        self.device.drain()
        return time.perf_counter() - end


def rows(shapes, max_grad_norm, rounds):
    simulation = Simulation(shapes, max_grad_norm)
    size = simulation.size
    balanced = size / statistics.median(simulation.update_seconds() for _ in range(3))
    clipping = ", max_grad_norm" if max_grad_norm else ""
    for stale in (False, True):
        for bus, speed in (("PCIe 4", PCIE_4), ("as slow as the update", balanced)):
            simulation.device.bytes_per_second = speed
            copy = simulation.device.seconds(size)
            pairs = [
                (simulation.update_seconds(), simulation.step_seconds(stale)) for _ in range(rounds)
            ]
            update, step = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(step / max(copy, update) for update, step in pairs)
            gradients = ("changed after backward" if stale else "copied early") + clipping
            yield (
                f"| {gradients} | {bus}, {speed / 1e9:.1f} GB/s | {copy * 1e3:.0f} | "
                f"{update * 1e3:.0f} | {step * 1e3:.0f} | {ratio:.2f} |"
            )


def released_row(name, shapes, max_grad_norm, in_backward, target, rounds):
    simulation = Simulation(shapes, max_grad_norm, release_grads=True)
    # The update alone, so a separate pass for the norm would show in the ratio.
    simulation.plain.param_groups[0]["max_grad_norm"] = None
    copy, samples = simulation.device.seconds(simulation.size), []
    for _ in range(rounds + 1):
        update = simulation.update_seconds()
        slowest = max(copy, update)
        left = simulation.seconds_after(slowest, in_backward)
        samples.append((update, slowest, left, left / (update if in_backward else slowest)))
    update, slowest, left, ratio = map(statistics.median, zip(*samples[1:], strict=True))
    times = " | ".join(f"{seconds * 1e3:.0f}" for seconds in (slowest, copy, update, left))
    return f"| {name} | {times} | {ratio:.2f} of {target} |"


def report_kept(shapes, rounds):
    print("| Gradients | Bus | Copy each way, ms | Update, ms | Step, ms | Step / slowest stage |")
    print("|---|---|---|---|---|---|")
    for max_grad_norm in (None, 1.0):
        for row in rows(shapes, max_grad_norm, rounds):
            print(row, flush=True)
    print("\nSimulated. The target is 1.2. With max_grad_norm, no update starts before the last")
    print("gradient has arrived, so gradients that changed are copied before the pipeline begins.")


def report_released(shapes, rounds):
    print("| release_grads, PCIe 4 | Backward, ms | Copy each way, ms | Update, ms ", end="")
    print("| Left after backward, ms | Ratio |\n|---|---|---|---|---|---|")
    for name, max_grad_norm, in_backward, target in (
        ("step_in_backward", None, True, "the update. The target is 0.15"),
        ("max_grad_norm", 1.0, False, "the slowest stage. The target is 1.2"),
    ):
        print(released_row(name, shapes, max_grad_norm, in_backward, target, rounds), flush=True)


def report_budget(shapes, rounds):
    whole = Simulation(shapes, None)
    half = Simulation(shapes, None, device_budget=whole.offloaded.memory()["host"] // 2)
    pairs = [(whole.step_seconds(False), half.step_seconds(False)) for _ in range(rounds + 1)][1:]
    print("| State on the device, PCIe 4 | Step, ms |\n|---|---|")
    for name, seconds in zip(("none", "half"), zip(*pairs, strict=True), strict=True):
        print(f"| {name} | {statistics.median(seconds) * 1e3:.0f} |")
    ratio = statistics.median(split / full for full, split in pairs)
    print(f"\nSimulated. With half, a step takes {ratio:.2f} as long. The target is 0.55.")


def report(shapes, rounds, only):
    tables = {"offload": report_kept, "release_grads": report_released, "budget": report_budget}
    for name, table in tables.items():
        if re.search(only, name):
            table(shapes, rounds)
            print()
