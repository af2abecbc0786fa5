"""Offload's pipeline against its slowest stage, on a simulated device. Run offload.py.

The scheduling, the updates and the clock are real. The device only keeps time: it moves no bytes,
so it takes none of the host's memory bandwidth, as a real copy would. Backward is taken to be long
enough to hide early copies. A step is timed until the next forward could start.
"""

import statistics
import time
from unittest import mock

import torch

import hoststep
from hoststep._placement.offload import device, mirrors

PCIE_4 = 25e9
DEVICE_SECONDS_PER_BYTE = 7 / 900e9  # Snapshot and checksum make seven passes, at 900 GB/s.
QUEUEING_SECONDS = 200e-6  # Of the host's time, for each copy or checksum of a bucket.


def wait_until(moment):
    while time.perf_counter() < moment:
        pass


class Stream:
    free_at = 0.0


class Event:
    def __init__(self, moment):
        self.moment = moment

    def query(self):
        return time.perf_counter() >= self.moment

    def synchronize(self):
        wait_until(self.moment)


class TimedDevice:
    """Stands in for both `Device` and `Crossing`."""

    pins, place = False, torch.device("cpu")

    def __init__(self):
        self._compute, self.download, self.upload = Stream(), Stream(), Stream()
        self.bytes_per_second = PCIE_4
        self.gradient_version = 0
        self.real_crossing = mirrors.Crossing(torch.device("cpu"))

    def compute(self):
        return self._compute

    def is_capturing(self):
        return False

    @torch.no_grad()
    def submit(self, stream, work, touched=()):
        wait_until(time.perf_counter() + QUEUEING_SECONDS)
        stream.free_at = max(stream.free_at, time.perf_counter()) + work()

    def order(self, later, earlier):
        later.free_at = max(later.free_at, earlier.free_at)

    def mark(self, stream):
        return Event(stream.free_at)

    def drain(self):
        wait_until(max(stream.free_at for stream in (self._compute, self.download, self.upload)))

    def seconds(self, size, crosses=True):
        return size * (DEVICE_SECONDS_PER_BYTE + crosses / self.bytes_per_second)

    def read(self, parts, host, checksum, copy):
        if self.real_crossing:  # Once, so that the updates have real numbers to work on.
            self.real_crossing.read(parts, host, checksum, copy)
        checksum.tensor.fill_(0 if parts[0][2].requires_grad else self.gradient_version)
        return self.seconds(host.tensor.nbytes, copy)

    def write(self, parts, host, checksum):
        return self.seconds(host.tensor.nbytes)


class Simulation:
    def __init__(self, shapes, max_grad_norm):
        self.link = TimedDevice()
        values = torch.randn(max(shape.numel() for shape in shapes), dtype=torch.bfloat16)
        self.params = [values[: s.numel()].view(s).clone().requires_grad_() for s in shapes]
        self.grads = [param.detach().clone() for param in self.params]
        self.plain = hoststep.AdamW(self.params, max_grad_norm=max_grad_norm)
        self.offloaded = hoststep.AdamW(self.params, max_grad_norm=max_grad_norm, offload=True)
        self.backward()
        self.plain.step()
        with (
            mock.patch.object(device, "Device", lambda _: self.link),
            mock.patch.object(mirrors, "Crossing", lambda _: self.link),
        ):
            self.offloaded.step()
        self.link.real_crossing = None

    def backward(self):
        self.link.gradient_version += 1
        for param, grad in zip(reversed(self.params), reversed(self.grads), strict=True):
            param.grad = None
            param.backward(grad.detach())
        self.link.drain()

    def update_seconds(self):
        """The update stage alone: the same kernels, in one launch."""
        start = time.perf_counter()
        self.plain.step()
        return time.perf_counter() - start

    def step_seconds(self, stale):
        self.backward()
        self.link.gradient_version += stale
        start = time.perf_counter()
        self.offloaded.step()
        wait_until(self.link.compute().free_at)
        return time.perf_counter() - start


def rows(shapes, max_grad_norm, rounds):
    simulation = Simulation(shapes, max_grad_norm)
    size = sum(param.nbytes for param in simulation.params)
    balanced = size / statistics.median(simulation.update_seconds() for _ in range(3))
    clipping = ", max_grad_norm" if max_grad_norm else ""
    for stale in (False, True):
        for bus, speed in (("PCIe 4", PCIE_4), ("as slow as the update", balanced)):
            simulation.link.bytes_per_second = speed
            copy = simulation.link.seconds(size)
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


def report(shapes, rounds):
    print("| Gradients | Bus | Copy each way, ms | Update, ms | Step, ms | Step / slowest stage |")
    print("|---|---|---|---|---|---|")
    for max_grad_norm in (None, 1.0):
        for row in rows(shapes, max_grad_norm, rounds):
            print(row, flush=True)
    print("\nSimulated. The target is 1.2. With max_grad_norm, no update starts before the last")
    print("gradient has arrived, so gradients that changed are copied before the pipeline begins.")
