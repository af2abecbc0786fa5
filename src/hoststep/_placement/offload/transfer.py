"""One update's copies. Buckets come down, are updated and go back up, each overlapping the others.

No earlier copy is trusted, since a tensor can be written without a trace: a checksum on the device
decides whether the host's buffer is current. Released gradients are on their way already.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from hoststep._backends import sparing_a_core
from hoststep._placement import shards
from hoststep._placement.offload.buffers import Bucket, Buffer, Mirror
from hoststep._placement.offload.gradients import HostGradient, square_sums_of
from hoststep._placement.offload.staging import Parts


class Piece(NamedTuple):
    """Elements `start` to `stop` of a weight, or of its shard, in memory order."""

    weight: Tensor
    start: int
    stop: int


class Transfer:
    """Making one queues its downloads and checksums, behind the current stream's work."""

    def __init__(
        self,
        mirrors: Mapping[int, Mirror],
        grads: Mapping[int, Tensor],
        released: Mapping[int, HostGradient],
        sent_early: Iterable[Bucket],
    ) -> None:
        """All go by the weight's id. A bucket has its gradients in `grads`, or else `released`."""
        self.mirrors, self.released = mirrors, released
        self._weights = {key: shards.local(mirror.param) for key, mirror in mirrors.items()}
        """A bucket's other weights are neither read nor written, and are zeros on the host."""
        active = {bucket for mirror in mirrors.values() for bucket in mirror.buckets}
        in_order = *sent_early, *sorted(active, key=lambda bucket: bucket.number)
        self.buckets = [bucket for bucket in dict.fromkeys(in_order) if bucket in active]
        self._devices = list(dict.fromkeys(bucket.device for bucket in self.buckets))
        self._unverified: dict[Buffer, Parts] = {}
        self.stale: set[Buffer] = set()
        """The buffers that had to be copied again."""
        for device in self._devices:
            device.wait_stream(device.download, device.current_stream())
            device.wait_stream(device.checksums, device.current_stream())
        for bucket in self.buckets:
            self._refresh(bucket.weights, bucket.parts(self._weights))
            if any(segment.key in grads for segment in bucket.segments):
                self._refresh(bucket.grads, bucket.parts(grads))

    def _refresh(self, buffer: Buffer, parts: Parts) -> None:
        if buffer.filled:
            self._unverified[buffer] = parts
        buffer.in_background(buffer.check if buffer.filled else buffer.download, parts)

    def _verify(self, buffer: Buffer) -> None:
        if (parts := self._unverified.pop(buffer, None)) and not buffer.is_current():
            buffer.in_background(buffer.download, parts)
            self.stale.add(buffer)

    def _look_ahead(self) -> None:
        """Starts the downloads of later buckets whose checksums have shown a change already."""
        while self._unverified and (buffer := next(iter(self._unverified))).is_checked():
            self._verify(buffer)

    def _wait_for(self, bucket: Bucket) -> None:
        """Waits until the host holds the bucket.

        Its checksum or download came after the model's work. So when the upload starts, nothing
        still reads the old weights, and the last step's upload from this buffer has ended.
        """
        self._verify(bucket.weights)
        self._verify(bucket.grads)
        self._look_ahead()
        bucket.weights.wait()
        bucket.grads.wait()
        for segment in bucket.segments:
            if gradient := self.released.get(segment.key):
                gradient.wait(segment.start)
        self._look_ahead()

    def wait_for_all(self) -> None:
        """Waits until every weight and gradient is on the host."""
        for bucket in self.buckets:
            self._wait_for(bucket)

    def await_gradients(self, weights: Sequence[Tensor]) -> list[float] | None:
        """Waits until they are on the host. If all are released, gives their sums of squares."""
        if all(id(weight) in self.released for weight in weights):
            return square_sums_of([self.released[id(weight)] for weight in weights])
        self.wait_for_all()
        return None

    def on_host(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The tensors that will hold it and its gradient."""
        mirror = self.mirrors[id(weight)]
        return mirror.weight.tensor, mirror.grad.tensor

    @sparing_a_core()
    def update(self, run: Callable[[list[Piece]], None], whole: Container[int]) -> None:
        """Calls `run` with each bucket's pieces as they arrive, and then sends them back.

        A weight whose id is in `whole` comes in one piece. If `run` raises, what it has written
        is still sent back. This returns while the last uploads are under way, on any thread.
        """
        for last in self.buckets:
            self._wait_for(last)
            last.weights.filled = False
            present = [segment for segment in last.segments if segment.key in self.mirrors]
            key = present[0].key
            together = self.mirrors[key].buckets if key in whole else [last]
            if last is not together[-1]:
                continue
            start = together[0].segments[0].start
            try:
                run([Piece(self.mirrors[s.key].param, start, s.stop) for s in present])
            finally:
                for bucket in together:
                    bucket.weights.in_background(bucket.weights.upload, bucket.parts(self._weights))

    def select_device(self) -> None:
        """For a thread of our own."""
        for device in self._devices[:1]:
            device.select()

    def end(self) -> None:
        """Makes the current stream wait for the new weights."""
        for device in self._devices:
            try:
                device.copy_thread.join()
            finally:
                device.wait_stream(device.current_stream(), device.upload)
