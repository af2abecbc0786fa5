"""One gradient's sum of squares, with the bits that a step's own norm gives it."""

import threading
from functools import lru_cache

import torch
from torch import Tensor

from hoststep._backends import Passes, Row, Table, make_table, requested_target
from hoststep._kernels import square_sum_kernel

_LOCK = threading.Lock()


@lru_cache(maxsize=256)
def _table(dtype: torch.dtype, elements: int, target: str) -> Table:
    return make_table([Row(square_sum_kernel(dtype), elements, None, 0, 0, 0)], torch.device("cpu"))


def square_sum(flat: Tensor) -> float:
    """`flat` is contiguous, and lies in memory that offload owns."""
    reals = torch.view_as_real(flat) if flat.is_complex() else flat
    with _LOCK:
        table = _table(reals.dtype, reals.numel(), requested_target())
        table.bind([reals.data_ptr()])
        table.run([[1.0] * len(square_sum_kernel(reals.dtype).scalars)], Passes.BOTH)
        return table.read_sums()[0]
