"""What a rule may call, under torch's names and with torch's arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from typing import Any, TypeVar, cast

import torch

from hoststep._ir import (
    BOOL,
    F32,
    F64,
    Value,
    constant,
    libm,
    maximum,
    minimum,
    select,
    sqrt,
    tensor_sum,
)
from hoststep._kernels.tracing.traced import OPERATIONS, Dims, RuleError, Run, Traced, as_float

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LARGEST_POWER = 64


def given(name: str, run: Run) -> Value:
    """The placeholder for a tensor that a rule is given."""
    return Value("input", run.type, attr=name)


def _run_of(*operands: Any) -> Run:
    return next(operand.run for operand in operands if isinstance(operand, Traced))


def _apply(function: Callable[..., Value], *operands: Any, conditions: int = 0) -> Traced:
    return _run_of(*operands).apply(function, *operands, conditions=conditions)


def _is_number(operand: Any) -> bool:
    return not isinstance(operand, Traced) or operand.dims is None


def _named(*names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _not(condition: Value) -> Value:
    return condition ^ constant(True, BOOL)


def _sign(value: Value) -> Value:
    """Unlike torch's, it keeps a NaN, which would otherwise vanish into a step of zero."""
    return select(value > 0.0, value.lift(1.0), select(value < 0.0, value.lift(-1.0), value))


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
    "mul": operator.mul,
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
OPERATIONS |= {name: partial(_apply, function) for name, function in _ELEMENTWISE.items()}
OPERATIONS |= {name: partial(_apply, f, conditions=2) for name, f in _LOGICAL.items()}
OPERATIONS["sgn"] = OPERATIONS["sign"]


def of_numbers(function: str, *operands: Any) -> Traced:
    """A function of C's maths library."""
    if not all(map(_is_number, operands)):
        raise RuleError(
            f"{function} of a tensor is not supported in a rule, only of options and state.step; "
            "move it into a function decorated with hoststep.torch_call"
        )
    return _apply(partial(libm, function), *operands)


OF_NUMBERS = (
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tanh",
    "floor",
    "ceil",
)
OPERATIONS |= {name: partial(of_numbers, name) for name in OF_NUMBERS}


@_named("floor_divide")
def _floor_divide(input: Any, other: Any) -> Any:
    return of_numbers("floor", (input - _remainder(input, other)) / other + 0.5)


@_named("remainder")
def _remainder(input: Any, other: Any) -> Any:
    rest = of_numbers("fmod", input, other)
    return _where(rest * other < 0, rest + other, rest)


@_named("add")
def _add(input: Any, other: Any, *, alpha: Any = None) -> Traced:
    return _apply(operator.add, input, other if alpha is None else alpha * other)


@_named("sub")
def _sub(input: Any, other: Any, *, alpha: Any = None) -> Traced:
    return _apply(operator.sub, input, other if alpha is None else alpha * other)


@_named("div")
def _div(input: Any, other: Any) -> Traced:
    if _is_number(other) and not _is_number(input) and input.dims:  # As torch does on a GPU.
        return _apply(operator.mul, input, input.run.apply(operator.truediv, 1.0, other))
    return _apply(operator.truediv, input, other)


@_named("addcmul")
def _addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return input + value * tensor1 * tensor2


