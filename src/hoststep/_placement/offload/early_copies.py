"""Sends each bucket of gradients to the host as soon as backward has finished it.

All of this is a guess, made for speed: the step verifies every copy. Hooks run on autograd's
threads, one for each device, and touch only that device's trains.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from hoststep._placement.offload.hooks import GradientHooks
from hoststep._placement.offload.mirrors import Mirrors, Train

_PATIENCE = 3
"""After this many stale copies in a row, as under DDP, they only take up the bus."""
_RETRY_EVERY = 8


@dataclass
class _Forecast:
    """How many gradients a train gets between two steps, so that accumulation copies once."""

    expected: int = 0
    seen: int = 0
    seen_before: int = 0
    stale_steps: int = 0

    @property
    def resting(self) -> bool:
        return self.stale_steps >= _PATIENCE and self.stale_steps % _RETRY_EVERY != 0

    def count_gradient(self) -> bool:
        """Whether it seems to be the last. Twice as many come if GradScaler leaves out a step."""
        self.seen += 1
        return self.seen in (self.expected, 2 * self.expected) and not self.resting

    def learn(self, tensors: int, stale: bool) -> None:
        """One odd step, such as an epoch's last, changes nothing."""
        if self.seen and self.seen_before in (0, self.seen):
            self.expected = self.seen
        self.expected = self.expected or tensors
        self.seen_before, self.seen = self.seen, 0
        self.stale_steps = self.stale_steps + 1 if stale or self.resting else 0


class EarlyCopies:
    def __init__(self, mirrors: Mirrors) -> None:
        self._mirrors = mirrors
        self._forecasts: dict[Train, _Forecast] = defaultdict(_Forecast)
        self._hooks = GradientHooks(self._note_gradient)
        self.paused = False
        self.sent: list[Train] = []
        """Since the last step, in the order in which they arrive."""

    def learn(self, tensors: Collection[int], stale: Collection[Train]) -> None:
        """Called after a step, with the tensors that took part and the copies that were wasted."""
        self.sent = []
        for train in self._mirrors.trains:
            present = sum(tensor in tensors for tensor in train.tensors)
            self._forecasts[train].learn(present, train in stale)
        self._hooks.add(self._mirrors.params[tensor] for tensor in tensors)

    def _note_gradient(self, param: Tensor) -> None:
        if self.paused:
            return
        train = self._mirrors.train_of[self._mirrors.numbers[id(param)]]
        # A graph could not end its capture with another stream at work.
        if self._forecasts[train].count_gradient() and not train.link.is_capturing():
            self._send(train)

    def _send(self, train: Train) -> None:
        mirrors, link = self._mirrors, train.link
        grads = {n: grad for n in train.tensors if (grad := mirrors.params[n].grad) is not None}
        if grads and all(type(g) is Tensor and mirrors.forms[n].fits(g) for n, g in grads.items()):
            link.order(link.download, link.compute())
            for bucket in train.buckets:
                bucket.grads.download(mirrors.parts(bucket, grads.get))
            self.sent.append(train)
