"""Released gradients' values on the host, and the queue that copies them there.

A gradient is first copied on the device, by the stream that made it, so it can be freed or written
at once. Those snapshots are downloaded in batches. When too many are under way, that stream waits
for the oldest batch, which bounds the device's memory.
"""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from hoststep._backends import sparing_a_core
from hoststep._placement.binding import square_sums
from hoststep._placement.offload import buckets
from hoststep._placement.offload.arena import Memory
from hoststep._placement.offload.buckets import Layout, Segment
from hoststep._placement.offload.device import Device, Event, Stream
from hoststep._placement.offload.staging import Staging
from hoststep._placement.offload.threads import JobThread

_WINDOW_BUCKETS = 12
"""At one byte an element. The snapshots under way take no more of the device's memory."""


@dataclass(eq=False)
class _Batch:
    stream: Stream
    """The stream that made the snapshots, and whose memory they are in."""
    copies: list[tuple[Tensor, Memory]] = field(default_factory=list)
    additions: list[tuple[Tensor, Memory]] = field(default_factory=list)
    """Those copies that must first have the host's values added to them."""
    after: set["_Batch"] = field(default_factory=set)
    """The batches that bring those values."""
    to_sum: list["weakref.ref[HostGradient]"] = field(default_factory=list)
    size: int = 0
    arrival: Event = None
    """None until it has been flushed."""


class GradientQueue:
    """That of one device. Any thread may call."""

    def __init__(self, device: Device, staging: Staging, worker: JobThread) -> None:
        self.device, self.staging, self.worker = device, staging, worker
        self.lock = threading.RLock()
        self._filling: _Batch | None = None
        self._under_way: deque[_Batch] = deque()
        self._size = 0
        weakref.finalize(self, _free, device, self._under_way).atexit = False

    def put(self, segment: Segment, grad: Tensor, host: Memory, add_to: _Batch | None) -> _Batch:
        """Takes a segment of `grad`, to add to what `add_to` brought. The caller has the lock."""
        stream, size, batch = self.device.current_stream(), host.tensor.nbytes, self._filling
        if batch and (batch.stream != stream or batch.size + size > 2 * buckets.BUCKET_ELEMENTS):
            self.flush()
        while self._under_way and self._size + size > _WINDOW_BUCKETS * buckets.BUCKET_ELEMENTS:
            self._size -= _free(self.device, [self._under_way.popleft()])
        copy = self.staging.snapshot(segment, grad), host
        batch = self._filling = self._filling or _Batch(stream)
        batch.copies.append(copy)
        if add_to:
            batch.additions.append(copy)
            batch.after.add(add_to)
        batch.size += size
        self._size += size
        return batch

    def flush_soon(self) -> None:
        """Small gradients wait for others until backward ends, since a flush takes many calls."""
        if (batch := self._filling) and batch.size >= buckets.BUCKET_ELEMENTS:
            self.flush()
        elif batch and len(batch.copies) == 1:
            try:
                torch.autograd.Variable._execution_engine.queue_callback(self.flush)
            except RuntimeError:  # No backward is running.
                self.flush()

    def flush(self, only: _Batch | None = None) -> None:
        """Queues the download of the batch that is filling, unless `only` is another one."""
        with self.lock:
            if (batch := self._filling) is None or only not in (None, batch):
                return
            device, last_writer = self.device, batch.stream
            if batch.additions:
                device.wait_stream(device.upload, batch.stream)
                while batch.after:
                    device.wait_event(device.upload, batch.after.pop().arrival)
                device.submit(device.upload, partial(self.staging.add_host, batch.additions))
                last_writer = device.upload
            device.wait_stream(device.download, last_writer)
            device.submit(device.download, partial(self.staging.download, batch.copies))
            batch.arrival, self._filling = device.record_event(device.download), None
            self._under_way.append(batch)
            _sum_later([gradient for ref in batch.to_sum if (gradient := ref())])

    def wait(self, batch: _Batch) -> None:
        if batch.arrival is None:
            self.flush(batch)
        batch.arrival.synchronize()

    def drain(self) -> None:
        """Gives all of the snapshots' memory back to the model."""
        with self.lock:
            self.flush()
            self._size -= _free(self.device, self._under_way)
            self._under_way.clear()


