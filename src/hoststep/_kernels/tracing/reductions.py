"""What a rule may ask about a whole tensor, or about its rows or columns."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from hoststep._ir import BOOL, F64, Value, tensor_sum
from hoststep._kernels.tracing.traced import Dims, RuleError, Run, Traced, as_float, named

Dim = int | Sequence[int] | None


@named("dim", "ndimension")
def _dim(input: Traced) -> int:
    return input.ndim


@named("size")
def _size(input: Traced, dim: int | None = None) -> Any:
    return input.shape if dim is None else input.shape[dim]


@named("numel", "nelement")
def _numel(input: Traced) -> Any:
    input.run.reads_shape = True
    input.assume_shape()
    return _count(input.run, input.counted_dims())


def _count(run: Run, dims: Dims) -> Any:
    if dims == run.all_dims:
        return run.number("weight.numel")
    return reduce(operator.mul, (run.number(f"weight.size{dim}") for dim in sorted(dims)), 1)


def _reduced_dims(input: Traced, dim: Dim, keepdim: bool) -> Dims:
    run, dims = input.run, input.counted_dims()
    listed = [dim] if isinstance(dim, int | Traced) else dim
    if not listed or not dims:
        return dims
    run.reads_shape, ndim = True, len(run.all_dims)
    if not all(isinstance(d, int) for d in listed):
        raise RuleError("dim cannot be an option; write a literal, such as dim=-1")
    if not all(-ndim <= d < ndim for d in listed):
        raise RuleError(
            f"dim={dim} is out of range for a {run.ndim}D weight; "
            "write `if weight.dim() > 1:` around this"
        )
    reduced = Dims(d % ndim for d in listed)
    if not keepdim and reduced != run.all_dims:
        raise RuleError("a reduction by row or column must keep its dimension; write keepdim=True")
    return dims & reduced


def _reduce(kind: str, input: Traced, dims: Dims, term: Callable[[Value], Value]) -> Traced:
    run = input.run
    if not dims:
        return run.apply(term, input)
    assert input.dims is not None
    value, left = as_float(input.value, run.type), input.dims - dims
    if value is run.given("weight"):
        value = run.given("seen weight")
    if kind == "sum" and dims == run.all_dims:
        return Traced(run, tensor_sum(term(value.to(F64))), left)
    result = Value("reduce", run.type, (term(value),), (kind, input.dims, dims))
    return Traced(run, result if left else result.to(F64), left)


@named("sum")
def _sum(input: Traced, dim: Dim = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    return _reduce("sum", input.to(dtype), _reduced_dims(input, dim, keepdim), lambda x: x)


@named("mean")
def _mean(input: Traced, dim: Dim = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    count = _count(input.run, _reduced_dims(input, dim, keepdim))
    return _sum(input, dim, keepdim, dtype=dtype) / count


@named("var")
def _var(
    input: Traced,
    dim: Dim = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    if isinstance(dim, bool):  # torch's older spelling, x.var(False).
        return _var(input, None, dim)
    count = _count(input.run, _reduced_dims(input, dim, keepdim))
    squares = (input - _mean(input, dim, True)).square()
    return _sum(squares, dim, keepdim) / (count - (unbiased if correction is None else correction))


@named("std")
def _std(input: Traced, *args: Any, **kwargs: Any) -> Any:
    return _var(input, *args, **kwargs).sqrt()


@named("count_nonzero")
def _count_nonzero(input: Traced, dim: Dim = None) -> Traced:
    return _sum(input.bool(), dim)


@named("any")
def _any(input: Traced, dim: Dim = None, keepdim: bool = False) -> Any:
    return _sum(input.bool(), dim, keepdim) > 0


@named("all")
def _all(input: Traced, dim: Dim = None, keepdim: bool = False) -> Any:
    return ~_any(~input.bool(), dim, keepdim)


@named("amax")
def _amax(input: Traced, dim: Dim = None, keepdim: bool = False) -> Any:
    if input.value.type is BOOL:
        return _any(input, dim, keepdim)
    return _reduce("amax", input, _reduced_dims(input, dim, keepdim), lambda x: x)


@named("amin")
def _amin(input: Traced, dim: Dim = None, keepdim: bool = False) -> Any:
    if input.value.type is BOOL:
        return _all(input, dim, keepdim)
    return -_amax(-input, dim, keepdim)


@named("max")
def _max(input: Traced, other: Any = None, *rest: Any, **by_dim: Any) -> Any:
    if by_dim or rest or isinstance(other, int):
        raise RuleError("max along a dimension also gives indices; write amax")
    return _amax(input) if other is None else input.maximum(other)


@named("min")
def _min(input: Traced, other: Any = None, *rest: Any, **by_dim: Any) -> Any:
    if by_dim or rest or isinstance(other, int):
        raise RuleError("min along a dimension also gives indices; write amin")
    return _amin(input) if other is None else input.minimum(other)


@named("norm")
def _norm(
    input: Traced, p: Any = 2, dim: Dim = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    input, dims = input.to(dtype), _reduced_dims(input, dim, keepdim)
    if isinstance(p, Traced) or p not in (None, "fro", 1, 2, math.inf):
        raise RuleError("this norm is not supported; write a literal order of 1, 2 or math.inf")
    if p in (1, math.inf):
        return _reduce("sum" if p == 1 else "amax", input, dims, abs)
    return _reduce("sum", input, dims, lambda x: x * x).sqrt()


@named("linalg_vector_norm")
def _vector_norm(x: Traced, ord: Any = 2, *args: Any, **kwargs: Any) -> Any:
    return _norm(x, ord, *args, **kwargs)


@named("linalg_norm")
def _linalg_norm(input: Traced, ord: Any = None, dim: Dim = None, *args: Any, **kwargs: Any) -> Any:
    if ord not in (None, "fro") and len(_reduced_dims(input, dim, True)) > 1:
        raise RuleError(
            "with an order, torch.linalg.norm is a norm of matrices; write "
            "torch.linalg.vector_norm, or move it into a function decorated with "
            "hoststep.torch_call"
        )
    return _norm(input, ord, dim, *args, **kwargs)
