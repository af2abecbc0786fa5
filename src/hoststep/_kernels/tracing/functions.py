"""exp, log, pow and their kin in a rule: C's library for numbers, and the IR's own for tensors.

A tensor's function stays one "function" value until the rule's paths have been merged.
"""

import operator
from functools import partial, reduce
from typing import Any

import torch

from hoststep._ir import F32, F64, Value, libm
from hoststep._ir.functions import FUNCTIONS, nearest
from hoststep._kernels.tracing.operations import apply, is_number, rounded_to_float32, where
from hoststep._kernels.tracing.traced import OPERATIONS, RuleError, Traced, named, run_of

_LONGEST_PRODUCT = 64
_OF_LIBM = "exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "tanh"
OF_LIBM = *_OF_LIBM, "atan", "atan2", "erf", "floor", "ceil", "trunc"


def _call(name: str, *arguments: Value) -> Value:
    return Value("function", arguments[0].type, arguments, name)


def function_of(name: str, *operands: Any) -> Traced:
    if all(map(is_number, operands)):
        return apply(partial(libm, name), *operands)
    if name not in FUNCTIONS:
        raise RuleError(
            f"{name} of a tensor is not supported in a rule, only of options and state.step; "
            "move it into a function decorated with hoststep.torch_call"
        )
    return apply(partial(_call, name), *operands)


OPERATIONS |= {name: partial(function_of, name) for name in OF_LIBM}


@named("sigmoid", "special_expit")
def _sigmoid(input: Any) -> Any:
    return 1 / (1 + (-input).exp()) if is_number(input) else function_of("sigmoid", input)


@named("round")
def _round(input: Any, decimals: int | None = None) -> Traced:
    if decimals:
        raise RuleError("a rule rounds only to whole numbers; write (x * 10).round() / 10")
    return apply(nearest, input) if is_number(input) else function_of("round", input)


@named("floor_divide")
def _floor_divide(input: Any, other: Any) -> Any:
    return function_of("floor", (input - _remainder(input, other)) / other + 0.5)


@named("remainder")
def _remainder(input: Any, other: Any) -> Any:
    rest = function_of("fmod", input, other)
    return where((rest != 0) & ((rest < 0) ^ (other < 0)), rest + other, rest)


def _product(input: Traced, exponent: float) -> Any:
    """A power in steps of a quarter, by products and square roots, which are faster."""
    whole, quarters = divmod(int(abs(exponent) * 4), 4)
    root = input.sqrt()
    factors = [input] * whole + [root] * (quarters // 2) + [root.sqrt()] * (quarters % 2)
    power = reduce(operator.mul, factors).clone() if factors else input.float().ones_like()
    return power.reciprocal() if exponent < 0 else power


@named("pow")
def _pow(input: Any, exponent: Any) -> Any:
    if isinstance(exponent, torch.Tensor):
        exponent = float(exponent)
    is_literal = not isinstance(exponent, Traced)
    if is_literal and exponent == 0.5:
        return input.sqrt()
    if is_number(input) and is_number(exponent):
        return function_of("pow", input, exponent)
    if is_literal and abs(exponent) <= _LONGEST_PRODUCT and not exponent * 4 % 1:
        return _product(input, exponent)
    run = run_of(input, exponent)
    input, exponent = run.take(input), run.take(exponent)
    if run.type is F64 or bool(input.dims) == bool(exponent.dims):
        return function_of("pow", input, exponent)
    # One operand is a double. A power would magnify the error of rounding it to fp32.
    if input.dims:
        return function_of("pow", input, exponent, exponent - rounded_to_float32(exponent))
    wide = _call("pow", input.read(F64, in_kernel=True), exponent.read(F64, in_kernel=True))
    return Traced(run, wide.to(F32), exponent.dims)
