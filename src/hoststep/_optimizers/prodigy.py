"""Prodigy."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State, torch_call
from hoststep._kernels.tracing.totals import total
from hoststep._optim.optimizer import HostOptimizer
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.decay import penalized
from hoststep._options import FRACTION, Reader, Within, above, number, optional
from hoststep._placement import shards

_STATES = {
    "exp_avg": State(),
    "exp_avg_sq": State(nonnegative=True),
    "s": State(narrow=False),  # Rounding noise would add to |s| for thousands of steps.
    "p0": State(narrow=False),  # The weights differ from it by only `d0` at first.
    "s_slice": State(opaque=True),
    "p0_slice": State(opaque=True),
    **dict.fromkeys(("d", "d_max", "d_hat"), State(per="optimizer", init="d0")),
    **dict.fromkeys(("d_numerator", "d_denom", "k"), State(per="optimizer")),
}


def _growth(value: Any) -> float:
    if not number(value) > 0:
        raise ValueError("positive")
    return number(value)


def _stride(value: Any) -> int:
    """An int, so that a step without slices is traced without their torch call."""
    if Within(1, math.inf, "a whole number, and at least 1")(value) % 1:
        raise ValueError("a whole number")
    return int(number(value))


_LIMITS: dict[str, Reader] = {
    **dict.fromkeys(("eps", "d0", "d_coef"), Within(above(0.0), math.inf, "finite and positive")),
    "beta3": optional(FRACTION),
    "growth_rate": _growth,
    "slice_p": _stride,
}


class _ChecksShards(HostOptimizer):
    @staticmethod
    def _check_group(group: Mapping[str, Any]) -> None:
        if group.get("fsdp_in_use") and not all(map(shards.is_sharded, group["params"])):
            raise ValueError(
                "Invalid fsdp_in_use=True: Prodigy sums over ranks only for DTensors, as FSDP2's "
                "fully_shard makes them, and these weights are plain tensors"
            )


@torch_call(results=4)
def _on_slices(
    weight: Tensor, grad: Tensor, s: Any, p0: Any, stride: int, step: int, keep: float, gain: float
) -> tuple[Tensor, ...]:
    """s, p0 and the two sums, on every `stride`th element. A sum is spread over the whole shape."""
    some, slope = weight.flatten()[::stride], grad.flatten()[::stride]
    if p0 is None or step == 1:
        s, p0 = torch.zeros_like(some), some.clone()
    s = keep * s + gain * slope
    sums = torch.dot(slope, p0 - some), s.abs().sum()
    return s, p0, *((value / weight.numel()).expand(weight.shape) for value in sums)


@builtin(_STATES, _LIMITS, base=_ChecksShards)
def Prodigy(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    beta3: float | None = None,
    eps: float = 1e-8,
    weight_decay: float = 0,
    decouple: bool = True,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: float = 1e-6,
    d_coef: float = 1.0,
    growth_rate: float = math.inf,
    fsdp_in_use: bool = False,
    slice_p: int = 1,
) -> Tensor:
    """Prodigy (Mishchenko and Defazio, arXiv 2306.06101), with prodigyopt's arguments and state.

    It is Adam that finds its own learning rate, d, which each param group holds as "d". Leave `lr`
    at 1, or schedule it down from there. The sums are over all weights, groups and ranks::

        m = beta1 m + (1 - beta1) d g
        v = beta2 v + (1 - beta2) d^2 g^2
        s = beta3 s + lr d^2 g
        r = beta3 r + lr d^2 sum(g (w0 - w))
        d' = max(d, d_coef r / sum(|s|))
        w = w (1 - lr d weight_decay) - lr d m / (sqrt(v) + d' eps)

    Groups may differ in `lr`. One with lr=0 adds nothing to the sums and does not move, where
    prodigyopt would still decay it.

    Args:
        beta3: by default sqrt(beta2).
        decouple: False adds the decay to the gradient, as Adam does.
        safeguard_warmup: leaves `lr` out of s, so that a warm-up does not inflate d.
        growth_rate: d grows by at most this factor in a step.
        fsdp_in_use: asserts that the weights are DTensors. Their shards are summed without it too.
        slice_p: keeps s and w0 for only one element in this many. That halves the state, and
            makes the step slower, as torch then does that part.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = hoststep.Prodigy([weight], d0=0.01)
        >>> weight.sum().backward()
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> round(optimizer.param_groups[0]["d"], 4)
        0.0158
    """
    (beta1, beta2), d, k = betas, state.d, state.k
    beta3 = beta2**0.5 if beta3 is None else beta3
    rate = d * max(lr, 0.0)
    if use_bias_correction:
        rate = rate * (1 - beta2 ** (k + 1)) ** 0.5 / (1 - beta1 ** (k + 1))
    grad = grad if decouple else penalized(grad, weight, weight_decay)
    # A group at rest keeps its state. It still reads and writes it, so that the state exists.
    keep1, keep2, keep3 = (beta1, beta2, beta3) if lr > 0 else (1.0, 1.0, 1.0)
    grad = grad if lr > 0 else torch.zeros_like(grad)
    state.exp_avg = keep1 * state.exp_avg + d * (1 - beta1) * grad
    state.exp_avg_sq = keep2 * state.exp_avg_sq + d * d * (1 - beta2) * grad * grad

    gain = d / d0 * (d if safeguard_warmup else rate)  # Dividing by d0 keeps s from underflowing.
    if slice_p > 1:
        state.s_slice, state.p0_slice, progress, size = _on_slices(
            weight, grad, state.s_slice, state.p0_slice, slice_p, state.step, keep3, gain
        )
    else:
        state.p0 = weight if state.step == 1 else state.p0
        state.s = keep3 * state.s + gain * grad
        progress, size = grad * (state.p0 - weight), state.s.abs()
    numerator = beta3 * state.d_numerator + total(d / d0 * rate * progress.sum())
    denominator = total((lr > 0) * size.sum())

    estimate = d_coef * numerator / denominator
    grown = estimate.clamp(min=d) if d == d0 else d
    largest = estimate.clamp(min=state.d_max)
    moves = denominator != 0  # Nothing changes until there has been a gradient to learn from.
    state.d = torch.where(moves, largest.clamp(max=grown * growth_rate), d)
    state.d_max = torch.where(moves, largest, state.d_max)
    state.d_hat = torch.where(moves, estimate, state.d_hat)
    state.d_numerator = torch.where(moves, numerator, state.d_numerator)
    state.d_denom = torch.where(moves, denominator, state.d_denom)
    state.k, rate = k + moves, rate * moves

    mean = state.exp_avg if beta1 != 0 else state.d * grad
    decayed = weight * (1 - rate * weight_decay) if decouple else weight
    new: Tensor = decayed - rate * mean / (state.exp_avg_sq.sqrt() + state.d * eps)
    return new
