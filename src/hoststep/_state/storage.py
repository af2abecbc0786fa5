"""Which tensors make up one weight's state, and how kernels see them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hoststep._formats import Format, Nearest, moment_format, weight_format
from hoststep._ir import F32, F64, Buffer, Value
from hoststep._kernels import AVERAGE, Rule, Trace
from hoststep._kernels.feedback import needs_fine_format
from hoststep._kernels.tracing.paths import formula_of
from hoststep._placement import shards
from hoststep._state.tensors import BLOCK_LAYOUT_KEY, WEIGHT_DTYPES, StateDict, raw, raw_buffer


@dataclass(frozen=True, eq=False)
class Storage:
    """The formats of one weight and its state. A moment is state with a value for each element,
    a line has one for each row or column, and a cell is a single number.
    """

    rule: Rule
    trace: Trace
    switches: Mapping[str, frozenset[str]]
    weight: Format
    precise: torch.dtype
    """That of the arithmetic."""
    state_dtype: torch.dtype | None
    averaged: bool

    def format_of(self, name: str, refined: bool = True) -> Format:
        declared = self.rule.states[name]
        dtype = self.state_dtype if self.state_dtype and declared.narrow else self.precise
        fine = refined and needs_fine_format(name, dtype, self.trace, self.rule.states)
        return moment_format(dtype, not declared.nonnegative, fine)

    def _used(self, *extents: str) -> tuple[str, ...]:
        declared = self.rule.states.items()
        return tuple(n for n, state in declared if state.per in extents and n in self.trace.states)

    @cached_property
    def moments(self) -> tuple[tuple[str, Format], ...]:
        return tuple((name, self.format_of(name)) for name in self._used("element"))

    @cached_property
    def lines(self) -> tuple[str, ...]:
        return self._used("row", "column")

    @cached_property
    def cells(self) -> tuple[str, ...]:
        return "step", *self._used("tensor")

    @cached_property
    def residuals(self) -> tuple[Buffer, ...]:
        return self.weight.buffers("weight")[1:]

    @cached_property
    def average(self) -> Buffer:
        return Nearest(self.precise).buffers(AVERAGE)[0]

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """In the order of the update kernel's. Their names are state keys."""
        moments = (buffer for name, format in self.moments for buffer in format.buffers(name))
        return *self.residuals, *moments, *[self.average] * self.averaged

    def written(self, weight: Tensor, state: StateDict) -> list[Tensor]:
        """The raw weight and moments, in the kernel's order."""
        weight = raw(weight)
        return [weight, *(raw_buffer(state[b.name], b, weight.numel()) for b in self.buffers)]

    @cached_property
    def per_block(self) -> tuple[bool, ...]:
        """For each of those, whether it has one value for each block."""
        return False, *(buffer.per_block for buffer in self.buffers)

    def nbytes(self, param: Tensor) -> int:
        """Of this rank's moments and lines."""
        shape = shards.local(param).shape
        elements = shape.numel() * (1 + param.is_complex())
        kept = (self.rule.states[name].dims(len(shape)) for name in self.lines)
        lines = sum(math.prod(n for dim, n in enumerate(shape) if dim in dims) for dims in kept)
        moments = sum(buffer.length(elements) * buffer.dtype.itemsize for buffer in self.buffers)
        return moments + lines * self.precise.itemsize

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """All that a step needs of the state dict."""
        layout = [BLOCK_LAYOUT_KEY] * self.has_blocks
        return *(buffer.name for buffer in self.buffers), *self.cells, *self.lines, *layout

    @cached_property
    def optional(self) -> frozenset[str]:
        """State that an option can switch on during a run."""
        return frozenset().union(*self.switches.values())

    @cached_property
    def needs_count(self) -> bool:
        """Otherwise other libraries save no step count, and one alone is no state."""
        return self.trace.counts_steps and bool(self.trace.states.keys() - self.optional)

    @cached_property
    def takes_noise(self) -> bool:
        formats = self.weight, *(format for _, format in self.moments)
        return self.trace.draws_noise or any(format.takes_noise for format in formats)

    @cached_property
    def has_blocks(self) -> bool:
        return any(self.per_block)

    @cached_property
    def checked(self) -> tuple[str, ...]:
        """Those of `unsigned` that the rule might make negative, for all that the trace shows."""
        return tuple(name for name in self.unsigned if name in self.trace.unproven)

    @cached_property
    def guarded(self) -> Trace:
        """The trace, which also refuses options that would make one of `unsigned` negative."""
        return self.trace.guarding(self.unsigned)

    @cached_property
    def unsigned(self) -> tuple[str, ...]:
        """The moments whose format cannot hold a negative value."""
        declared = self.rule.states
        return tuple(
            name
            for name, format in self.moments
            if declared[name].nonnegative and len(format.buffers(name)) > 1
        )

    @cached_property
    def needs_all_weights(self) -> bool:
        """Whether no weight can be updated before every gradient exists."""
        shared = self._used("optimizer", "group")
        return bool(self.trace.totals) or len(shared) > len(self.shared_formulas)

    @cached_property
    def shared_formulas(self) -> dict[str, Value]:
        """The new values of the states that weights share, where they depend on no tensor."""
        found = {
            name: formula_of(self.trace.states[name]) for name in self._used("optimizer", "group")
        }
        return {name: formula for name, formula in found.items() if formula is not None}


def precise_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype.to_real() is torch.float64 else torch.float32


def storage_for(param: Tensor, rule: Rule, options: Mapping[str, Any]) -> Storage:
    if param.dtype not in WEIGHT_DTYPES:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in WEIGHT_DTYPES)
        raise TypeError(f"its dtype is {param.dtype}, but must be one of {names}")
    precise = precise_dtype(param)
    trace, switches = rule.trace(options, param.dim(), F64 if precise is torch.float64 else F32)
    weight = weight_format(param.dtype.to_real(), options["rounding"])
    averaged = options["ema_decay"] is not None
    key = switches, weight, precise, options["state_dtype"], averaged
    if key not in trace.made:
        trace.made[key] = Storage(rule, trace, dict(switches), *key[1:])
    storage: Storage = trace.made[key]
    return storage