@_named("addcdiv")
def _addcdiv(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return input + value * tensor1 / tensor2


@_named("pow")
def _pow(input: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Traced) and exponent == 0.5:
        return input.sqrt()
    if _is_number(input) and _is_number(exponent):
        return of_numbers("pow", input, exponent)
    if isinstance(exponent, Traced) or abs(exponent) > _LARGEST_POWER or exponent * 4 % 1:
        raise RuleError(
            "a tensor's exponent must be a literal multiple of 0.25, as in x**2 or x**-0.5; "
            "move any other power into a function decorated with hoststep.torch_call"
        )
    whole, quarters = divmod(int(abs(exponent) * 4), 4)
    factors = (
        [input] * whole + [input.sqrt()] * (quarters // 2) + [input.sqrt().sqrt()] * (quarters % 2)
    )
    power = reduce(operator.mul, factors).clone() if factors else _full_like(input, 1.0)
    return power.reciprocal() if exponent < 0 else power


@_named("where")
def _where(condition: Any, input: Any, other: Any) -> Traced:
    return _apply(select, condition, input, other, conditions=1)


@_named("masked_fill")
def _masked_fill(input: Any, mask: Any, value: Any) -> Traced:
    return _where(mask, value, input)


@_named("lerp")
def _lerp(input: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, as torch's, so that both ends are exact."""
    weight = _run_of(input, end, weight).take(weight)
    near = abs(weight) < 0.5
    return _where(near, input, end) + _where(near, weight, weight - 1) * (end - input)


def _bound(keep: Callable[[Value, Value], Value], input: Any, other: Any) -> Traced:
    if _is_number(input) and not _is_number(other):
        input, other = other, input
    if _is_number(other):
        return _apply(keep, input, other)
    return _apply(lambda x, y: select(y.equals(y), keep(x, y), y), input, other)


@_named("maximum", "clamp_min")
def _maximum(input: Any, other: Any) -> Traced:
    result = _bound(maximum, input, other)
    result.run.maxima[result.value] = tuple(result.run.take(x).value for x in (input, other))
    return result


@_named("minimum", "clamp_max")
def _minimum(input: Any, other: Any) -> Traced:
    return _bound(minimum, input, other)


@_named("clamp", "clip")
def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    raised = _clone(input) if min is None else _maximum(input, min)
    return raised if max is None else _minimum(raised, max)


@_named("full_like")
def _full_like(input: Traced, fill_value: Any, *, dtype: Any = None) -> Traced:
    return _clone(input).copy_(fill_value)


OPERATIONS["zeros_like"] = partial(_full_like, fill_value=0.0)
OPERATIONS["ones_like"] = partial(_full_like, fill_value=1.0)


@_named("clone")
def _clone(input: Traced, *, memory_format: Any = None) -> Traced:
    return Traced(input.run, input.value, input.dims)


@_named("detach", "contiguous", "item")
def _same(input: Traced) -> Traced:
    return input


@_named("to", "type_as", "float")
def _to(input: Traced, dtype: Any = None) -> Traced:
    """The arithmetic has one dtype, so this only turns conditions into numbers."""
    dtype = getattr(dtype, "dtype", dtype)
    if dtype not in (None, torch.float32, torch.float64 if input.run.type is F64 else None):
        raise RuleError(f"a rule cannot compute in {dtype}; write .to(weight.dtype)")
    return _apply(lambda x: x, input) if input.value.type is BOOL else input


@_named("dim")
def _dim(input: Traced) -> int:
    return input.ndim


@_named("size")
def _size(input: Traced, dim: int | None = None) -> Any:
    return input.shape if dim is None else input.shape[dim]


@_named("numel")
def _numel(input: Traced) -> Any:
    input.run.reads_shape = True
    return _count(input.run, input.dims or Dims())


def _count(run: Run, dims: Dims) -> Any:
    if dims == run.all_dims:
        return run.number("weight.numel")
    return reduce(operator.mul, (run.number(f"weight.size{dim}") for dim in sorted(dims)), 1)


def _reduced_dims(input: Traced, dim: int | Sequence[int] | None, keepdim: bool) -> Dims:
    run, dims = input.run, input.dims or Dims()
    if dim is None or not dims:
        return dims
    run.reads_shape, ndim = True, len(run.all_dims)
    named = [dim] if isinstance(dim, int) else dim
    if not all(-ndim <= d < ndim for d in named):
        raise RuleError(
            f"dim={dim} is out of range for a weight of {run.ndim} dimensions; "
            "write `if weight.dim() > 1:` around this"
        )
    reduced = dims & {d % ndim for d in named}
    if not keepdim and len({d % ndim for d in named}) < ndim:
        raise RuleError("a reduction by row or column must keep its dimension; write keepdim=True")
    return reduced


def _reduce(kind: str, input: Traced, dims: Dims, term: Callable[[Value], Value]) -> Traced:
    run = input.run
    if not dims:
        return _apply(term, input)
    assert input.dims is not None
    value, left = as_float(input.value, run.type), input.dims - dims
    if value is given("weight", run):
        value = given("seen weight", run)
    if kind == "sum" and dims == run.all_dims:
        return Traced(run, tensor_sum(term(value.to(F64))), left)
    result = Value("reduce", run.type, (term(value),), (kind, input.dims, dims))
    return Traced(run, result if left else result.to(F64), left)


@_named("sum")
def _sum(input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    return _reduce("sum", input, _reduced_dims(input, dim, keepdim), lambda x: x)


@_named("mean")
def _mean(input: Traced, dim: Any = None, keepdim: bool = False) -> Any:
    return _sum(input, dim, keepdim) / _count(input.run, _reduced_dims(input, dim, keepdim))


@_named("amax")
def _amax(input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    return _reduce("amax", input, _reduced_dims(input, dim, keepdim), lambda x: x)


@_named("amin")
def _amin(input: Traced, dim: Any = None, keepdim: bool = False) -> Any:
    return -_amax(-input, dim, keepdim)


@_named("norm", "vector_norm")
def _norm(
    input: Traced,
    p: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    ord: Any = None,
    dtype: None = None,
) -> Any:
    p, dims = p if ord is None else ord, _reduced_dims(input, dim, keepdim)
    if isinstance(p, Traced) or p not in (None, "fro", 1, 2, math.inf) or dtype is not None:
        raise RuleError("a norm takes no dtype, and its order must be a literal 1, 2 or math.inf")
    if p in (1, math.inf):
        return _reduce("sum" if p == 1 else "amax", input, dims, abs)
    return _reduce("sum", input, dims, lambda x: x * x).sqrt()


def _extreme(name: str, whole: Callable[..., Any], pair: Callable[..., Any]) -> None:
    @_named(name)
    def extreme(input: Any, other: Any = None, **by_dim: Any) -> Any:
        if by_dim or isinstance(other, int):
            raise RuleError(f"{name} along a dimension also gives indices; write a{name}")
        return whole(input) if other is None else pair(input, other)


_extreme("max", _amax, _maximum)
_extreme("min", _amin, _minimum)


def rounded_to_float32(number: Traced) -> Traced:
    return _apply(lambda x: x.to(F32).to(F64), number)


def torch_call(function: _Function) -> _Function:
    """Lets a rule call `function` on real tensors, on the weight's own device, between two kernels.

    It takes its arguments by position, must not change them, and returns a tensor of the weight's
    shape. Numbers arrive as floats.
    """

    @wraps(function)
    def stage(*arguments: Any) -> Any:
        if not any(isinstance(argument, Traced) for argument in arguments):
            return function(*arguments)
        run = _run_of(*arguments)
        run.reads_shape = True
        taken = list(map(run.take, arguments))
        values = tuple(x.read(run.type if x.dims else F64, in_kernel=True) for x in taken)
        attr = function, tuple(x.dims for x in taken)
        return Traced(run, Value("torch_call", run.type, values, attr), run.all_dims)

    return cast(_Function, stage)
