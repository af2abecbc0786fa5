"""Gradients' sums of squares, with the bits that a step's own norm gives them."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from hoststep._backends import Row, Work, launch, requested_target, sparing_a_core
from hoststep._kernels import square_sum_kernel


@lru_cache(maxsize=4096)
def _row(address: int, dtype: torch.dtype, elements: int, target: str) -> Row:
    reals = elements * (2 if dtype.is_complex else 1)
    row = Row(square_sum_kernel(dtype.to_real()), reals, None, torch.device("cpu"))
    row.addresses[0] = address
    if row.scalars:
        row.scalars[0] = 1.0
    return row


@sparing_a_core()
def square_sums(flats: Sequence[Tensor]) -> list[float]:
    """Each is contiguous, in memory that offload owns, and summed by one thread at a time."""
    target = requested_target()
    rows = [_row(flat.data_ptr(), flat.dtype, flat.numel(), target) for flat in flats]
    launch([row for row in rows if row.elements], Work.SUMS)
    return [row.sums[0] for row in rows]
