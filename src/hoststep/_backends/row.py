"""A row: one kernel's work on one tensor, as every back end takes it."""

from array import array
from typing import NamedTuple

import torch

from hoststep._backends.cpu import carrying, formulas, launch, loops, strided
from hoststep._backends.cpu.driver import CHUNK, RowField
from hoststep._backends.cpu.targets import choose_target, requested_target
from hoststep._backends.strides import Strides
from hoststep._backends.sycl.launch import prepare
from hoststep._backends.words import Doubles, doubles, start_of, words
from hoststep._ir import Kernel


class Numbers(NamedTuple):
    """How a row works out its own scalars."""

    formulas: formulas.Formulas
    options: Doubles
    """Shared by the rows of a group."""
    own: Doubles


class Row:
    """Making one compiles its kernel. It checks nothing, and keeps no tensor alive.

    Its owner fills in `addresses`: the kernel's buffers, the cells, then `spare` of its own.
    `scalars` are the kernel's, or with `numbers` the formulas' results.
    """

    def __init__(
        self,
        kernel: Kernel,
        elements: int,
        strides: Strides | None,
        device: torch.device,
        *,
        ordinal: int = 0,
        first_index: int = 0,
        numbers: Numbers | None = None,
        spare: int = 0,
        apart: bool = False,
    ) -> None:
        """With `apart`, the two passes of a kernel may be launched one at a time."""
        self.kernel, self.elements, self.strides, self.numbers = kernel, elements, strides, numbers
        self.ordinal, self.first_index = ordinal, first_index
        self.sycl_device = device if runs_on_sycl(device) and kernel.buffers else None
        cells = len(numbers.formulas.cells) if numbers else 0
        chunks = -(-elements // CHUNK)
        self.addresses = words(len(kernel.buffers) + cells + spare)
        self.scalars = doubles(len(numbers.formulas.results if numbers else kernel.scalars) + cells)
        self.sums = doubles(len(kernel.sums))
        self._partial_sums = doubles(len(kernel.sums) * chunks)

        passes: dict[str, int] = {}
        self._description = None
        if self.sycl_device:
            prepare(kernel, device)
        elif kernel.buffers:
            target = choose_target(requested_target())
            together = not (apart or strides) and chunks <= carrying.MOST_CHUNKS
            split = together and carrying.split(kernel) is not None
            passes = loops.compiled(kernel, target, split)
            self._description = strides and strided.describe(kernel, strides, target)
            launch.reserve(len(kernel.buffers) if strides else 0, split)
        addresses, scalars = start_of(self.addresses), start_of(self.scalars)
        self._record = array(
            "Q",
            (  # In the order of RowField.
                passes.get("sums", 0),
                passes.get("stores", 0),
                0,
                elements,
                0,
                addresses,
                scalars,
                start_of(self._description) if self._description else 0,
                ordinal,
                first_index,
                formulas.compiled(numbers.formulas) if numbers else 0,
                start_of(numbers.options) if numbers else 0,
                start_of(numbers.own) if numbers else 0,
                addresses + 8 * len(kernel.buffers),
                cells,
                scalars + 8 * (len(self.scalars) - cells),
                start_of(self.sums),
                len(self.sums),
                start_of(self._partial_sums),
            ),
        )
        self.address = start_of(self._record)

    @property
    def span(self) -> tuple[int, int]:
        """The elements that a launch covers. They start at a multiple of BLOCK."""
        return self._record[RowField.START], self._record[RowField.STOP]

    @span.setter
    def span(self, span: tuple[int, int]) -> None:
        if self.kernel.sums and span != (0, self.elements):
            raise ValueError("a kernel with sums takes its tensor whole")
        self._record[RowField.START], self._record[RowField.STOP] = span


def runs_on_sycl(device: torch.device) -> bool:
    return device.type == "xpu" or requested_target() == "sycl"
