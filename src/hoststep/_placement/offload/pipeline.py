"""Runs a step on the host for weights that live on a device.

Buckets come down, are updated and go back up, each overlapping the others.
"""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from hoststep._placement.checks import check_copyable
from hoststep._placement.offload.arena import Arena
from hoststep._placement.offload.buckets import Form
from hoststep._placement.offload.early_copies import EarlyCopies
from hoststep._placement.offload.fetch import Fetch
from hoststep._placement.offload.mirrors import Mirrors


def _facts(tensor: Tensor) -> tuple[object, ...]:
    """All that the checks of a tensor depend on, but for its address."""
    reach = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), reach


class Offload:
    """A step calls `mirror`, then `fetch_all` or `update` or both, then `end_step`."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._arena.start_afresh()
        self._mirrors = Mirrors(self._arena)
        self._early = EarlyCopies(self._mirrors)
        self._grads: dict[int, Tensor] = {}
        self._fetch: Fetch | None = None
        self._checked: object = None

    def retain(self, params: Iterable[Tensor]) -> None:
        """Lets go of weights that have left the optimizer. Host tensors may all be new after."""
        if not self._mirrors.numbers.keys() <= set(map(id, params)):
            self._start_afresh()

    def mirror(
        self,
        names: Sequence[str],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        state_bytes: Callable[[], int],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The host tensors that will hold these.

        The more `state_bytes` the host holds anyway, the more pinned memory may go unused.
        """
        places = [(id(weight), weight.data_ptr()) for weight in weights]
        facts = places, list(map(_facts, weights)), list(map(_facts, grads))
        if facts != self._checked:
            self._checked = None
            check_copyable(names, weights, grads)
            self._make_room(weights, grads, state_bytes)
            self._checked = facts
        mirrors = self._mirrors
        numbers = [mirrors.numbers[id(weight)] for weight in weights]
        self._grads = dict(zip(numbers, grads, strict=True))
        return [mirrors.weights[n] for n in numbers], [mirrors.grads[n] for n in numbers]

    def _make_room(
        self, weights: Sequence[Tensor], grads: Sequence[Tensor], state_bytes: Callable[[], int]
    ) -> None:
        wanted = {id(w): (w, Form.of(w, g)) for w, g in zip(weights, grads, strict=True)}
        known = {k: self._mirrors.forms[n] for k, n in self._mirrors.numbers.items() if k in wanted}
        changed = any(form != wanted[key][1] for key, form in known.items())
        if changed or len(known) < len(wanted):
            if changed:
                self._start_afresh()
            new = [pair for key, pair in wanted.items() if key not in self._mirrors.numbers]
            self._mirrors.add([w for w, _ in new], [form for _, form in new], state_bytes())

    def stages(self, weight: Tensor, divisible: bool) -> tuple[tuple[int, int], ...]:
        """Pairs of a first element, and the stage that updates from there. A stage is a bucket."""
        members = self._mirrors.train_of[self._mirrors.numbers[id(weight)]].buckets
        if not divisible:
            return ((0, members[-1].number),)
        reals = 2 if weight.is_complex() else 1
        return tuple((bucket.segments[0].start * reals, bucket.number) for bucket in members)

    def _weight(self, tensor: int) -> Tensor | None:
        """A weight without a gradient is neither read nor written, and is zeros on the host."""
        return self._mirrors.params[tensor] if tensor in self._grads else None

    def _fetching(self) -> Fetch:
        if self._fetch is None:
            active = {self._mirrors.train_of[tensor] for tensor in self._grads}
            by_arrival = dict.fromkeys([*self._early.sent, *self._mirrors.trains])
            trains = [train for train in by_arrival if train in active]
            self._fetch = Fetch(self._mirrors, trains, self._weight, self._grads.get)
        return self._fetch

    def fetch_all(self) -> None:
        fetch = self._fetching()
        for train in fetch.trains:
            for bucket in train.buckets:
                fetch.wait_for(bucket)

    def update(self, run_stage: Callable[[int], None], divisible: bool) -> None:
        """Returns while the last uploads are under way. The compute stream waits for them."""
        fetch = self._fetching()
        try:
            for train in fetch.trains:
                for together in [[b] for b in train.buckets] if divisible else [train.buckets]:
                    for bucket in together:
                        fetch.wait_for(bucket)
                        bucket.weights.filled = False
                        run_stage(bucket.number)
                    for bucket in together:
                        bucket.weights.upload(self._mirrors.parts(bucket, self._weight))
        finally:
            for link in self._mirrors.links.values():
                link.order(link.compute(), link.upload)

    def end_step(self) -> None:
        tensors, stale = set(self._grads), self._fetch.stale if self._fetch else ()
        self._grads, self._fetch = {}, None
        for train in self._mirrors.trains:
            for bucket in train.buckets:
                bucket.grads.filled = False
        self._early.learn(tensors, stale)
