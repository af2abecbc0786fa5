"""CAME."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.adafactor import rms
from hoststep._optimizers.builtin import builtin
from hoststep._options import SIZE, AtStart, Reader, Within, above, read_option, several

_ROW, _COLUMN = State(nonnegative=True, per="row"), State(nonnegative=True, per="column")
_STATES = {
    "exp_avg": State(),
    "exp_avg_sq": State(nonnegative=True),
    "exp_avg_sq_row": _ROW,
    "exp_avg_sq_col": _COLUMN,
    "exp_avg_res_row": _ROW,
    "exp_avg_res_col": _COLUMN,
}
_BETA = Within(0.0, 1.0, "three numbers, each at least 0 and below 1")
_SCHEDULED_BETA = replace(_BETA, low=above(-1.0))
_LIMITS: dict[str, Reader] = {
    "eps": several(SIZE, SIZE),
    "clip_threshold": Within(above(0.0), SIZE.high, "finite and positive"),
    "betas": several(_SCHEDULED_BETA, _BETA, _BETA),
}


def _check_beta1(options: Mapping[str, Any]) -> None:
    read_option("betas", options["betas"], several(_BETA, _BETA, _BETA))


def _averaged(rows: Tensor, columns: Tensor, squares: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    return (
        beta * rows + (1 - beta) * squares.mean(-1, keepdim=True),
        beta * columns + (1 - beta) * squares.mean(-2, keepdim=True),
    )


def _normalised(values: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The factors apply in turn, since their product overflows where the gradient is zero."""
    return values * (rows.mean(-2, keepdim=True).sqrt() * rows.rsqrt()) * columns.rsqrt()


@builtin(_STATES, _LIMITS, check=AtStart(_check_beta1))
def CAME(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 2e-4,
    eps: tuple[float, float] = (1e-30, 1e-16),
    clip_threshold: float = 1.0,
    betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    weight_decay: float = 0.0,
) -> Tensor:
    """CAME (Luo et al., arXiv 2307.02047), with the arguments and state keys of came-pytorch.

    It is Adafactor with momentum, and it steps further where the updates agree with that momentum.
    F(x, beta) is the running average of x, which a matrix keeps only by row and by column::

        u = g / sqrt(F(g^2 + eps1, beta2))
        u = u / max(1, rms(u) / clip_threshold)
        m = beta1 m + (1 - beta1) u
        w = w (1 - lr weight_decay) - lr m / sqrt(F((u - m)^2 + eps2, beta3))

    A vector leaves out the last division. Nothing corrects the averages for starting at zero, so
    the first steps of a matrix are about ten times `lr`: warm it up.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.CAME([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9900, 0.9900])
    """
    beta1, beta2, beta3 = betas
    square = grad * grad + eps[0]
    if weight.dim() > 1:
        lines = _averaged(state.exp_avg_sq_row, state.exp_avg_sq_col, square, beta2)
        state.exp_avg_sq_row, state.exp_avg_sq_col = lines
        update = _normalised(grad, *lines)
    else:
        state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * square
        update = grad * torch.rsqrt(state.exp_avg_sq)
    update = update * (rms(update) / clip_threshold).clamp(min=1).reciprocal()
    direction: Tensor = beta1 * state.exp_avg + (1 - beta1) * update
    state.exp_avg = direction
    if weight.dim() > 1:
        instability = (update - direction).square() + eps[1]
        lines = _averaged(state.exp_avg_res_row, state.exp_avg_res_col, instability, beta3)
        state.exp_avg_res_row, state.exp_avg_res_col = lines
        direction = _normalised(direction, *lines)
    return weight * (1 - lr * weight_decay) - lr * direction