def _free(device: Device, batches: Sequence[_Batch]) -> int:
    """Frees their snapshots, and gives the bytes."""
    for batch in batches:
        # With record_stream instead, the allocator would take new memory while the bus lags.
        device.wait_event(batch.stream, batch.arrival)
        batch.copies, batch.additions = [], []
    return sum(batch.size for batch in batches)


class HostGradient:
    """One gradient's values. Every write comes through here, so they need no checksum."""

    _sum: tuple[Future[list[float]], int] | None = None
    arrivals = 0
    """How many times `receive` has been called since the last step."""
    sum_after = 0
    """If not zero, the worker takes the sum of squares after this many arrivals."""
    sum_was_wanted = False

    def __init__(self, layout: Layout, memory: Memory, queue: GradientQueue) -> None:
        """`memory` holds nothing until `receive` is called."""
        self.layout, self._memory, self.queue = layout, memory, queue
        self._batches: list[_Batch] = []
        """The last one to bring each of its segments."""

    def receive(self, grad: Tensor, add: bool = False) -> None:
        """Queues `grad`, which fits the layout, to replace the values or to be added to them."""
        queue, memory, whole = self.queue, self._memory, Segment(0, self.layout, 0, grad.numel())
        if queue.device.is_capturing():
            raise RuntimeError("release_grads=True cannot be captured in a graph; turn one off")
        grad = grad.detach() if grad.requires_grad else grad
        segments, hosts = [whole], [memory]
        if whole.stop > buckets.BUCKET_ELEMENTS:
            segments, hosts = buckets.cut(whole), memory.flat().split(buckets.BUCKET_ELEMENTS)
        with queue.lock:
            self.note_write()
            earlier = self._batches if add else [None] * len(hosts)
            self._batches = list(map(queue.put, segments, [grad] * len(hosts), hosts, earlier))
            self.arrivals += 1
            if 0 < self.sum_after <= self.arrivals:
                self._batches[-1].to_sum.append(weakref.ref(self))

    def wait(self, start: int) -> None:
        """Waits until the segment that begins at element `start` is on the host."""
        self.queue.wait(self._batches[start // buckets.BUCKET_ELEMENTS])

    def flat(self) -> Tensor:
        """The values, once they have arrived. Whoever writes them calls `note_write` first."""
        self.queue.wait(self._batches[-1])
        return self._memory.flat().tensor

    def note_write(self) -> None:
        if self._batches:  # Flushed later, it would start a sum of values that are changing.
            self.queue.flush(self._batches[-1])
        self._sum = None

    @torch.inference_mode(False)
    def move_out(self) -> None:
        """Takes memory of its own, because the buffer is needed for a newer gradient."""
        self.note_write()
        self._memory = Memory(self.flat().clone(), pinned=False).shaped(self.layout)


def _sum_later(gradients: Sequence[HostGradient]) -> None:
    """Their batches have been flushed. If one is written meanwhile, its sum is never read."""
    waits = {gradient._batches[-1]: gradient.queue for gradient in gradients}
    memories = [gradient._memory for gradient in gradients]

    def wait_and_sum() -> list[float]:
        for batch, queue in waits.items():
            queue.device.select()
            queue.wait(batch)
        flats = [memory.flat().tensor for memory in memories]
        with sparing_a_core():
            return square_sums([flat.view(flat.dtype.to_real()) for flat in flats])

    if gradients:
        future = gradients[0].queue.worker.submit(wait_and_sum)
        for place, gradient in enumerate(gradients):
            gradient._sum = future, place


def square_sums_of(gradients: Sequence[HostGradient]) -> list[float]:
    """Those that the worker has not been given yet go to it now, together."""
    for gradient in gradients:
        gradient.sum_was_wanted = True
        gradient.queue.flush(gradient._batches[-1])
    _sum_later([gradient for gradient in dict.fromkeys(gradients) if gradient._sum is None])
    return [future.result()[place] for future, place in filter(None, (g._sum for g in gradients))]
