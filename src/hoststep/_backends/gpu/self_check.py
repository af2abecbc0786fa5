"""Runs a kernel that is new to a device on scratch input, and demands the CPU's bits.

The driver compiles the kernel for a GPU that it may never have met, so this comes before any weight
is written. All inputs lie in one arena, with gaps between them, so a stray write shows too.
"""

import math
import operator
from array import array
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from hoststep._backends.gpu.device import Runtime
from hoststep._backends.gpu.layout import Spacing, Variant
from hoststep._backends.row import BACKENDS, Backend, Row
from hoststep._backends.strides import Strides
from hoststep._backends.words import start_of
from hoststep._ir import (
    BAND,
    BLOCK,
    CHUNK,
    F32,
    F64,
    I32,
    Buffer,
    Kernel,
    constant,
    reachable,
    select,
)

_CPU = torch.device("cpu")
_ALIGNMENT = 64
_PICKS = Buffer("picks", torch.int64)
_UNSURE = Buffer("unsure", torch.bool)


class SelfCheckError(RuntimeError):
    """A device does not give the CPU's bits."""


class _Case(NamedTuple):
    shape: tuple[int, int, int]
    """Planes, height and width."""
    aligned: bool = True
    signed: bool = False
    number: float | None = None
    """For every scalar and uniform buffer, instead of random ones."""


