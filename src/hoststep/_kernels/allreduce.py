"""The kernels of an allreduce."""

import operator
from functools import cache, reduce

import torch

from hoststep._formats import Nearest
from hoststep._ir import I32, Buffer, Kernel, constant


@cache
def allreduce_kernel(dtype: torch.dtype, ranks: int, average: bool) -> Kernel:
    """Adds in rank order, in at least fp32, and rounds once.

    Its buffers are each rank's term, then the total, which may be one of the terms.
    """
    stored = Nearest(dtype)
    names = [f"rank {rank}" for rank in range(ranks)]
    total = reduce(operator.add, map(stored.read, names))
    stores = stored.write("total", total / ranks if average else total, noise=constant(0, I32))
    terms = [buffer for name in names for buffer in stored.buffers(name)]
    return Kernel(f"{'mean' if average else 'sum'} of {ranks} {dtype}", [*terms, *stores], stores)


@cache
def staging_kernel(streaming: bool) -> Kernel:
    """Copies 32-bit words to where other ranks will read them."""
    source, slot = Buffer("source", torch.int32), Buffer("slot", torch.int32, streaming=streaming)
    return Kernel("staging", [source, slot], {slot: source.load()})
