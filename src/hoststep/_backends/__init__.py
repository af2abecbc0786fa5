"""Turns kernels into machine code and runs them. The only importers of llvmlite and dpctl."""

from array import array
from collections.abc import Sequence

from hoststep._backends.cpu.driver import Work
from hoststep._backends.cpu.formulas import Formulas
from hoststep._backends.cpu.launch import launch_listed, sparing_a_core
from hoststep._backends.cpu.targets import requested_target
from hoststep._backends.row import Numbers, Row, runs_on_sycl
from hoststep._backends.strides import Strides
from hoststep._backends.sycl import launch as sycl
from hoststep._backends.words import start_of

__all__ = [
    "DEVICE_TYPES",
    "Formulas",
    "Numbers",
    "Row",
    "Strides",
    "Work",
    "launch",
    "launch_listed",
    "requested_target",
    "runs_on_sycl",
    "sparing_a_core",
]

DEVICE_TYPES = ("cpu", "xpu")


def launch(rows: Sequence[Row], work: int, factors: tuple[float, float] = (1.0, 1.0)) -> int:
    """Does `work` on rows that share no memory. `factors` are the formulas' FACTORS.

    If a row's formulas find a fault, nothing is written, and the result is its index plus one.
    """
    listed = array("Q", [row.address for row in rows])
    devices = {row.sycl_device for row in rows} - {None}
    if not devices:
        return launch_listed(start_of(listed), len(listed), work, *factors)
    # The CPU's driver finds no passes in a SYCL row, and does the rest of its work.
    if faulty := launch_listed(start_of(listed), len(listed), work & ~Work.CELLS, *factors):
        return faulty
    for device in filter(None, devices) if work & Work.PASSES else ():
        sycl.launch([row for row in rows if row.sycl_device == device], work, device)
    return launch_listed(start_of(listed), len(listed), work & Work.CELLS, *factors)
