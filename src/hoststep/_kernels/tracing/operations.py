"""What a rule may do to each element, under torch's names and with torch's arguments."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hoststep._ir import (
    BOOL,
    F32,
    F64,
    Value,
    constant,
    maximum,
    minimum,
    select,
    sqrt,
)
from hoststep._kernels.tracing.traced import ANY_SHAPE, OPERATIONS, RuleError, Traced, named, run_of


def apply(function: Callable[..., Value], *operands: Any, conditions: int = 0) -> Traced:
    return run_of(*operands).apply(function, *operands, conditions=conditions)


def is_number(operand: Any) -> bool:
    return not isinstance(operand, Traced) or operand.dims is None


def _not(condition: Value) -> Value:
    return condition ^ constant(True, BOOL)


def _sign(value: Value) -> Value:
    """Unlike torch's, it keeps a NaN, which would otherwise vanish into a step of zero."""
    return select(value > 0.0, value.lift(1.0), select(value < 0.0, value.lift(-1.0), value))


def _copysign(value: Value, other: Value) -> Value:
    negative = (other < 0.0) | (other.lift(1.0) / other < 0.0)  # The second finds -0.0.
    return select(negative, -abs(value), abs(value))


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "abs": abs,
    "neg": operator.neg,
    "sign": _sign,
    "sqrt": sqrt,
    "rsqrt": lambda x: x.lift(1.0) / sqrt(x),
    "reciprocal": lambda x: x.lift(1.0) / x,
    "square": lambda x: x * x,
    "relu": lambda x: maximum(x, 0.0),
    "isnan": lambda x: _not(x.equals(x)),
    "isinf": lambda x: abs(x).equals(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "copysign": _copysign,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Value.equals,
    "ne": lambda x, y: _not(x.equals(y)),
}
_LOGICAL: dict[str, Callable[..., Value]] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": _not,
}
OPERATIONS |= {name: partial(apply, function) for name, function in _ELEMENTWISE.items()}
OPERATIONS |= {name: partial(apply, f, conditions=2) for name, f in _LOGICAL.items()}


def _are_masks(*operands: Any) -> bool:
    """Whether torch's result would be a mask too. Python adds its own bools as numbers."""
    taken = list(map(run_of(*operands).take, operands))
    return all(x.value.type is BOOL for x in taken) and not all(x.is_immutable for x in taken)


@named("mul")
def _mul(input: Any, other: Any) -> Any:
    return input & other if _are_masks(input, other) else apply(operator.mul, input, other)


@named("add")
def _add(input: Any, other: Any, *, alpha: Any = None) -> Any:
    if _are_masks(input, other):
        return input | other
    return apply(operator.add, input, other if alpha is None else alpha * other)


@named("sub")
def _sub(input: Any, other: Any, *, alpha: Any = None) -> Traced:
    return apply(operator.sub, input, other if alpha is None else alpha * other)


@named("div")
def _div(input: Any, other: Any, *, rounding_mode: None = None) -> Traced:
    if rounding_mode is not None:
        raise RuleError("a rule cannot round a quotient; leave out rounding_mode")
    if is_number(other) and not is_number(input) and input.dims:  # As torch does on a GPU.
        return apply(operator.mul, input, input.run.apply(operator.truediv, 1.0, other))
    return apply(operator.truediv, input, other)


@named("addcmul")
def _addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return input + value * tensor1 * tensor2


