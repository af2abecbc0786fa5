"""Host copies of weights and gradients, and the buckets that keep them current."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hoststep._placement.offload import buckets, device
from hoststep._placement.offload.arena import Arena, Memory
from hoststep._placement.offload.buckets import Form, Segment, Unit
from hoststep._placement.offload.crossing import Crossing, Parts


def _present(parts: Parts) -> list[Tensor]:
    return [tensor for _, _, tensor in parts if tensor is not None]


class Copy:
    """A bucket's weights, or its gradients, on the host."""

    def __init__(self, link: device.Device, crossing: Crossing, host: Memory, sums: Memory) -> None:
        self._link, self._crossing, self._host = link, crossing, host
        self._of_host, self._of_device = (Memory(total, sums.pinned) for total in sums.tensor)
        self.filled = False
        """Whether the host holds, or will hold, the values that its checksum describes."""
        self._arrival: device.Event | None = None
        self._inspection: device.Event | None = None
        self._handed_over: Future[None] | None = None

    def by_courier(self, method: Callable[..., None], *arguments: Any) -> None:
        """Has the courier call one of the methods below that queue work."""
        self._handed_over = self._link.courier.hand_over(partial(method, *arguments))

    def _await_courier(self) -> None:
        if self._handed_over is not None:
            self._handed_over.result()

    def download(self, parts: Parts) -> None:
        """The caller has made the download stream wait for whatever writes the tensors."""
        link = self._link
        self.filled = False
        work = partial(self._crossing.read, parts, self._host, self._of_host, copy=True)
        link.submit(link.download, work, _present(parts))
        self._arrival = link.mark(link.download)
        self.filled = True

    def wait(self) -> None:
        """Until the last download is on the host."""
        self._await_courier()
        if self._arrival is not None:
            self._arrival.synchronize()

    def upload(self, parts: Parts) -> None:
        work = partial(self._crossing.write, parts, self._host, self._of_host)
        self._link.submit(self._link.upload, work, _present(parts))
        self.filled = True

    def inspect(self, parts: Parts, stream: Any) -> None:
        """Queues a checksum of what the device holds now. `stream` is the compute stream."""
        work = partial(self._crossing.read, parts, self._host, self._of_device, copy=False)
        self._link.submit(stream, work)
        self._inspection = self._link.mark(stream)

    def has_verdict(self) -> bool:
        """Whether `is_current` would not wait."""
        if self._handed_over is not None and not self._handed_over.done():
            return False
        return all(event is None or event.query() for event in (self._inspection, self._arrival))

    def is_current(self) -> bool:
        """Whether the host holds what `inspect` found."""
        self._await_courier()
        assert self._inspection is not None
        self._inspection.synchronize()
        self.wait()
        return self._of_host.tensor.item() == self._of_device.tensor.item()


@dataclass
class Bucket:
    number: int
    segments: list[Segment]
    weights: Copy
    grads: Copy


@dataclass(eq=False)
class Train:
    """The buckets of one `Unit`. They hold the same tensors, and so travel together."""

    link: device.Device
    tensors: list[int]
    buckets: list[Bucket]


class Mirrors:
    """It only grows, as parameters get their first gradient. Tensors go by their number here."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self.crossings: dict[torch.device, Crossing] = {}
        self._bucket_count = 0
        self.links: dict[torch.device, device.Device] = {}
        self.params: list[Tensor] = []
        self.numbers: dict[int, int] = {}
        """By the parameter's id."""
        self.forms: list[Form] = []
        self.weights: dict[int, Tensor] = {}
        self.grads: dict[int, Tensor] = {}
        self.grad_memory: dict[int, Memory] = {}
        """The same as `grads`, flat."""
        self.trains: list[Train] = []
        self.train_of: dict[int, Train] = {}

    def parts(self, bucket: Bucket, find: Callable[[int], Tensor | None]) -> Parts:
        return [(s, self.forms[s.tensor], find(s.tensor)) for s in bucket.segments]

    def distrust_gradients(self) -> None:
        for train in self.trains:
            for bucket in train.buckets:
                bucket.grads.filled = False

    @torch.inference_mode(False)
    def add(self, params: Sequence[Tensor], forms: Sequence[Form], state_bytes: int) -> None:
        for place in {form.device for form in forms} - self.links.keys():
            link = device.Device(place)
            self.crossings[place], self.links[place] = Crossing(link.place), link
        every_form = [*self.forms, *forms]
        units = buckets.divide(every_form, first=len(self.forms))
        divided = [buckets.segments_of(unit, every_form) for unit in units]
        sizes = [
            size
            for unit, segment_lists in zip(units, divided, strict=True)
            for size in (
                unit.elements * unit.form.weight_dtype.itemsize,
                unit.elements * unit.form.grad_dtype.itemsize,
                len(segment_lists) * 4 * torch.int64.itemsize,
            )
        ]
        pin = any(link.pins for link in self.links.values())
        memory = self._arena.allocate(sizes, pin, state_bytes)
        self.params += params
        self.forms = every_form
        for index, (unit, segment_lists) in enumerate(zip(units, divided, strict=True)):
            self._add_train(unit, segment_lists, *memory[3 * index : 3 * index + 3])
        self.numbers = {id(param): number for number, param in enumerate(self.params)}

    def _add_train(
        self, unit: Unit, divided: list[list[Segment]], weights: Memory, grads: Memory, sums: Memory
    ) -> None:
        link, crossing = self.links[unit.form.device], self.crossings[unit.form.device]
        lengths = [sum(stop - start for _, start, stop in segments) for segments in divided]
        pairs = iter(sums.tensor.view(torch.int64).view(-1, 2))

        def copies(memory: Memory, dtype: torch.dtype, mirrors: dict[int, Tensor]) -> list[Copy]:
            flat = memory.tensor.view(dtype)
            pieces = flat.split([self.forms[tensor].shape.numel() for tensor in unit.tensors])
            for tensor, piece in zip(unit.tensors, pieces, strict=True):
                form = self.forms[tensor]
                mirrors[tensor] = piece.as_strided(form.shape, form.strides)
            return [
                Copy(link, crossing, Memory(host, memory.pinned), Memory(next(pairs), sums.pinned))
                for host in flat.split(lengths)
            ]

        first, self._bucket_count = self._bucket_count, self._bucket_count + len(divided)
        members = map(
            Bucket,
            range(first, self._bucket_count),
            divided,
            copies(weights, unit.form.weight_dtype, self.weights),
            copies(grads, unit.form.grad_dtype, self.grads),
        )
        for tensor in unit.tensors:
            mirror = self.grads[tensor]
            self.grad_memory[tensor] = Memory(
                mirror.as_strided([mirror.numel()], [1]), grads.pinned
            )
        self.trains.append(Train(link, unit.tensors, list(members)))
        self.train_of |= dict.fromkeys(unit.tensors, self.trains[-1])