def _cases(kernel: Kernel) -> Iterator[_Case]:
    """More than one of every unit of work; tails; and a gate's likely ways to open and close."""
    if kernel.by_line:
        yield from (_Case((1, 2, CHUNK + 24)), _Case((2, BAND + 3, 12)))
    else:
        yield _Case((1, 33, CHUNK // 32 + 8))
    yield _Case((1, 3, 48), signed=True)
    for number in [None] if kernel.gate is None else [None, 0.0, 1.0]:
        yield _Case((2, 3, 37), number=number)
        yield _Case((1, 5, 29), aligned=False, number=number)


def _strides(variant: Variant, shape: tuple[int, int, int]) -> Strides | None:
    """Some that the variant walks, with gaps between lines."""
    if not variant.dimensions:
        return None
    planes, height, width = shape
    sizes = [width, height, planes, *[1] * variant.dimensions][: variant.dimensions - 1]
    sizes.append(math.prod(shape) // math.prod(sizes))
    of_buffers = {}
    for buffer, spacing in variant.spacings:
        steps = [{Spacing.REPEATED: 0, Spacing.ADJACENT: 1, Spacing.APART: 2}[spacing]]
        for size in sizes[:-1]:
            steps.append(steps[-1] * size + 8)
        of_buffers[buffer] = tuple(steps)
    return Strides(tuple(sizes), tuple(map(of_buffers.get, variant.kernel.buffers)))


class _Trial:
    """A case's row: its inputs, and where in the arena they lie."""

    def __init__(self, variant: Variant, case: _Case, start: int) -> None:
        self.variant, self.case, self.elements = variant, case, math.prod(case.shape)
        self.strides = _strides(variant, case.shape)
        self._generator = torch.Generator(_CPU).manual_seed(start)
        self.inputs = {buffer: self._input(buffer) for buffer in variant.addressed}
        if self.strides and variant.picked:
            self.inputs[_PICKS] = self._picks(self.strides)
        self.starts: dict[Buffer, int] = {}
        for buffer, values in self.inputs.items():
            start += _ALIGNMENT - start % -_ALIGNMENT
            start += 0 if case.aligned or buffer.streaming else buffer.dtype.itemsize
            self.starts[buffer], start = start, start + values.nbytes
        self.end = start
        whole = {source for source, type in variant.scalars if type is I32}
        drawn = zip(
            variant.kernel.scalars, self._draw(len(variant.kernel.scalars)).tolist(), strict=True
        )
        self.scalars = [
            case.number if case.number is not None else round(x * 2**31) if source in whole else x
            for source, x in drawn
        ]

    def _draw(self, count: int) -> Tensor:
        """Away from zero and below one, these suit nearly any state and hyperparameter."""
        values = torch.empty(count, dtype=torch.float64, device=_CPU)
        return values.uniform_(0.25, 1.0, generator=self._generator)

    def _picks(self, strides: Strides) -> Tensor:
        return torch.arange(strides.sizes[-1] - 1, -1, -1, device=_CPU)

    def places(self, buffer: Buffer) -> Tensor:
        """Where in the buffer each element is."""
        walk = torch.arange(self.elements, device=_CPU)
        steps = self.strides and self.strides.of_buffers[self.variant.kernel.buffers.index(buffer)]
        if not self.strides or not steps:
            return walk // BLOCK if buffer.per_block else walk
        places = torch.zeros_like(walk)
        for size, step in zip(self.strides.sizes[:-1], steps, strict=False):
            places, walk = places + walk % size * step, walk // size
        slowest = self._picks(self.strides)[walk] if buffer in self.variant.picked else walk
        return places + slowest * steps[-1]

    def _input(self, buffer: Buffer) -> Tensor:
        kernel, (planes, height, width) = self.variant.kernel, self.case.shape
        if buffer in kernel.results:
            along = {"width": planes * height, "height": planes * width}
            return self._draw(along.get(kernel.results[buffer].attr, 1))
        if buffer.uniform and self.case.number is not None:
            return self._draw(1).fill_(self.case.number).to(buffer.dtype)
        values = self._draw(1 if buffer.uniform else int(self.places(buffer).max()) + 1)
        if buffer.dtype is torch.bool:
            return values < 0.75
        if self.case.signed and buffer in kernel.walked:
            values = values.copysign(self._draw(len(values)) - 0.5)
        return (values if buffer.dtype.is_floating_point else (100 * values).long()).to(
            buffer.dtype
        )

    def view(self, arena: Tensor, buffer: Buffer) -> Tensor:
        start = self.starts[buffer]
        return arena[start : start + self.inputs[buffer].nbytes].view(buffer.dtype)

    def row(self, kernel: Kernel, arena: Tensor, device: torch.device, backend: Backend) -> Row:
        """`kernel` may have more buffers than the variant's, after them."""
        addresses = {buffer: arena.data_ptr() + start for buffer, start in self.starts.items()}
        if strides := self.strides:
            more = (None,) * (len(kernel.buffers) - len(strides.of_buffers))
            picks = [addresses[_PICKS] if b in self.variant.picked else 0 for b in kernel.buffers]
            strides = Strides(strides.sizes, strides.of_buffers + more, tuple(picks) * any(picks))
        row = Row(
            kernel,
            self.elements,
            strides,
            device,
            plane=self.case.shape[1:] if kernel.by_line else None,
            ordinal=self.end,
            first_index=2**32 - 100,
            backend=backend,
        )
        row.addresses[:] = array("Q", [addresses.get(buffer, 0) for buffer in kernel.buffers])
        row.scalars[:] = array("d", self.scalars)
        return row


def _launch(backend: Backend, rows: Sequence[Row]) -> None:
    listed = array("Q", [row.address for row in rows])
    backend.launch(start_of(listed), len(listed))


def _unsure_elements(trial: _Trial, arena: Tensor) -> Tensor:
    """Those where the bits of a NaN become an integer. Hardware is free to choose those bits."""
    kernel = trial.variant.kernel
    unsure = [
        select(abs(one.args[0]) < 2.0**31, constant(0, I32), 1)
        if one.op == "convert"
        else select(one.args[0].is_nan(), constant(1, I32), 0)
        for one in reachable(kernel.stores.values(), "reinterpret", "to_half", "convert")
        if one.type is I32 and one.args[0].type in (F32, F64)
    ]
    flags = torch.zeros(trial.elements, dtype=torch.bool, device=_CPU)
    if unsure:
        stores = {_UNSURE: reduce(operator.or_, unsure)}
        finder = Kernel(kernel.name, (*kernel.buffers, _UNSURE), stores, scalars=kernel.scalars)
        row = trial.row(finder, arena, _CPU, BACKENDS[0])
        row.addresses[-1] = flags.data_ptr()
        _launch(BACKENDS[0], [row])
    return flags


def _wrong_buffers(trial: _Trial, before: Tensor, expected: Tensor, actual: Tensor) -> list[str]:
    """Also copies into `actual` whatever it excuses, so that only wrong bytes stay different."""
    wrong, unsure = [], None
    for buffer in trial.inputs:
        right, found = trial.view(expected, buffer), trial.view(actual, buffer)
        as_bytes = (each.view(torch.uint8).view(len(each), -1) for each in (right, found))
        differs = torch.ne(*as_bytes).any(1) & ~(right.isnan() & found.isnan())
        if differs.any() and buffer in trial.variant.kernel.stores:
            unsure = _unsure_elements(trial, before) if unsure is None else unsure
            differs[trial.places(buffer)[unsure]] = False
        if differs.any():
            wrong.append(buffer.name)
        else:
            found.view(torch.uint8).copy_(right.view(torch.uint8))
    return wrong


def self_check(variant: Variant, backend: Backend, device: torch.device, runtime: Runtime) -> None:
    """Raises SelfCheckError on any difference. It waits for the device, once."""
    kernel, trials = variant.kernel, list[_Trial]()
    for case in _cases(kernel):
        trials.append(_Trial(variant, case, trials[-1].end if trials else 0))
    before = torch.full((trials[-1].end + _ALIGNMENT,), 0x5A, dtype=torch.uint8, device=_CPU)
    for trial in trials:
        for buffer, values in trial.inputs.items():
            trial.view(before, buffer).copy_(values)
    with runtime.current_stream():
        memory = runtime.allocate(len(before))
        runtime.send(memory, 0, before.data_ptr(), len(before))
    _launch(backend, [trial.row(kernel, memory, device, backend) for trial in trials])
    expected = before.clone()
    _launch(BACKENDS[0], [trial.row(kernel, expected, _CPU, BACKENDS[0]) for trial in trials])
    with runtime.current_stream():
        actual = runtime.fetch(memory)
    if torch.equal(actual, expected):
        return
    wrong = [name for trial in trials for name in _wrong_buffers(trial, before, expected, actual)]
    if not torch.equal(actual, expected):
        where = ", ".join(dict.fromkeys(wrong)) or "memory beside its buffers"
        raise SelfCheckError(
            f"on {runtime.name}, {kernel} does not give the CPU's bits in {where}, so hoststep "
            "will not run it. Pass offload=True to update on the host, and report this bug with "
            "the output of `hoststep report --json`"
        )
