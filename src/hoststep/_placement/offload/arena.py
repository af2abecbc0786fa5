"""Host memory for offload's copies.

torch rounds a pinned allocation up to a power of two. So pieces share slabs of such sizes.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hoststep._placement.offload import buckets, device

SLAB_BYTES = 1 << 30
"""Drivers limit the size of one allocation, so slabs are larger only where the pieces need it."""

_ALIGNMENT = 64
_SPARE_SHARE = 0.09
"""Of the optimizer's host memory. Slabs may have this much unused, or `_SPARE_BUCKETS`."""
_SPARE_BUCKETS = 8
"""At one byte an element."""


class Memory(NamedTuple):
    """Only pinned memory may be copied without blocking: torch keeps no other alive meanwhile."""

    tensor: Tensor
    pinned: bool

    def view(self, dtype: torch.dtype) -> "Memory":
        return Memory(self.tensor.view(dtype), self.pinned)

    def split(self, lengths: int | list[int]) -> list["Memory"]:
        return [Memory(piece, self.pinned) for piece in torch.split(self.tensor, lengths)]

    def flat(self) -> "Memory":
        return Memory(self.tensor.as_strided((self.tensor.numel(),), (1,)), self.pinned)

    def shaped(self, layout: buckets.Layout) -> "Memory":
        return Memory(self.tensor.as_strided(layout.shape, layout.strides), self.pinned)


class _Packing(NamedTuple):
    new_slabs: list[int]
    room: list[int]
    """What is left of each slab, the old ones first."""
    slab_of: dict[int, int]
    """For each piece, from the largest to the smallest."""


def _pack_under(cap: int, sizes: Mapping[int, int], old_room: Sequence[int]) -> _Packing:
    """The largest piece first, in the first slab with room."""
    new_slabs, room, slab_of = [], list(old_room), {}
    remaining = sum(sizes.values())
    for piece, size in sorted(sizes.items(), key=lambda item: -item[1]):
        slab = next((slab for slab, left in enumerate(room) if size <= left), len(room))
        if slab == len(room):
            filled = min(cap, 1 << (remaining.bit_length() - 1))
            new_slabs.append(max(1 << (size - 1).bit_length(), filled))
            room.append(new_slabs[-1])
        slab_of[piece] = slab
        room[slab] -= size
        remaining -= size
    return _Packing(new_slabs, room, slab_of)


def _pack(sizes: Mapping[int, int], old_room: Sequence[int], spare: float) -> _Packing:
    """In the smallest slabs that leave at most `spare` bytes unused, if any do."""
    cap = SLAB_BYTES
    while sum((packing := _pack_under(cap, sizes, old_room)).room) > spare:
        cap *= 2
        if cap > sum(sizes.values()):
            break
    return packing


class Arena:
    def __init__(self) -> None:
        self._smallest_refused = math.inf
        self._warned = False
        self.start_afresh()

    def start_afresh(self) -> None:
        """Lets go of the slabs. Each is freed with its last piece."""
        self._unused: list[Tensor] = []
        self._allocated = 0

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"hoststep {problem}. Copies of unpinned memory do not overlap other work."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _slab(self, size: int) -> Tensor | None:
        if size < self._smallest_refused:
            try:
                return device.pinned_bytes(size)
            except RuntimeError as error:
                self._smallest_refused = size
                self._warn(f"could not pin host memory ({error})")
        return None

    def _pin(self, sizes: Sequence[int], spare: float) -> dict[int, Tensor]:
        """As many pieces as fit into slabs with `spare` bytes unused, by their index."""
        padded = {i: -(-size // _ALIGNMENT) * _ALIGNMENT for i, size in enumerate(sizes) if size}
        old_room, left_out = list(map(len, self._unused)), 0
        while sum((packing := _pack(padded, old_room, spare)).room) > spare and packing.new_slabs:
            emptiest = max(range(len(old_room), len(packing.room)), key=packing.room.__getitem__)
            left_out += padded.pop(next(i for i, s in packing.slab_of.items() if s == emptiest))
        # One refusal does not give up the other slabs: torch's cache would never free them.
        slabs = [*self._unused, *map(self._slab, packing.new_slabs)]
        if left_out:
            self._warn(
                f"left {left_out / 2**20:,.0f} MiB of the largest tensors' host copies unpinned, "
                "since torch would round them up to a power of two"
            )
        pieces = {}
        for index, slab in packing.slab_of.items():
            if (unused := slabs[slab]) is not None:
                pieces[index], slabs[slab] = unused[: sizes[index]], unused[padded[index] :]
        self._unused = [unused for unused in slabs if unused is not None]
        return pieces

    def allocate(self, sizes: Sequence[int], pin: bool, state_bytes: int) -> list[Memory]:
        """Bytes for each size. `state_bytes` is the rest of the optimizer's host memory."""
        self._allocated += sum(sizes)
        spare = max(
            _SPARE_SHARE * (self._allocated + state_bytes), _SPARE_BUCKETS * buckets.BUCKET_ELEMENTS
        )
        pinned = self._pin(sizes, spare) if pin else {}
        return [
            Memory(pinned[index], True)
            if index in pinned
            else Memory(torch.empty(size, dtype=torch.uint8, device="cpu"), False)
            for index, size in enumerate(sizes)
        ]
