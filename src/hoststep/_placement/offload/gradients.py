"""Released gradients' values on the host, and the queue that copies them there.

The queue holds a snapshot of each gradient, so the original can be freed or written at once. A
small gradient that nothing else can reach is its own snapshot. Snapshots are downloaded in batches.
When too many are under way, the model's stream waits for the oldest, which bounds their memory.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hoststep._backends import sparing_a_core
from hoststep._placement.binding import square_sums
from hoststep._placement.offload import buckets
from hoststep._placement.offload.arena import Memory
from hoststep._placement.offload.buckets import Segment
from hoststep._placement.offload.buffers import Mirror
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
    scheduled: bool = False
    arrival: Event = None
    """None until it has been flushed."""


class GradientQueue:
    """That of one device. Any thread may call."""

    def __init__(self, device: Device, staging: Staging, worker: JobThread, lock: Any) -> None:
        self.device, self.staging, self.worker, self.lock = device, staging, worker, lock
        self._filling: _Batch | None = None
        self._under_way: deque[_Batch] = deque()
        self._size = 0
        weakref.finalize(self, _free, device, self._under_way).atexit = False

    def put(self, snapshot: Callable[[], Tensor], host: Memory, add_to: _Batch | None) -> _Batch:
        """Queues a copy to `host`, or a sum with what `add_to` brought. The caller has the lock."""
        stream, size, batch = self.device.current_stream(), host.tensor.nbytes, self._filling
        if batch and (batch.stream != stream or batch.size + size > 2 * buckets.BUCKET_ELEMENTS):
            self.flush()
        if self._filling is None and self.device.is_capturing():
            raise RuntimeError("release_grads=True cannot be captured in a graph; turn one off")
        while self._under_way and self._size + size > _WINDOW_BUCKETS * buckets.BUCKET_ELEMENTS:
            self._size -= _free(self.device, [self._under_way.popleft()])
        copy = snapshot(), host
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
        elif batch and not batch.scheduled:
            batch.scheduled = True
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

    _batches: Sequence[_Batch] = ()
    """The last one to bring each of its segments."""
    _sum: tuple[Future[list[float]], int] | None = None
    arrivals = 0
    """How many gradients have gone into it since the last step."""
    sum_was_wanted = False

    def __init__(self, mirror: Mirror, queue: GradientQueue, sum_after: int) -> None:
        """Unless `sum_after` is zero, the worker sums the squares after that many arrivals."""
        self.layout, self._memory = mirror.layout, mirror.grad
        self.queue, self.sum_after = queue, sum_after

    def receive(self, grad: Tensor, add: bool = False, owned: bool = False) -> None:
        """Queues `grad`, which fits the layout, to replace the values or to be added to them.

        The caller has the queue's lock. If `grad` is `owned`, nothing else can write it.
        """
        queue, layout, size = self.queue, self.layout, buckets.BUCKET_ELEMENTS
        if self._batches:
            self.note_write()
        if owned and grad.numel() <= size and grad.stride() == layout.strides:
            self._batches = [queue.put(lambda: grad, self._memory, None)]
        else:
            segments = buckets.cut(Segment(0, layout, 0, grad.numel()))
            hosts = self._memory.flat().split(size) if segments[1:] else [self._memory]
            snapshots = [partial(queue.staging.snapshot, segment, grad) for segment in segments]
            earlier = self._batches if add else [None] * len(hosts)
            self._batches = list(map(queue.put, snapshots, hosts, earlier))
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
        self.queue.flush(self._batches[-1])  # Later, that would start a sum of changing values.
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
