"""Splits a two-pass kernel so that its second pass does not repeat the first.

The first pass stores all that does not wait for the sums, and leaves the one value that the rest
needs in a scratch area, which stays in the cache. The results are the same bits.
"""

import copy
from functools import cache

from hoststep._ir import BOOL, F64, Buffer, Kernel, Value, reachable, rewriter
from hoststep._ir.interpreter import DTYPES

MOST_CHUNKS = 512
"""Of one tensor. A larger one leaves the cache anyway, and computes its first pass twice."""

CARRY = "carry"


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

    def carry(value: Value) -> Value | None:
        if value.op == "tensor_sum":
            return Value("finished_sum", F64, attr=value)
        if reachable([value], "tensor_sum"):
            return None
        if any(load.attr in early for load in reachable([value], "load")):
            return carried.setdefault(value, Buffer(CARRY, DTYPES[value.type])).load()
        return value

    rewrite = rewriter(carry)
    late = {b: rewrite(value) for b, value in kernel.stores.items() if b not in early}
    if [value.type is BOOL for value in carried] != [False]:  # No buffer loads as a condition.
        return None
    ((value, buffer),) = carried.items()
    return _with_stores(kernel, early | {buffer: value}), _with_stores(kernel, late)
