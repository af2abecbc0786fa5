"""Moves one bucket between device and host, and takes its checksum on the device.

A bucket crosses through a snapshot on the device. So its checksum describes exactly the bytes
that crossed, even if the tensors are being written at the time. A released gradient crosses through
a snapshot too, and needs no checksum.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hoststep._placement.offload import buckets
from hoststep._placement.offload.arena import Memory
from hoststep._placement.offload.buckets import Form, Segment

Parts = Sequence[tuple[Segment, Form, Tensor | None]]
"""A bucket's segments, each with its tensor on the device. An absent one counts as zeros."""

_ROW_WORDS = 1024
_ROW_BYTES = 4 * _ROW_WORDS


def _views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that cover elements `start` to `stop`, counted row by row, without a copy."""
    if start >= stop:
        return
    if tensor.is_contiguous() or tensor.dim() == 1:
        yield tensor.reshape(-1)[start:stop]
        return
    row = math.prod(tensor.shape[1:])
    first, last = start // row, stop // row
    if start % row:
        yield from _views(tensor[first], start % row, min(row, stop - first * row))
        first += 1
    if first < last:
        yield tensor[first:last]
    if first <= last and stop % row:
        yield from _views(tensor[last], 0, stop % row)


def _pair(values: Tensor, parts: Parts) -> tuple[list[Tensor], list[Tensor]]:
    """Matching views of a snapshot and of the tensors that are present."""
    staged, own, offset = [], [], 0
    for (_, start, stop), form, tensor in parts:
        if tensor is None:
            offset += stop - start
        elif stop - start == form.shape.numel():
            staged.append(values.as_strided(form.shape, form.strides, offset))
            own.append(tensor)
            offset += stop - start
        else:
            for view in _views(tensor.detach().permute(form.order), start, stop):
                staged.append(values[offset : offset + view.numel()].view(view.shape))
                own.append(view)
                offset += view.numel()
    return staged, own


def _rows(size: int) -> int:
    return max(1, -(-size // _ROW_BYTES))


def _first(count: int, tensor: Tensor) -> Tensor:
    return tensor if count >= tensor.shape[0] else tensor[:count]


class Crossing:
    """Each method only queues work on the current stream, if the host's memory is pinned."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        most_rows = _rows(buckets.BUCKET_ELEMENTS * torch.complex128.itemsize)
        odd = torch.empty(_ROW_WORDS + most_rows, dtype=torch.int64, device="cpu")
        odd.random_(generator=torch.Generator("cpu").manual_seed(0)).bitwise_or_(1)
        # A blocking copy, so every stream may read these.
        self._of_columns, self._of_rows = odd.to(device).split([_ROW_WORDS, most_rows])
        # Their 64-bit products are as large as a bucket of 16-bit values.
        self._rows_at_once = _rows(buckets.BUCKET_ELEMENTS)

    def _room(self, rows: int, most_rows: int, dtype: torch.dtype) -> Tensor:
        """Always as large as it can get, or torch would cache a block for each size."""
        return _first(rows, torch.empty(most_rows, _ROW_WORDS, dtype=dtype, device=self._device))

    def _room_for(self, host: Tensor, zeroed: bool) -> tuple[Tensor, Tensor]:
        """Room for `host` on the device: as whole rows of 32-bit words, and as its values."""
        words = self._room(
            _rows(host.nbytes), _rows(buckets.BUCKET_ELEMENTS * host.itemsize), torch.int32
        )
        if zeroed or host.nbytes < words.nbytes:
            words[0 if zeroed else -1 :].zero_()
        return words, _first(host.numel(), words.view(-1).view(host.dtype))

    def _checksum(self, words: Tensor, result: Memory) -> None:
        """A random linear hash. A plain sum would miss a permutation, and many changes of sign.

        Words are half as wide as the sum, or two changes of their top bit would always cancel.
        """
        rows, at_once = words.shape[0], self._rows_at_once
        sums = torch.empty(rows, dtype=torch.int64, device=self._device)
        room = self._room(rows, at_once, torch.int64)
        for piece, part in zip(words.split(at_once), sums.split(at_once), strict=True):
            products = _first(piece.shape[0], room)
            torch.sum(torch.mul(piece, self._of_columns, out=products), 1, out=part)
        total = sums.mul_(self._of_rows[:rows]).sum()
        result.tensor.copy_(total, non_blocking=result.pinned)

    def read(self, parts: Parts, host: Memory, checksum: Memory, copy: bool) -> None:
        """Takes the tensors' checksum, and with `copy` their values."""
        words, values = self._room_for(host.tensor, any(part[2] is None for part in parts))
        staged, own = _pair(values, parts)
        if staged:
            torch._foreach_copy_(staged, own)
        if copy:
            host.tensor.copy_(values, non_blocking=host.pinned)
        self._checksum(words, checksum)

    def write(self, parts: Parts, host: Memory, checksum: Memory) -> None:
        """Writes `host` into the tensors that are present, and takes its checksum."""
        words, values = self._room_for(host.tensor, zeroed=False)
        values.copy_(host.tensor, non_blocking=host.pinned)
        staged, own = _pair(values, parts)
        if staged:
            torch._foreach_copy_(own, staged)
        self._checksum(words, checksum)

    def snapshot(self, segment: Segment, form: Form, grad: Tensor) -> Tensor:
        """A copy on the device of a part of `grad`, in the order of the host's memory."""
        if segment.stop - segment.start == grad.numel() and grad.stride() == form.strides:
            return grad.clone().as_strided((segment.stop,), (1,))
        values = torch.empty(segment.stop - segment.start, dtype=grad.dtype, device=self._device)
        for staged, own in zip(*_pair(values, [(segment, form, grad)]), strict=True):
            staged.copy_(own)
        return values

    def add_host(self, snapshot: Tensor, host: Memory) -> None:
        """Adds on the device, so that the sum has the bits that autograd would give it."""
        earlier = self._room_for(host.tensor, zeroed=False)[1]
        earlier.copy_(host.tensor, non_blocking=host.pinned)
        torch.add(earlier, snapshot, out=snapshot)

    def land(self, snapshot: Tensor, host: Memory) -> None:
        host.tensor.copy_(snapshot, non_blocking=host.pinned)
