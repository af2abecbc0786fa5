"""Carries released gradients to the host, within a fixed amount of the device's memory.

A gradient is copied piece by piece on the stream that made it. So it can be freed, or written, at
once. The copies cross in shipments. When too many are under way, that stream waits for the oldest.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hoststep._placement.offload import buckets, device
from hoststep._placement.offload.arena import Memory
from hoststep._placement.offload.buckets import Form, Segment
from hoststep._placement.offload.crossing import Crossing

_WINDOW_BUCKETS = 12
"""At one byte an element. The copies under way take no more of the device's memory."""


class _Piece(NamedTuple):
    snapshot: Tensor
    host: Memory
    added_to: "Shipment | None"
    """What brought the values that the host holds, if they are to be kept."""


@dataclass(eq=False)
class Shipment:
    stream: Any
    """Its snapshots' memory belongs to this one."""
    pieces: list[_Piece] = field(default_factory=list)
    size: int = 0
    arrival: device.Event | None = None
    """None until it has left."""
    to_sum: list[Any] = field(default_factory=list)
    """Weak references to the gradients that it completes, for `on_departure`."""
    on_departure: Callable[["Shipment"], None] | None = None


class Shipments:
    """Those of one device. Any thread may call."""

    def __init__(self, link: device.Device, crossing: Crossing) -> None:
        self.link, self._crossing = link, crossing
        self.lock = threading.RLock()
        self._filling: Shipment | None = None
        self._under_way: deque[Shipment] = deque()
        self._size = 0
        self._backward = -1
        weakref.finalize(self, _hold_for_all, link, self._under_way).atexit = False

    def load(
        self, segment: Segment, form: Form, grad: Tensor, host: Memory, added_to: Shipment | None
    ) -> Shipment:
        """Takes a segment of `grad`. The caller holds the lock, and ends with `dispatch_soon`.

        `added_to` has left.
        """
        stream, size = self.link.compute(), host.tensor.nbytes
        if (shipment := self._filling) and (
            shipment.stream != stream or shipment.size + size > 2 * buckets.BUCKET_ELEMENTS
        ):
            self.dispatch()
        while self._under_way and self._size + size > _WINDOW_BUCKETS * buckets.BUCKET_ELEMENTS:
            self._drop_oldest()
        snapshot = self._crossing.snapshot(segment, form, grad)
        shipment = self._filling = self._filling or Shipment(stream)
        shipment.pieces.append(_Piece(snapshot, host, added_to))
        shipment.size += size
        self._size += size
        return shipment

    def dispatch_soon(self) -> None:
        """Small gradients wait for others, until backward ends: a shipment takes a dozen calls."""
        backward = torch._C._current_graph_task_id()
        if backward == -1 or (self._filling and self._filling.size >= buckets.BUCKET_ELEMENTS):
            self.dispatch()
        elif backward != self._backward:
            self._backward = backward
            torch.autograd.Variable._execution_engine.queue_callback(self.dispatch)

    def dispatch(self) -> None:
        with self.lock:
            if (shipment := self._filling) is None:
                return
            link, last_writer = self.link, shipment.stream
            if sums := [piece for piece in shipment.pieces if piece.added_to]:
                link.order(link.upload, shipment.stream)
                for earlier in dict.fromkeys(piece.added_to for piece in sums):
                    link.hold(link.upload, earlier and earlier.arrival)
                link.submit(link.upload, partial(_each, self._crossing.add_host, sums))
                last_writer = link.upload
            link.order(link.download, last_writer)
            link.submit(link.download, partial(_each, self._crossing.land, shipment.pieces))
            shipment.arrival = link.mark(link.download)
            self._filling = None
            self._under_way.append(shipment)
            if shipment.on_departure:
                shipment.on_departure(shipment)

    def send_off(self, shipments: Sequence[Shipment]) -> None:
        """Sees to it that these have left."""
        if self._filling in shipments:
            self.dispatch()

    def wait(self, shipment: Shipment) -> None:
        """Until it is on the host."""
        self.send_off([shipment])
        assert shipment.arrival is not None
        shipment.arrival.synchronize()

    def _drop_oldest(self) -> None:
        # With record_stream, the allocator would take new memory for as long as the bus lags.
        shipment = self._under_way[0]
        self.link.hold(shipment.stream, shipment.arrival)
        self._size -= self._under_way.popleft().size
        shipment.pieces.clear()

    def drop_all(self) -> None:
        """Gives the snapshots' memory back to the model."""
        with self.lock:
            self.dispatch()
            while self._under_way:
                self._drop_oldest()


def _hold_for_all(link: device.Device, under_way: Sequence[Shipment]) -> None:
    for shipment in under_way:
        link.hold(shipment.stream, shipment.arrival)


def _each(move: Callable[[Tensor, Memory], None], pieces: list[_Piece]) -> None:
    for piece in pieces:
        move(piece.snapshot, piece.host)
