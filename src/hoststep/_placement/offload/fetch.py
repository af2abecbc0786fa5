"""Brings one step's gradients and weights to the host.

No earlier copy is trusted: a tensor can be written without a trace, so a checksum on the device
decides. Checksums are all queued at the start, and read only as their buckets come up. Released
gradients are on their way already.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from hoststep._placement.offload.crossing import Parts
from hoststep._placement.offload.host_gradient import HostGradient
from hoststep._placement.offload.mirrors import Bucket, Copy, Mirrors, Train

Find = Callable[[int], Tensor | None]


class Fetch:
    def __init__(
        self,
        mirrors: Mirrors,
        trains: Sequence[Train],
        weight: Find,
        grad: Find,
        released: Mapping[int, HostGradient] | None,
    ) -> None:
        """Queues all that is known to be needed, in the order in which it will be."""
        self.trains, self._released = trains, released or {}
        self.stale: set[Train] = set()
        """Those whose gradients had changed since their early copy."""
        self._unverified: dict[Copy, tuple[Parts, Train | None]] = {}
        streams = {link: link.compute() for link in {train.link for train in trains}}
        for link, stream in streams.items():
            link.order(link.download, stream)
        for train in trains:
            stream = streams[train.link]
            for bucket in train.buckets:
                self._queue(bucket.weights, mirrors.parts(bucket, weight), stream, None)
                if released is None:
                    self._queue(bucket.grads, mirrors.parts(bucket, grad), stream, train)

    def _queue(self, copy: Copy, parts: Parts, stream: object, sent_with: Train | None) -> None:
        if not copy.filled:
            copy.by_courier(copy.download, parts)
            return
        self._unverified[copy] = parts, sent_with
        if torch._C._current_graph_task_id() == -1:
            copy.by_courier(copy.inspect, parts, stream)
        else:  # By the courier's turn, more of backward would be ahead of it on the stream.
            copy.inspect(parts, stream)

    def _verify(self, copy: Copy) -> None:
        parts, sent_with = self._unverified.pop(copy)
        if not copy.is_current():
            copy.by_courier(copy.download, parts)
            if sent_with:
                self.stale.add(sent_with)

    def _look_ahead(self) -> None:
        """Starts later buckets' second copies now, where their verdicts are in."""
        while self._unverified and (copy := next(iter(self._unverified))).has_verdict():
            self._verify(copy)

    def wait_for(self, bucket: Bucket) -> None:
        """Until the host holds the bucket.

        Either way, the wait comes after all that the compute stream was given before the step. So
        nothing still reads the old weights when their upload starts, or still uploads from here.
        """
        for copy in (bucket.weights, bucket.grads):
            if copy in self._unverified:
                self._verify(copy)
        self._look_ahead()
        bucket.weights.wait()
        bucket.grads.wait()
        for tensor, start, _ in bucket.segments:
            if gradient := self._released.get(tensor):
                gradient.wait_for(start)
        self._look_ahead()
