"""A released gradient's values, from its first arrival until nothing refers to it."""

import weakref
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from hoststep._placement.offload import buckets
from hoststep._placement.offload.arena import Memory
from hoststep._placement.offload.buckets import Form, Segment
from hoststep._placement.offload.shipments import Shipment, Shipments
from hoststep._placement.offload.square_sum import square_sum
from hoststep._placement.offload.worker import Worker


def _sum_on_arrival(shipments: Shipments, last: Shipment, flat: Tensor) -> float:
    shipments.link.select()
    shipments.wait(last)
    return square_sum(flat)


class HostGradient:
    """Every write comes through here. So the host's values are trusted, with no checksum."""

    def __init__(self, form: Form, memory: Memory, shipments: Shipments) -> None:
        """`memory` is flat. It holds nothing until `receive` is called."""
        self.form, self.link = form, shipments.link
        self._memory, self._shipments = memory, shipments
        self._brought_by: list[Shipment] = []
        """For each piece. The pieces of a large tensor are its buckets."""
        self._sum: Future[float] | None = None

    def receive(self, grad: Tensor, add: bool) -> None:
        """Queues `grad`, which fits the form, to replace the values or to be added to them."""
        if self.link.is_capturing():
            raise RuntimeError("release_grads=True cannot be captured in a graph; turn one off")
        flat, pinned = self._memory
        size, shipments = buckets.BUCKET_ELEMENTS, self._shipments
        with shipments.lock:
            self.note_write()
            self._brought_by = [
                shipments.load(
                    Segment(0, start, min(start + size, len(flat))),
                    self.form,
                    grad,
                    Memory(flat[start : start + size], pinned),
                    self._brought_by[start // size] if add else None,
                )
                for start in range(0, max(len(flat), 1), size)
            ]
            shipments.dispatch_soon()

    def wait_for(self, start: int) -> None:
        """Until the piece that begins at element `start` is on the host."""
        self._shipments.wait(self._brought_by[start // buckets.BUCKET_ELEMENTS])

    def flat(self) -> Tensor:
        """The values, once they have arrived. Whoever writes them calls `note_write` first."""
        self._shipments.wait(self._brought_by[-1])
        return self._memory.tensor

    def note_write(self) -> None:
        if self._sum is not None:
            self._sum.cancel()
            self._sum = None

    @torch.inference_mode(False)
    def move_out(self) -> None:
        """Takes memory of its own, because a newer gradient is about to arrive in the old."""
        self.note_write()
        self._memory = Memory(self.flat().clone(), pinned=False)

    def sum_on_arrival(self, worker: Worker) -> None:
        """Has the worker take the sum of squares, so that a norm finds it ready."""
        with self._shipments.lock:
            last, alive = self._brought_by[-1], weakref.ref(self)

            def start() -> None:
                if (gradient := alive()) and gradient._brought_by[-1] is last:
                    job = partial(_sum_on_arrival, gradient._shipments, last, gradient._memory[0])
                    gradient._sum = worker.submit(job)

            if last.arrival is None:
                last.on_departure.append(start)
            else:
                start()

    def square_sum(self) -> float:
        flat = self.flat()
        if self._sum is None:
            total = square_sum(flat)
            self._sum = Future()
            self._sum.set_result(total)
        return self._sum.result()