@named("addcdiv")
def _addcdiv(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return input + value * tensor1 / tensor2


@named("where")
def where(condition: Any, input: Any, other: Any) -> Traced:
    of_masks = _are_masks(run_of(condition, input, other).take(condition), input, other)
    return apply(select, condition, input, other, conditions=3 if of_masks else 1)


@named("Tensor.where")
def _where_method(input: Any, condition: Any, other: Any) -> Traced:
    return where(condition, input, other)


@named("nan_to_num")
def _nan_to_num(input: Traced, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    largest = torch.finfo(input.dtype).max
    result = where(input.isnan(), 0.0 if nan is None else nan, input)
    result = where(input == math.inf, largest if posinf is None else posinf, result)
    return where(input == -math.inf, -largest if neginf is None else neginf, result)


@named("masked_fill")
def _masked_fill(input: Any, mask: Any, value: Any) -> Traced:
    return where(mask, value, input)


@named("lerp")
def _lerp(input: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, as torch's, so that both ends are exact."""
    weight = run_of(input, end, weight).take(weight)
    near = abs(weight) < 0.5
    return where(near, input, end) + where(near, weight, weight - 1) * (end - input)


def _bound(keep: Callable[[Value, Value], Value], input: Any, other: Any) -> Traced:
    if _are_masks(input, other):
        return apply(operator.or_ if keep is maximum else operator.and_, input, other, conditions=2)
    if is_number(input) and not is_number(other):
        input, other = other, input
    if is_number(other):
        return apply(keep, input, other)
    return apply(lambda x, y: select(y.equals(y), keep(x, y), y), input, other)


@named("maximum")
def _maximum(input: Any, other: Any) -> Traced:
    result = _bound(maximum, input, other)
    result.run.maxima[result.value] = tuple(result.run.take(x).value for x in (input, other))
    return result


@named("minimum")
def _minimum(input: Any, other: Any) -> Traced:
    return _bound(minimum, input, other)


@named("clamp", "clip")
def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    raised = _clone(input) if min is None else _maximum(input, min)
    return raised if max is None else _minimum(raised, max)


OPERATIONS["clamp_min"] = lambda input, min: _maximum(input, min)
OPERATIONS["clamp_max"] = lambda input, max: _minimum(input, max)


@named("full_like")
def _full_like(input: Traced, fill_value: Any, *, dtype: Any = None, **placement: Any) -> Traced:
    input.assume_shape()
    return _clone(_to(input, dtype or input.dtype)).copy_(fill_value)


OPERATIONS["zeros_like"] = partial(_full_like, fill_value=0.0)
OPERATIONS["ones_like"] = partial(_full_like, fill_value=1.0)


@named("clone")
def _clone(input: Traced, *, memory_format: Any = None) -> Traced:
    return Traced(input.run, input.value, input.dims, input.is_immutable)


@named("item")
def _item(input: Traced) -> Any:
    return Traced(input.run, input.value, input.dims, is_immutable=True).settled()


@named("detach", "contiguous", "positive")
def _same(input: Traced) -> Traced:
    return input


OPERATIONS["is_complex"] = lambda input: False  # A complex weight is seen as pairs of reals.
OPERATIONS["is_floating_point"] = lambda input: input.value.type is not BOOL


@named("expand_as")
def _expand_as(input: Traced, other: Traced) -> Traced:
    return input.viewed_as(_full_like(other, input, dtype=input.dtype))


@named("bool")
def _bool(input: Traced) -> Any:
    return input if input.value.type is BOOL else input.ne(0)


@named("to", "type", "type_as")
def _to(input: Traced, *wanted: Any, copy: bool = False, **by_name: Any) -> Traced:
    """The arithmetic has one dtype and one device, so this only converts conditions."""
    if copy or [x for x in wanted if isinstance(x, bool)][1:] == [True]:  # After `non_blocking`.
        input = _clone(input)
    found = (getattr(x, "dtype", x) for x in (*wanted, *by_name.values()))
    dtype = next((x for x in found if isinstance(x, torch.dtype)), None)
    if dtype is torch.bool:
        mask: Traced = _bool(input)
        return mask
    if dtype not in (None, torch.float32, torch.float64 if input.run.type is F64 else None):
        raise RuleError(f"a rule cannot compute in {dtype}; write .to(weight.dtype)")
    if input.value.type is BOOL:
        return input if dtype is None else apply(lambda x: x, input)
    if dtype is not None and input.value.op in ANY_SHAPE:  # A call may return any dtype.
        return input.viewed_as(apply(lambda x: x * 1.0, input))
    return input if dtype in (None, input.dtype) else _clone(input)


@named("float")
def _float(input: Traced) -> Traced:
    return _to(input, torch.float32)


def rounded_to_float32(number: Traced) -> Traced:
    return apply(lambda x: x.to(F32).to(F64), number)
