"""Runs an update that is more than one kernel: reductions by row or column, and torch calls.

What has a value for each element is computed by kernels, and the little that is smaller by torch.
Only the last kernel writes to the weight or its state.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hoststep._backends import Row
from hoststep._ir import (
    BLOCK,
    BOOL,
    F64,
    Buffer,
    Kernel,
    Value,
    reachable,
    rewriter,
    scalar,
    tensor_sum,
)
from hoststep._ir.interpreter import DTYPES, OPERATIONS
from hoststep._kernels import State, Update, update_kernel
from hoststep._kernels.state import all_dims
from hoststep._kernels.tracing.calls import Call
from hoststep._kernels.tracing.paths import formula_of, is_branch
from hoststep._kernels.tracing.traced import Dims, as_float
from hoststep._placement.binding import bind, run_once
from hoststep._placement.layout import dense_like, memory_order

_SLAB_ELEMENTS = 1 << 18
"""What is reduced is computed this much at a time, so that torch finds it in the cache."""
_OPERATIONS = OPERATIONS | {"sqrt": torch.sqrt}
_LEAVES = ("input", "tensor_sum", "reduce", "torch_call")


def _sum(values: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    """torch shares a lone sum among its threads, which changes the bits. Of two, it shares none."""
    if values.numel() > math.prod(values.shape[dim] for dim in dims):
        return values.sum(dims, keepdim)
    return values.expand(2, *values.shape).sum([dim + 1 for dim in dims], keepdim)[0]


_REDUCTIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "sum": (_sum, torch.add),
    "amax": (torch.amax, torch.maximum),
}
"""Each kind, with what joins two of its partial results."""


def _calls(roots: Sequence[Value], arms: Callable[[Value], Sequence[Value]]) -> set[Value]:
    """The torch calls that are needed if each `if` of the rule leads only to its `arms`."""
    seen, left = set(), list(roots)
    while left:
        if (value := left.pop()) not in seen:
            seen.add(value)
            left += arms(value) if is_branch(value) else value.args
    return {value for value in seen if value.op == "torch_call"}


@dataclass(frozen=True)
class _Stage:
    kernel: Kernel
    own: tuple[int, ...]
    """Its first buffers, by their place among the update's."""
    tensors: tuple[Value, ...]
    """What its next buffers hold. The result's buffer, if any, comes last."""
    numbers: Mapping[str, Value]


class Stages:
    """One update's, for weights of `ndim` dimensions."""

    def __init__(self, update: Update, declared: Mapping[str, State], ndim: int) -> None:
        self.kernel, read = update_kernel(update), update.reader()
        self.all_dims = all_dims(ndim)
        self._given = {f"state.{name}": state.dims(ndim) for name, state in declared.items()}
        self.small = {
            name: read(value)
            for name, value in update.trace.states.items()
            if declared[name].per != "element"
            and not (declared[name].per == "tensor" and formula_of(value) is not None)
        }
        """The new values of the lines, and of the cells that depend on tensors."""
        self.roots = roots = [*self.kernel.stores.values(), *self.small.values()]
        self.has_optional_calls = _calls(roots, lambda _: ()) != set(reachable(roots, "torch_call"))
        self.sources = tuple(dict.fromkeys(value.attr for value in reachable(roots, "scalar")))
        self.reductions: dict[Value, list[Value]] = defaultdict(list)
        for reduction in reachable(roots, "reduce"):
            self.reductions[reduction.args[0]].append(reduction)
        self.dims, self.stage = cache(self._dims), cache(self._stage)

    def _dims(self, value: Value) -> Dims:
        match value.op:
            case "load" | "index" | "torch_call":
                return self.all_dims
            case "input":
                return self._given[value.attr]
            case "tensor_sum":
                return Dims()
            case "reduce":
                return Dims(value.attr[1] - value.attr[2])
        return Dims().union(*map(self.dims, value.args))

    def _stage(self, value: Value | None, summed: bool = False) -> _Stage:
        """The kernel that stores or sums `value`. For None, the update's last."""
        tensors: dict[Value, Buffer] = {}
        numbers: dict[str, Value] = {}

        def from_outside(part: Value) -> Value | None:
            in_kernel = self.dims(part) == self.all_dims or not any(
                reachable([part], op) for op in _LEAVES
            )
            if in_kernel and part.op not in _LEAVES:
                return None
            if not self.dims(part):
                numbers[name := f"stage {len(numbers)}"] = part
                return (
                    scalar(name, F64).equals(1.0) if part.type is BOOL else scalar(name, part.type)
                )
            loaded = tensors.setdefault(
                part, Buffer(f"stage {len(tensors)}", DTYPES[part.type])
            ).load()
            return loaded > 0 if part.type is BOOL else loaded

        lower, whole = rewriter(from_outside), self.kernel
        if value is None:
            stores = {buffer: lower(stored) for buffer, stored in whole.stores.items()}
            kernel = Kernel(whole.name, [*whole.buffers, *tensors.values()], stores)
            return _Stage(kernel, tuple(range(len(whole.buffers))), tuple(tensors), numbers)
        lowered = lower(value)
        loaded = {load.attr for load in reachable([lowered], "load")} | {whole.buffers[0]}
        own = tuple(place for place, buffer in enumerate(whole.buffers) if buffer in loaded)
        buffers = [*(whole.buffers[place] for place in own), *tensors.values()]
        if summed:
            kernel = Kernel(f"a sum for {whole.name}", buffers, {}, [tensor_sum(lowered)])
        else:
            lowered = as_float(lowered, F64) if lowered.type is BOOL else lowered
            result = Buffer("result", DTYPES[lowered.type])
            kernel = Kernel(f"a stage of {whole.name}", [*buffers, result], {result: lowered})
        return _Stage(kernel, own, tuple(tensors), numbers)


