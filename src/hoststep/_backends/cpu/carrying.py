"""Splits a two-pass kernel so that its second pass does not repeat the first.

The first pass stores all that does not wait for the sums, and leaves the one value that the rest
needs in a scratch area, which stays in the cache. The results are the same bits.
"""

import copy
from functools import cache

import torch

from hoststep._ir import F32, F64, Buffer, Kernel, Value, reachable

MOST_CHUNKS = 512
"""Of one tensor. A larger one leaves the cache anyway, and computes its first pass twice."""

CARRY = "carry"
_DTYPES = {F32: torch.float32, F64: torch.float64}


def _with_stores(kernel: Kernel, stores: dict[Buffer, Value]) -> Kernel:
    """Keeps the order of buffers, scalars and sums."""
    variant = copy.copy(kernel)
    variant.stores = stores
    return variant


@cache
def split(kernel: Kernel) -> tuple[Kernel, Kernel] | None:
    """The kernels of the two passes, if this one can be split."""
    if not kernel.sums or not kernel.stores or kernel.maxima:
        return None
    early = {b: v for b, v in kernel.stores.items() if not reachable([v], "tensor_sum")}
    carried: dict[Value, Buffer] = {}

    @cache
    def rewrite(value: Value) -> Value:
        if value.op == "tensor_sum":
            return Value("finished_sum", F64, attr=value)
        if reachable([value], "tensor_sum"):
            return Value(value.op, value.type, tuple(map(rewrite, value.args)), value.attr)
        if any(load.attr in early for load in reachable([value], "load")):
            return carried.setdefault(
                value, Buffer(CARRY, _DTYPES.get(value.type, torch.int32))
            ).load()
        return value

    late = {b: rewrite(value) for b, value in kernel.stores.items() if b not in early}
    if len(carried) != 1:
        return None
    ((value, buffer),) = carried.items()
    return _with_stores(kernel, early | {buffer: value}), _with_stores(kernel, late)
