"""A kernel: the buffers of one tensor, and what to compute from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from hoststep._ir.value import F32, F64, I32, Value, reachable

BLOCK = 128
"""Elements that share a block_max, and one entry of a per-block buffer."""


@dataclass(frozen=True)
class Buffer:
    """An array that a kernel reads or writes.

    float32 and float64 load as themselves. Integers load as I32, and 16-bit floats as their
    unsigned bits. A narrow store keeps the low bits.
    """

    name: str
    dtype: torch.dtype
    per_block: bool = False
    streaming: bool = False
    """Written and not soon read, so stores may bypass the cache. Dense and 64-byte aligned."""

    def load(self) -> Value:
        value_type = {torch.float32: F32, torch.float64: F64}.get(self.dtype, I32)
        return Value("load", value_type, attr=self)

    def length(self, elements: int) -> int:
        return -(-elements // BLOCK) if self.per_block else elements


class Kernel:
    """Runs in up to two passes over a tensor: a read-only one for `sums`, then one for `stores`.

    Every load sees the buffer as it was before the kernel ran. A per-block buffer takes only
    values that are the same throughout a block.
    """

    def __init__(
        self,
        name: str,
        buffers: Sequence[Buffer],
        stores: Mapping[Buffer, Value],
        results: Sequence[Value] = (),
    ) -> None:
        """`results` are tensor sums that the caller wants, beyond those that the stores use."""
        self.name = name
        self.buffers = tuple(buffers)
        self.stores = dict(stores)
        roots = [*results, *stores.values()]
        self.sums = reachable(roots, "tensor_sum")
        self.maxima = reachable(roots, "block_max")
        self.scalars: tuple[str | Value, ...] = tuple(
            dict.fromkeys(value.attr for value in reachable(roots, "scalar"))
        )
        for buffer, value in stores.items():
            if buffer.load().type is not value.type:
                raise TypeError(f"{buffer.name} cannot store a value of type {value.type.value}")

    def __repr__(self) -> str:
        return f"Kernel({self.name})"
