"""The transfer that some weights make to the host and back, for one update.

Buckets come down, are updated and go back up, each overlapping the others.
"""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from torch import Tensor

from hoststep._backends import sparing_a_core
from hoststep._placement.offload.fetch import Fetch
from hoststep._placement.offload.host_gradient import HostGradient, square_sums_of
from hoststep._placement.offload.mirrors import Mirrors, Train


class Piece(NamedTuple):
    """Elements `start` to `stop` of a weight, in its memory order."""

    weight: Tensor
    start: int
    stop: int


class Transfer:
    """Making one queues its downloads, behind all that the current stream has been given."""

    def __init__(
        self,
        mirrors: Mirrors,
        grads: dict[int, Tensor],
        released: dict[int, HostGradient] | None,
        sent_early: Sequence[Train],
    ) -> None:
        """`grads` are on the device, unless they are `released`. Both go by number."""
        self.mirrors, self.released = mirrors, released
        self._weights = {tensor: mirrors.params[tensor] for tensor in grads}
        """A weight without a gradient is neither read nor written, and is zeros on the host."""
        active = {mirrors.train_of[tensor] for tensor in grads}
        trains = [t for t in dict.fromkeys([*sent_early, *mirrors.trains]) if t in active]
        self._fetch = Fetch(mirrors, trains, self._weights.get, grads.get, released)
        self.tensors, self.stale = set(grads), self._fetch.stale

    def _number(self, weight: Tensor) -> int:
        return self.mirrors.numbers[id(weight)]

    def on_host(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The tensors that will hold it and its gradient."""
        tensor = self._number(weight)
        return self.mirrors.weights[tensor], self.mirrors.grads[tensor]

    def await_gradients(self, weights: Sequence[Tensor]) -> list[float] | None:
        """Until all are on the host. Released ones come with their sums of squares."""
        if self.released is not None:
            return square_sums_of([self.released[self._number(weight)] for weight in weights])
        self.wait_for_all()
        return None

    def wait_for_all(self) -> None:
        """Until every weight and gradient is on the host."""
        for train in self._fetch.trains:
            for bucket in train.buckets:
                self._fetch.wait_for(bucket)

    @sparing_a_core()
    def update(self, run: Callable[[list[Piece]], None], whole: Container[int]) -> None:
        """Calls `run` with each bucket's pieces as they arrive, and then sends them back.

        A weight whose id is in `whole` comes in one piece. If `run` raises, what it has written
        is still sent back. This returns while the last uploads are under way, on any thread.
        """
        for train in self._fetch.trains:
            divisible = id(self.mirrors.params[train.tensors[0]]) not in whole
            for together in [[b] for b in train.buckets] if divisible else [train.buckets]:
                for bucket in together:
                    self._fetch.wait_for(bucket)
                    bucket.weights.filled = False
                ends = zip(together[0].segments, together[-1].segments, strict=True)
                try:
                    run(
                        [
                            Piece(self._weights[first.tensor], first.start, last.stop)
                            for first, last in ends
                            if first.tensor in self._weights
                        ]
                    )
                finally:
                    for bucket in together:
                        parts = self.mirrors.parts(bucket, self._weights.get)
                        bucket.weights.by_courier(bucket.weights.upload, parts)

    def select_device(self) -> None:
        """For a thread of our own."""
        for train in self._fetch.trains[:1]:
            train.link.select()

    def end(self) -> None:
        """Makes the current stream wait for the new weights."""
        for link in {train.link for train in self._fetch.trains}:
            try:
                link.courier.settle()
            finally:
                link.order(link.compute(), link.upload)
