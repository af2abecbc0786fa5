"""The host's buffers for weights and gradients, and the copies that keep them current."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hoststep._placement.offload import buckets, staging
from hoststep._placement.offload import device as devices
from hoststep._placement.offload.arena import Arena, Memory
from hoststep._placement.offload.buckets import Layout, Segment
from hoststep._placement.offload.device import Device, Event, Stream
from hoststep._placement.offload.staging import Parts, Staging


class Buffer:
    """A bucket's weights, or its gradients, on the host.

    Before a download or a checksum, the caller makes that stream wait for the tensors' writers.
    """

    def __init__(self, device: Device, staging: Staging, host: Memory, checksums: Memory) -> None:
        self._device, self._staging, self._host = device, staging, host
        self._of_host, self._of_device = (Memory(t, checksums.pinned) for t in checksums.tensor)
        self.filled = False
        """Whether the host holds, or will hold, the values that its checksum describes."""
        self._downloaded: Event = None
        self._checked: Event = None
        self._job: Future[None] | None = None

    def in_background(self, method: Callable[[Parts], None], parts: Parts) -> None:
        """Has the copy thread call `download`, `upload` or `check`."""
        self._job = self._device.copy_thread.submit(partial(method, parts))

    def _queue(self, stream: Stream, work: Callable[[], None], parts: Parts) -> Event:
        self._device.submit(stream, work, [tensor for _, tensor in parts if tensor is not None])
        return self._device.record_event(stream)

    def download(self, parts: Parts) -> None:
        self.filled = False
        work = partial(self._staging.read, parts, self._host, self._of_host, copy=True)
        self._downloaded, self.filled = self._queue(self._device.download, work, parts), True

    def upload(self, parts: Parts) -> None:
        work = partial(self._staging.write, parts, self._host, self._of_host)
        self._queue(self._device.upload, work, parts)
        self.filled = True

    def check(self, parts: Parts) -> None:
        """Queues a checksum of what the device holds now."""
        work = partial(self._staging.read, parts, self._host, self._of_device, copy=False)
        self._checked = self._queue(self._device.checksums, work, parts)

    def wait(self) -> None:
        """Waits until the last download is on the host."""
        if self._job is not None:
            self._job.result()
        if self._downloaded is not None:
            self._downloaded.synchronize()

    def is_checked(self) -> bool:
        """Whether `is_current` would not wait."""
        if self._job is not None and not self._job.done():
            return False
        return all(event is None or event.query() for event in (self._checked, self._downloaded))

    def is_current(self) -> bool:
        """Whether the host holds what `check` found."""
        self.wait()
        self._checked.synchronize()
        return self._of_host.tensor.item() == self._of_device.tensor.item()


@dataclass(eq=False)
class Bucket:
    number: int
    device: Device
    segments: list[Segment]
    weights: Buffer
    grads: Buffer

    def parts(self, tensors: Mapping[int, Tensor]) -> Parts:
        return [(segment, tensors.get(segment.key)) for segment in self.segments]


class Mirror(NamedTuple):
    """One weight's share of the buffers."""

    param: Tensor
    layout: Layout
    weight: Memory
    grad: Memory
    buckets: Sequence[Bucket]
    """One that it may share with other weights, or several of its own."""


class Buffers:
    """They only grow, as weights get their first gradient."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self.devices: dict[torch.device, tuple[Device, Staging]] = {}
        self.mirrors: dict[int, Mirror] = {}
        """By the weight's id."""
        self.buckets: list[Bucket] = []

    @torch.inference_mode(False)
    def add(self, new: Sequence[tuple[Tensor, Layout]], state_bytes: int) -> None:
        for place in {layout.device for _, layout in new} - self.devices.keys():
            device = devices.Device(place)
            self.devices[place] = device, staging.Staging(device.torch_device)
        params = {id(param): param for param, _ in new}
        divided = buckets.divide({id(param): layout for param, layout in new})
        sizes = []
        for members in divided:
            layout, elements = members[0].layout, sum(member.stop for member in members)
            sizes += [
                elements * layout.weight_dtype.itemsize,
                elements * layout.grad_dtype.itemsize,
            ]
            sizes.append(len(buckets.cut(members[0])) * 4 * torch.int64.itemsize)
        pin = any(device.pins for device, _ in self.devices.values())
        memory = self._arena.allocate(sizes, pin, state_bytes)
        for index, members in enumerate(divided):
            self._lay_out(params, members, *memory[3 * index : 3 * index + 3])

    def _lay_out(
        self, params: Mapping[int, Tensor], members: list[Segment], *memory: Memory
    ) -> None:
        """`memory` is for the weights, the gradients, and two checksums for each buffer."""
        layout, (device, staging) = members[0].layout, self.devices[members[0].layout.device]
        dtypes = layout.weight_dtype, layout.grad_dtype, torch.int64
        weights, grads, sums = map(Memory.view, memory, dtypes)
        contents = [members] if len(members) > 1 else [[s] for s in buckets.cut(members[0])]
        lengths = [sum(s.stop - s.start for s in segments) for segments in contents]
        checksums, first = iter(sums.split(2)), len(self.buckets)
        for segments, *hosts in zip(
            contents, weights.split(lengths), grads.split(lengths), strict=True
        ):
            pair = (Buffer(device, staging, host, next(checksums)) for host in hosts)
            self.buckets.append(Bucket(len(self.buckets), device, segments, *pair))
        lengths, own = [member.stop for member in members], self.buckets[first:]
        for (key, layout, _, _), weight, grad in zip(
            members, weights.split(lengths), grads.split(lengths), strict=True
        ):
            weight, grad = weight.shaped(layout), grad.shaped(layout)
            self.mirrors[key] = Mirror(params[key], layout, weight, grad, own)
