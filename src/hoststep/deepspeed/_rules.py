"""The rules behind DeepSpeed's ops and classes: hoststep's own, and two that only DeepSpeed has."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hoststep._ir import F32, from_half, to_half
from hoststep._kernels import Rule, Trace
from hoststep._optimizers.adagrad import Adagrad
from hoststep._optimizers.adam import AVERAGES, Adam, corrections, update_averages
from hoststep._optimizers.lamb import trust_ratio
from hoststep._optimizers.lion import Lion

_HALF_UNDERFLOW = 2.0**-25
"""How far fp16 rounds a number below its normal range."""
_RUN_TIME = {
    "lr": 0.5,
    "betas": (0.5, 0.5),
    "eps": 0.5,
    "weight_decay": 0.5,
    "coefficients": (0.5, 0.5),
}


@dataclass(frozen=True, eq=False)
class Variant:
    """A rule with its flags set."""

    trace: Trace
    moments: tuple[str, ...]
    """As the rule names them."""
    corrected: bool


def _variant(rule: Rule, **flags: Any) -> Variant:
    options: Mapping[str, Any] = (
        {name: p.default for name, p in rule.parameters.items()} | _RUN_TIME | flags
    )
    trace, _ = rule.trace(options, 1, F32)
    return Variant(
        trace,
        tuple(name for name in rule.states if name in trace.states),
        flags.get("bias_correction", False),
    )


def UncorrectedLamb(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    coefficients: tuple[float, float],
    bias_correction: bool,
    eps_inside_sqrt: bool,
) -> Tensor:
    """The direction is made from the raw moments, and the bias correction scales the step."""
    mean, square = update_averages(grad, state, betas)
    of_mean, of_root = corrections(state, betas, bias_correction)
    spread = (square + eps).sqrt() if eps_inside_sqrt else square.sqrt() + eps
    direction = mean / spread + weight_decay * weight
    return (
        weight - lr * of_root / of_mean * trust_ratio(weight, direction, *coefficients) * direction
    )


def _earlier_averages(
    grad: Tensor, state: Any, betas: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    beta1, beta2 = betas
    square = (state.exp_avg_sq - (1 - beta2) * grad * grad) / beta2
    # Rounding can leave a negative square, whose root would be NaN at the next step.
    return (state.exp_avg - (1 - beta1) * grad) / beta1, square.clamp(min=0)


def _unrounded(
    grad: Tensor, state: Any, betas: tuple[float, float], decoupled: bool
) -> tuple[Tensor, Tensor]:
    """The step divided by its moments before they were rounded to fp16, where they underflow."""
    if decoupled:
        earlier: tuple[Any, ...] = _earlier_averages(grad, state, betas)
        mean, square = (x.run.apply(lambda value: from_half(to_half(value)), x) for x in earlier)
        return update_averages(grad, SimpleNamespace(exp_avg=mean, exp_avg_sq=square), betas)
    # With L2 decay the gradient depends on the weight that is sought. Only at the first step does
    # the mean give it away.
    mean, square = state.exp_avg, state.exp_avg_sq
    if state.step == 1:
        first = (1 - betas[1]) * (mean / (1 - betas[0])) ** 2
        return mean, first.clamp(square - _HALF_UNDERFLOW, square + _HALF_UNDERFLOW)
    return mean, torch.where((square == 0) & (mean.abs() > 0), math.nan, square)


def InverseAdam(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    bias_correction: bool,
    half_moments: bool,
) -> Tensor:
    """Adam's step, run backwards. Where the earlier value cannot be known, this is not finite."""
    stored = state.exp_avg, state.exp_avg_sq
    mean, square = _unrounded(grad, state, betas, decoupled) if half_moments else stored
    of_mean, of_root = corrections(state, betas, bias_correction)
    weight = weight + lr / of_mean * mean / (square.sqrt() / of_root + eps)
    if decoupled:
        weight = weight / (1 - lr * weight_decay)
    else:
        grad = grad + weight_decay * weight
    state.exp_avg, state.exp_avg_sq = _earlier_averages(grad, state, betas)
    return weight


@cache
def adam(decoupled: bool, corrected: bool) -> Variant:
    return _variant(Adam._rule, decoupled_weight_decay=decoupled, bias_correction=corrected)


@cache
def inverse_adam(decoupled: bool, corrected: bool, half_moments: bool) -> Variant:
    rule = Rule(InverseAdam, AVERAGES, sealed=True)
    return _variant(rule, decoupled=decoupled, bias_correction=corrected, half_moments=half_moments)


@cache
def lion() -> Variant:
    return _variant(Lion._rule)


@cache
def adagrad() -> Variant:
    return _variant(Adagrad._rule)


@cache
def lamb(corrected: bool, eps_inside_sqrt: bool) -> Variant:
    rule = Rule(UncorrectedLamb, AVERAGES, sealed=True)
    return _variant(rule, bias_correction=corrected, eps_inside_sqrt=eps_inside_sqrt)
