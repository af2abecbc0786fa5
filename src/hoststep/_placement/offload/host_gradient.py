"""A released gradient's values, from its first arrival until nothing refers to it."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from hoststep._placement.offload import buckets
from hoststep._placement.offload.arena import Memory
from hoststep._placement.offload.buckets import Form, Segment
from hoststep._placement.offload.shipments import Shipment, Shipments
from hoststep._placement.offload.square_sums import square_sums
from hoststep._placement.offload.worker import Worker


class HostGradient:
    """Every write comes through here. So the host's values are trusted, with no checksum."""

    def __init__(self, form: Form, memory: Memory, shipments: Shipments, worker: Worker) -> None:
        """`memory` is flat. It holds nothing until `receive` is called."""
        self.form, self.link = form, shipments.link
        self._memory, self._shipments, self._worker = memory, shipments, worker
        self._brought_by: list[Shipment] = []
        """For each piece. The pieces of a large tensor are its buckets."""
        self._sum: tuple[Future[list[float]], int] | None = None
        self.arrivals = 0
        """Since the last step."""
        self.summed_after = 0
        """If not zero, the worker takes the sum of squares once this many have arrived."""
        self.sum_was_wanted = False

    def receive(self, grad: Tensor, add: bool) -> None:
        """Queues `grad`, which fits the form, to replace the values or to be added to them."""
        if self.link.is_capturing():
            raise RuntimeError("release_grads=True cannot be captured in a graph; turn one off")
        grad = grad.detach() if grad.requires_grad else grad
        flat, pinned = self._memory
        size, length, shipments = buckets.BUCKET_ELEMENTS, flat.numel(), self._shipments
        with shipments.lock:
            self.note_write()
            self._brought_by = [
                shipments.load(
                    Segment(0, start, min(start + size, length)),
                    self.form,
                    grad,
                    self._memory if length <= size else Memory(flat[start : start + size], pinned),
                    self._brought_by[start // size] if add else None,
                )
                for start in range(0, length or 1, size)
            ]
            self.arrivals += 1
            if 0 < self.summed_after <= self.arrivals:
                last = self._brought_by[-1]
                last.to_sum.append(weakref.ref(self))
                last.on_departure = _sum_on_arrival
            shipments.dispatch_soon()

    def wait_for(self, start: int) -> None:
        """Until the piece that begins at element `start` is on the host."""
        self._shipments.wait(self._brought_by[start // buckets.BUCKET_ELEMENTS])

    def flat(self) -> Tensor:
        """The values, once they have arrived. Whoever writes them calls `note_write` first."""
        self._shipments.wait(self._brought_by[-1])
        return self._memory.tensor

    def note_write(self) -> None:
        self._shipments.send_off(self._brought_by[-1:])  # Or its departure would start a sum.
        self._sum = None

    @torch.inference_mode(False)
    def move_out(self) -> None:
        """Takes memory of its own, because a newer gradient is about to arrive in the old."""
        self.note_write()
        self._memory = Memory(self.flat().clone(), pinned=False)

    def square_sum(self) -> float:
        return square_sums_of([self])[0]


def _sum_later(gradients: Sequence[HostGradient]) -> None:
    """Their shipments have left. If one is written meanwhile, its sum is never read."""
    waits = {g._brought_by[-1]: g._shipments for g in gradients}
    flats = [gradient._memory.tensor for gradient in gradients]
    future = gradients[0]._worker.submit(partial(_wait_and_sum, waits, flats))
    for place, gradient in enumerate(gradients):
        gradient._sum = future, place


def _wait_and_sum(waits: dict[Shipment, Shipments], flats: list[Tensor]) -> list[float]:
    for shipment, shipments in waits.items():
        shipments.link.select()
        shipments.wait(shipment)
    return square_sums(flats)


def _sum_on_arrival(shipment: Shipment) -> None:
    if gradients := [gradient for ref in shipment.to_sum if (gradient := ref())]:
        _sum_later(gradients)


def square_sums_of(gradients: Sequence[HostGradient]) -> list[float]:
    """Those that the worker has not been given yet go to it now, together."""
    for gradient in gradients:
        gradient.sum_was_wanted = True
        gradient._shipments.send_off(gradient._brought_by[-1:])
    if missing := [gradient for gradient in dict.fromkeys(gradients) if gradient._sum is None]:
        _sum_later(missing)
    return [future.result()[place] for future, place in filter(None, (g._sum for g in gradients))]
