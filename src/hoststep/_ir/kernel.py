"""A kernel: the buffers of one tensor, and what to compute from them.

Every back end adds in the same order, so sums have the same bits everywhere:

- A tensor_sum takes chunks of CHUNK elements. In a chunk, element i of the whole groups of
  SUM_LANES goes to lane i % SUM_LANES, and what is left over to one more accumulator. The lanes
  are added to that in order, and the chunks' sums one after another.
- A line_sum along "width" is the tensor_sum of each line alone.
- A line_sum along "height" goes down bands of BAND lines, then adds the bands one after another.

Each accumulator starts from 0.0.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from hoststep._ir.value import (
    BOOL,
    F32,
    F64,
    I32,
    LINE_REDUCTIONS,
    TENSOR_REDUCTIONS,
    Value,
    reachable,
    walk,
)

BLOCK = 128
"""Elements that share a block_max, and one entry of a per-block buffer."""
CHUNK = 8192
SUM_LANES = 16
BAND = 256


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
    uniform: bool = False
    """Holds one value, which every element loads. It is never stored to."""

    def load(self) -> Value:
        value_type = {torch.float32: F32, torch.float64: F64}.get(self.dtype, I32)
        return Value("load", value_type, attr=self)

    def length(self, elements: int) -> int:
        if self.uniform:
            return 1
        return -(-elements // BLOCK) if self.per_block else elements


class Kernel:
    """Takes its reductions, then makes its stores, which may use the tensor's reductions.

    Every load sees the buffer as it was before the kernel ran. Two buffers may be the same memory
    only if what is stored to one is computed from the other. A per-block buffer takes only values
    that are the same throughout a block.
    """

    def __init__(
        self,
        name: str,
        buffers: Sequence[Buffer],
        stores: Mapping[Buffer, Value],
        results: Mapping[Buffer, Value] | None = None,
        *,
        gate: Value | None = None,
        scalars: Sequence[str | Value] | None = None,
    ) -> None:
        """`results` are dense float64 buffers, and the reduction that each one gets.

        While `gate`, a condition on uniform loads and scalars, is false, only results are written.
        `scalars` gives their order, and may list more than are used, so that rows can share them.
        """
        self.name = name
        self.buffers = tuple(buffers)
        self.stores = dict(stores)
        self.results = dict(results or {})
        self.gate = gate
        roots = [*self.results.values(), *stores.values(), *([] if gate is None else [gate])]
        values = list(walk(roots))
        self.reductions = tuple(v for v in values if v.op in TENSOR_REDUCTIONS + LINE_REDUCTIONS)
        self.by_line = any(value.op in LINE_REDUCTIONS for value in self.reductions)
        self.stores_wait = bool(self.reductions and reachable(stores.values(), *TENSOR_REDUCTIONS))
        """Whether a store uses a reduction, so that the tensor is swept twice."""
        self.maxima = tuple(value for value in values if value.op == "block_max")
        self.loaded = frozenset(value.attr for value in values if value.op == "load")
        self.walked = tuple(
            buffer
            for buffer in self.buffers
            if (buffer in self.loaded or buffer in stores)
            and not (buffer.uniform or buffer.per_block)
        )
        """The buffers in use that have a value for each element. Only they can have strides."""
        used = dict.fromkeys(value.attr for value in values if value.op == "scalar")
        self.scalars: tuple[str | Value, ...] = tuple(used if scalars is None else scalars)
        if missing := used.keys() - set(self.scalars):
            raise ValueError(f"{name} uses scalars that it does not list: {missing}")
        self._check()

    def _check(self) -> None:
        for buffer, value in self.stores.items():
            if buffer.load().type is not value.type:
                raise TypeError(f"{buffer.name} cannot store a value of type {value.type.value}")
            if buffer.uniform:
                raise ValueError(f"{buffer.name} is uniform, so it cannot be stored to")
        for buffer, value in self.results.items():
            if buffer.dtype is not torch.float64 or value not in self.reductions:
                raise TypeError(f"the result {buffer.name} must be float64, and get a reduction")
            if buffer not in self.buffers or buffer in self.loaded or buffer in self.stores:
                raise ValueError(f"the result {buffer.name} must be a buffer with no other use")
        terms = [reduction.args[0] for reduction in self.reductions]
        if reachable(terms, *TENSOR_REDUCTIONS, *LINE_REDUCTIONS, "block_max"):
            raise ValueError(f"{self.name} has a reduction that depends on another")
        if self.by_line and (self.stores or reachable(self.reductions, *TENSOR_REDUCTIONS)):
            raise ValueError(f"{self.name} reduces by line, so it can do nothing else")
        if self.gate is not None:
            varying = reachable([self.gate], "load", "index", "block_max", *TENSOR_REDUCTIONS)
            if self.gate.type is not BOOL or any(
                value.op != "load" or not value.attr.uniform for value in varying
            ):
                raise ValueError("a gate is a condition on uniform loads and scalars")

    def __repr__(self) -> str:
        return f"Kernel({self.name})"
