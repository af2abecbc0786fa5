"""Downloads each bucket of gradients as soon as backward has finished it.

All of this is a guess, made for speed: the step verifies every copy. Hooks run on autograd's
threads, one for each device, and touch only that device's buckets.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from hoststep._placement.offload.buffers import Bucket, Buffer, Buffers, Mirror
from hoststep._placement.offload.hooks import GradientHooks, finished_gradient

_PATIENCE = 3
"""After this many stale copies in a row, as under DDP, they only take up the bus."""
_RETRY_EVERY = 8


@dataclass
class _Forecast:
    """How many gradients a bucket gets between two steps, so that accumulation copies it once."""

    expected: int = 0
    seen: int = 0
    seen_before: int = 0
    stale_steps: int = 0

    @property
    def paused(self) -> bool:
        return self.stale_steps >= _PATIENCE and self.stale_steps % _RETRY_EVERY != 0

    def count_gradient(self) -> bool:
        """Whether it seems to be the last. Twice as many come if GradScaler leaves out a step."""
        self.seen += 1
        return self.seen in (self.expected, 2 * self.expected) and not self.paused

    def learn(self, tensors: int, stale: bool) -> None:
        """One odd step, such as an epoch's last, changes nothing."""
        if self.seen and self.seen_before in (0, self.seen):
            self.expected = self.seen
        self.expected = self.expected or tensors
        self.seen_before, self.seen = self.seen, 0
        self.stale_steps = self.stale_steps + 1 if stale or self.paused else 0


class EarlyCopies:
    def __init__(self, buffers: Buffers, is_queued: Callable[[Bucket], bool]) -> None:
        self._mirrors, self._is_queued = buffers.mirrors, weakref.WeakMethod(is_queued)
        self._forecasts: dict[Bucket, _Forecast] = defaultdict(_Forecast)
        """A tensor with several buckets goes by its first."""
        self.hooks = GradientHooks(self._count_gradient)
        self.sent: list[Bucket] = []
        """Since the last step, in the order in which they arrive."""

    def learn(self, stepped: Mapping[int, Mirror], stale: set[Buffer]) -> None:
        """After a step: the weights whose gradients it downloaded, and the wasted copies."""
        self.sent = []
        for first, own in {m.buckets[0]: m.buckets for m in stepped.values()}.items():
            present = sum(segment.key in stepped for segment in first.segments)
            self._forecasts[first].learn(present, any(bucket.grads in stale for bucket in own))
        for forecast in self._forecasts.values():
            forecast.seen = 0
        self.hooks.add(mirror.param for mirror in stepped.values())

    def _count_gradient(self, param: Tensor) -> None:
        buckets = self._mirrors[id(param)].buckets
        device, segments = buckets[0].device, buckets[0].segments
        # A graph could not end its capture with another stream at work.
        if not self._forecasts[buckets[0]].count_gradient() or device.is_capturing():
            return
        if (is_queued := self._is_queued()) is None or is_queued(buckets[0]):
            return
        grads = {}
        for key, layout, _, _ in segments:
            member = self._mirrors[key].param
            if (grad := finished_gradient(member, member.grad)) is not None:
                if type(grad) is not Tensor or not layout.fits(grad):
                    return
                grads[key] = grad
        if grads:
            device.wait_stream(device.download, device.current_stream())
            for bucket in buckets:
                bucket.grads.download(bucket.parts(grads))
            self.sent += buckets
