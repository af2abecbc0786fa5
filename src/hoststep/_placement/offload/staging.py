"""Copies one bucket between device and host, through a staging tensor on the device.

The checksum is taken of the staging tensor. So it describes exactly the bytes that were copied,
even if the bucket's tensors are being written at the time.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hoststep._placement.offload import buckets
from hoststep._placement.offload.arena import Memory
from hoststep._placement.offload.buckets import Segment

Parts = Sequence[tuple[Segment, Tensor | None]]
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
    """Matching views of a staging tensor and of the tensors that are present."""
    staged, own, offset = [], [], 0
    for (_, layout, start, stop), tensor in parts:
        if tensor is None:
            offset += stop - start
        elif stop - start == layout.shape.numel():
            staged.append(values.as_strided(layout.shape, layout.strides, offset))
            own.append(tensor)
            offset += stop - start
        else:
            for view in _views(tensor.detach().permute(layout.order), start, stop):
                staged.append(values[offset : offset + view.numel()].view(view.shape))
                own.append(view)
                offset += view.numel()
    return staged, own


def _rows(size: int) -> int:
    return max(1, -(-size // _ROW_BYTES))


def _first(count: int, tensor: Tensor) -> Tensor:
    return tensor if count >= tensor.shape[0] else tensor[:count]


class Staging:
    """Each method only queues work on the current stream, if the host's memory is pinned."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        most_rows = _rows(buckets.BUCKET_ELEMENTS * torch.complex128.itemsize)
        odd = torch.empty(_ROW_WORDS + most_rows, dtype=torch.int64, device="cpu")
        odd.random_(generator=torch.Generator("cpu").manual_seed(0)).bitwise_or_(1)
        # A blocking copy, so every stream may read these.
        self._of_columns, self._of_rows = odd.to(device).split([_ROW_WORDS, most_rows])
        # This many rows' 64-bit products take the memory of a bucket of 16-bit values.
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
        words, values = self._room_for(host.tensor, any(part[1] is None for part in parts))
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

    def snapshot(self, segment: Segment, grad: Tensor) -> Tensor:
        """A copy on the device of a segment of `grad`, laid out as it is on the host."""
        _, layout, start, stop = segment
        grad = grad.detach() if grad.requires_grad else grad
        whole = stop - start == grad.numel()
        if whole and grad.stride() == layout.strides:
            return grad.clone()
        values = torch.empty(stop - start, dtype=grad.dtype, device=self._device)
        torch._foreach_copy_(*_pair(values, [(segment, grad)]))
        return values.as_strided(layout.shape, layout.strides) if whole else values

    def add_host(self, copies: Sequence[tuple[Tensor, Memory]]) -> None:
        """Adds on the device, so that the sum has the bits that autograd would give it."""
        for snapshot, (host, pinned) in copies:
            earlier = self._room_for(host, zeroed=False)[1].as_strided(host.shape, host.stride())
            torch.add(earlier.copy_(host, non_blocking=pinned), snapshot, out=snapshot)

    def download(self, copies: Sequence[tuple[Tensor, Memory]]) -> None:
        snapshots, hosts = zip(*copies, strict=True)
        pinned = all(host.pinned for host in hosts if host.tensor.numel())
        torch._foreach_copy_([host.tensor for host in hosts], snapshots, non_blocking=pinned)