@dataclass
class Operands:
    """One weight's update at one step."""

    stages: Stages
    tensors: Sequence[Tensor]
    """For the update kernel's buffers."""
    lines: Mapping[str, Tensor]
    scalars: Mapping[Any, float]
    home: torch.device
    """The weight's own device, where torch calls run."""
    row_options: Mapping[str, Any]
    rows: Tensor | None = None
    picked: Sequence[bool] = ()
    """With `rows`: the tensors of which only those rows take part."""
    _known: dict[Value, Tensor] = field(default_factory=dict)

    def run(self) -> dict[str, Tensor]:
        """Updates the weight and its moments. Gives the new values of `stages.small`."""
        if not self._shape.numel():  # The mean of nothing would leave NaN in the lines.
            return {}
        small = {name: self._evaluate(value) for name, value in self.stages.small.items()}
        run_once(*self._bound(self.stages.stage(None)))
        return small

    @property
    def _shape(self) -> torch.Size:
        return self.tensors[1].shape

    def _new(self, dtype: torch.dtype) -> Tensor:
        like = self.tensors[0] if self.rows is None else self.tensors[1]
        return dense_like(like, dtype)

    def _bound(
        self, stage: _Stage, *result: Tensor, open_end: bool = False
    ) -> tuple[Row, dict[Any, float]]:
        others = [*(self._evaluate(value).expand(self._shape) for value in stage.tensors), *result]
        numbers = {name: self._evaluate(value).item() for name, value in stage.numbers.items()}
        tensors = [*(self.tensors[place] for place in stage.own), *others]
        picked = (
            [self.picked[place] for place in stage.own] + [False] * len(others)
            if self.picked
            else ()
        )
        row = bind(stage.kernel, tensors, picked, self.rows, open_end=open_end, **self.row_options)
        return row, {**self.scalars, **numbers}

    def _evaluate(self, value: Value) -> Tensor:
        """It broadcasts to the weight's shape."""
        if value not in self._known:
            self._known[value] = self._compute(value)
        return self._known[value]

    def _compute(self, value: Value) -> Tensor:
        dtype, device = DTYPES[value.type], self.tensors[0].device
        match value.op:
            case "constant" | "scalar":
                number = value.attr if value.op == "constant" else self.scalars[value.attr]
                return torch.tensor(number, dtype=torch.float64, device="cpu").to(device, dtype)
            case "input":
                return self.lines[value.attr.removeprefix("state.")]
            case "tensor_sum":
                (total,) = run_once(*self._bound(self.stages.stage(value.args[0], True)))
                return torch.tensor(total, dtype=dtype, device=device)
            case "reduce":
                return self._reduce(value)
            case "torch_call":
                return self._call(value).to(device, dtype)
        if self.stages.dims(value) == self.stages.all_dims:
            stage = self.stages.stage(value)
            result = self._new(stage.kernel.buffers[-1].dtype)
            run_once(*self._bound(stage, result))
            return result.to(dtype)
        operands = list(map(self._evaluate, value.args))
        return operands[0].to(dtype) if value.op == "convert" else _OPERATIONS[value.op](*operands)

    def _over(self, value: Value, dims: Dims) -> Tensor:
        """With the shape that it has in the rule."""
        shape = [size if dim in dims else 1 for dim, size in enumerate(self._shape)]
        return self._evaluate(value).expand(shape) if dims else self._evaluate(value).reshape(())

    def _argument(self, value: Value, dims: Dims | None) -> Any:
        if dims is not None:  # A line is copied, so that no call can write to the state.
            return self._over(value, dims).to(self.home, copy=value.op == "input")
        number = value.attr if value.op == "constant" else self.scalars[value.attr]
        return int(number) if number.is_integer() else number

    def _call(self, value: Value) -> Tensor:
        if self.stages.has_optional_calls and value not in _calls(self.stages.roots, self._taken):
            return torch.zeros(())
        call: Call = value.attr
        name = getattr(call.function, "__name__", "a torch_call")
        with torch.inference_mode(False), torch.no_grad():
            arguments = list(map(self._argument, value.args, call.dims))
            tensors = [x for x in arguments if isinstance(x, Tensor) and not x.is_inference()]
            versions = [tensor._version for tensor in tensors]
            with torch.autocast(self.home.type, enabled=False):
                result = call(arguments)
        if versions != [tensor._version for tensor in tensors]:
            raise ValueError(f"{name} must not change its arguments; have it work on x.clone()")
        if not isinstance(result, Tensor) or result.shape != self._shape:
            raise ValueError(f"{name} must return a tensor of the weight's shape")
        return result

    def _taken(self, branch: Value) -> Sequence[Value]:
        condition, if_true, if_false = branch.args
        return [if_true if self.scalars[condition.args[0].attr] == 1 else if_false]

    def _reduce(self, value: Value) -> Tensor:
        (term,), (kind, dims, reduced) = value.args, value.attr
        in_kernel = (
            self.stages.dims(term) == dims == self.stages.all_dims and term.op not in _LEAVES
        )
        if (
            in_kernel
            and self._shape.numel() > _SLAB_ELEMENTS
            and self.rows is None
            and term not in self._known
        ):
            self._reduce_in_slabs(term)
            return self._known[value]
        whole = self._over(term, dims)
        return _REDUCTIONS[kind][0](whole, tuple(reduced), keepdim=True) if whole.dim() else whole

    def _reduce_in_slabs(self, term: Value) -> None:
        """Makes all of `term`'s reductions, a few slices of its slowest dimension at a time."""
        weight, dtype = self.tensors[0], DTYPES[term.type]
        slowest = next(dim for dim in memory_order(weight) if weight.shape[dim] > 1)
        length, slice_elements = weight.shape[slowest], weight.numel() // weight.shape[slowest]
        aligned = BLOCK // math.gcd(BLOCK, slice_elements)
        slices = min(length, aligned * max(1, _SLAB_ELEMENTS // (aligned * slice_elements)))
        slab = dense_like(weight.narrow(slowest, 0, slices), dtype)
        stage = self.stages.stage(term)
        row, scalars = self._bound(stage, open_end=True)
        parts: dict[Value, list[Tensor]] = {value: [] for value in self.stages.reductions[term]}
        for first in range(0, length, slices):
            count = min(slices, length - first)
            start = first * slice_elements
            row.span = start, start + count * slice_elements
            # The kernel indexes the whole tensor, so the slab stands where the span's part would.
            row.addresses[len(stage.kernel.buffers) - 1] = (
                slab.data_ptr() - start * dtype.itemsize
            ) % 2**64
            run_once(row, scalars)
            filled = slab.narrow(slowest, 0, count)
            for value, found in parts.items():
                kind, _, reduced = value.attr
                reduce, combine = _REDUCTIONS[kind]
                part = reduce(filled, tuple(reduced), keepdim=True)
                found.append(
                    combine(found.pop(), part.double()) if found and slowest in reduced else part
                )
        for value, found in parts.items():
            self._known[value] = torch.cat(found, slowest).to(dtype)
