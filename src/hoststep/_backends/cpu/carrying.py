"""Splits a kernel so that its second sweep does not repeat the first.

The first sweep stores all that does not wait for the sums, and leaves the one value that the rest
needs in a scratch area, which stays in the cache. The results are the same bits.
"""

import copy
from collections.abc import Callable
from functools import cache

from hoststep._ir import BOOL, F64, TENSOR_REDUCTIONS, Buffer, Kernel, Value, rewriter, walk
from hoststep._ir.interpreter import DTYPES

MOST_CHUNKS = 512
"""Of one tensor. A larger one leaves the cache anyway, and computes its first sweep twice."""

CARRY = "carry"


def _with_stores(kernel: Kernel, stores: dict[Buffer, Value]) -> Kernel:
    """Keeps the order of buffers, scalars and reductions."""
    variant = copy.copy(kernel)
    variant.stores = stores
    return variant


def _dependents(kernel: Kernel, is_source: Callable[[Value], bool]) -> set[Value]:
    """Those of the stores' values that are a source, or are computed from one."""
    found: set[Value] = set()
    for value in walk(kernel.stores.values()):
        if is_source(value) or not found.isdisjoint(value.args):
            found.add(value)
    return found


@cache
def split(kernel: Kernel) -> tuple[Kernel, Kernel] | None:
    """The kernels of the two sweeps, if this one can be split."""
    if not kernel.stores_wait or kernel.maxima or any(b.per_block for b in kernel.stores):
        return None
    waiting = _dependents(kernel, lambda value: value.op in TENSOR_REDUCTIONS)
    early = {buffer: value for buffer, value in kernel.stores.items() if value not in waiting}
    overwritten = _dependents(kernel, lambda value: value.op == "load" and value.attr in early)
    carried: dict[Value, Buffer] = {}

    def carry(value: Value) -> Value | None:
        if value.op in TENSOR_REDUCTIONS:
            return Value("finished_sum", F64, attr=value)
        if value in waiting:
            return None
        if value in overwritten:
            return carried.setdefault(value, Buffer(CARRY, DTYPES[value.type])).load()
        return value

    rewrite = rewriter(carry)
    late = {b: rewrite(value) for b, value in kernel.stores.items() if b not in early}
    if [value.type is BOOL for value in carried] != [False]:  # No buffer loads as a condition.
        return None
    ((value, buffer),) = carried.items()
    return _with_stores(kernel, early | {buffer: value}), _with_stores(kernel, late)
