"""A row, which is one kernel's work on one tensor, and what a back end must do to run it."""

import ctypes
from typing import NamedTuple, Protocol

import torch

from hoststep._backends.cpu import formulas
from hoststep._backends.strides import Strides
from hoststep._backends.words import Doubles, doubles, start_of, word_fields, words
from hoststep._ir import Kernel


class Work:
    """What a launch does, as bits, in this order. Plain ints, since a Flag is slow to combine."""

    SCALARS = 1
    KERNELS = 2
    CELLS = 4
    STEP = SCALARS | KERNELS | CELLS
    IN_A_ROW = 8
    """A hint that launches follow each other closely, so that the threads are awake."""


class Record(ctypes.Structure):
    """A row, as native code reads it. A back end adds fields of its own in a subclass."""

    _fields_ = word_fields(
        "backend",  # A bit, by its place in BACKENDS. Zero for a kernel with no buffers.
        "start",
        "stop",
        "addresses",
        "scalars",
        "ordinal",
        "first_index",
        # The rest is for the driver on the host, which sees every row of a launch.
        "route",  # How it runs the kernel: zero for another back end's.
        "first_chunk",
        "formulas",
        "write_cells",
        "options",
        "own",
        "cells",
    )


class Backend(Protocol):
    """Turns kernels into machine code for some devices, and runs it."""

    follows_picks: bool
    """Whether it can walk `Strides.picks`."""

    def serves(self, device: torch.device) -> bool: ...

    def prepare(self, row: "Row") -> Record:
        """Compiles the kernel, so that no launch fails for it. The row fills in the base fields."""

    def launch(self, listed: int, count: int) -> None:
        """Runs, or queues, its own among the `count` records whose addresses are at `listed`."""


BACKENDS: list[Backend] = []
"""The CPU's comes first. A device goes to the last one that serves it."""

_OFFLOAD = "pass offload=True to keep the state on the host and update it there"
_ADVICE = {
    "meta": "give them memory first, as with to_empty()",
    "mps": "keep these weights on the CPU, or give them to torch.optim",
}


def backend_for(device: torch.device) -> Backend:
    for backend in reversed(BACKENDS):
        if backend.serves(device):
            return backend
    raise unserved(f"tensors on {device}", _ADVICE.get(device.type, _OFFLOAD))


def unserved(what: str, advice: str = _OFFLOAD) -> ValueError:
    return ValueError(f"hoststep has no kernels for {what}; {advice}")


class Numbers(NamedTuple):
    """How a row works out its own scalars."""

    formulas: formulas.Formulas
    options: Doubles
    """Shared by the rows of a group."""
    own: Doubles


class Row:
    """Making one compiles its kernel. It checks no tensor, and keeps none alive.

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
        plane: tuple[int, int] | None = None,
        planes: int | None = None,
        ordinal: int = 0,
        first_index: int = 0,
        numbers: Numbers | None = None,
        spare: int = 0,
        scalars: "Doubles | None" = None,
        backend: Backend | None = None,
    ) -> None:
        """A kernel that reduces by line walks `planes` of `plane`, a height and a width.

        Their number need only be given if they are empty. `scalars` is another row's, to share.
        `backend` overrules the device's own.
        """
        self.kernel, self.elements, self.strides, self.device = kernel, elements, strides, device
        self.ordinal, self.first_index, self.numbers = ordinal, first_index, numbers
        self.plane = plane or (1, elements)
        self.planes = _count_planes(elements, plane, planes) if kernel.by_line else 1
        cells = len(numbers.formulas.cells) if numbers else 0
        self.addresses = words(len(kernel.buffers) + cells + spare)
        wanted = max(len(kernel.scalars), len(numbers.formulas.results) + cells if numbers else 0)
        self.scalars = doubles(wanted) if scalars is None else scalars
        if len(self.scalars) < wanted:
            raise ValueError(f"{kernel} takes {wanted} scalars, not {len(self.scalars)}")

        backend = (backend or backend_for(device)) if kernel.buffers else None
        self.record = record = backend.prepare(self) if backend else Record()
        record.backend = 1 << BACKENDS.index(backend) if backend else 0
        record.stop, record.ordinal, record.first_index = elements, ordinal, first_index
        record.addresses, record.scalars = start_of(self.addresses), start_of(self.scalars)
        if numbers:
            compiled = formulas.compiled(numbers.formulas)
            record.formulas, record.write_cells = compiled["formulas"], compiled["write_cells"]
            record.options, record.own = start_of(numbers.options), start_of(numbers.own)
            record.cells = record.addresses + 8 * len(kernel.buffers)
        self.address = ctypes.addressof(record)
        self.is_native: bool = record.backend <= 1
        """Whether the driver on the host runs it alone."""

    @property
    def span(self) -> tuple[int, int]:
        """The elements that a launch covers. They start at a multiple of BLOCK."""
        return self.record.start, self.record.stop

    @span.setter
    def span(self, span: tuple[int, int]) -> None:
        if self.kernel.reductions and span != (0, self.elements):
            raise ValueError("a kernel with reductions takes its tensor whole")
        self.record.start, self.record.stop = span


def _count_planes(elements: int, plane: tuple[int, int] | None, planes: int | None) -> int:
    if plane is None:
        raise ValueError("a kernel that reduces by line needs the height and width of a plane")
    area = plane[0] * plane[1]
    if planes is None and not area:
        raise ValueError("empty planes cannot be counted, so give their number")
    planes = elements // area if planes is None else planes
    if planes * area != elements:
        raise ValueError(f"{elements} elements are not {planes} planes of {plane}")
    return planes
