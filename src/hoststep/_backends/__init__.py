"""Turns kernels into machine code and runs them. The only importers of llvmlite and dpctl."""

from array import array
from collections.abc import Sequence

import torch

from hoststep._backends.cpu.backend import CpuBackend
from hoststep._backends.cpu.formulas import Formulas
from hoststep._backends.cpu.launch import sparing_a_core, workshop
from hoststep._backends.cpu.targets import requested_target
from hoststep._backends.gpu.cuda.backend import CUDA
from hoststep._backends.gpu.sycl.backend import SYCL
from hoststep._backends.row import BACKENDS, Numbers, Row, Work, backend_for
from hoststep._backends.strides import Strides
from hoststep._backends.words import start_of

__all__ = [
    "Formulas",
    "Numbers",
    "Row",
    "Strides",
    "Work",
    "check_served",
    "follows_picks",
    "launch",
    "launch_listed",
    "requested_target",
    "sparing_a_core",
]

BACKENDS.extend((CpuBackend(), SYCL, CUDA))


def check_served(device: torch.device) -> None:
    """Raises ValueError unless a back end has kernels for the device."""
    backend_for(device)


def follows_picks(device: torch.device) -> bool:
    return backend_for(device).follows_picks


def launch(rows: Sequence[Row], work: int, grad_factor: float = 1.0) -> int:
    """Does `work` on rows of any back ends, in no order. None may use what another writes.

    If a row's formulas find a fault, nothing is written, and the result is its index plus one.
    """
    listed = array("Q", [row.address for row in rows])
    return launch_listed(start_of(listed), len(listed), work, grad_factor)


def launch_listed(listed: int, count: int, work: int, grad_factor: float = 1.0) -> int:
    """`launch`, for an array of the rows' addresses."""
    shop = workshop()
    status = shop.call(shop.address, listed, count, work, grad_factor)
    if status >= 0:
        return status
    # The driver stopped after the scalars, and gave the back ends' bits. The CPU's goes last.
    for place in reversed(range(len(BACKENDS))):
        if -status >> place & 1:
            BACKENDS[place].launch(listed, count)
    return shop.call(shop.address, listed, count, work & Work.CELLS, grad_factor)
