"""Adam, and the running averages that its relatives share."""

from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.decay import apply_decay

AVERAGES = {"exp_avg": State(), "exp_avg_sq": State(nonnegative=True)}
STATES = AVERAGES | {"max_exp_avg_sq": State(nonnegative=True)}


def update_averages(grad: Tensor, state: Any, betas: tuple[float, float]) -> tuple[Tensor, Tensor]:
    beta1, beta2 = betas
    state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * grad
    state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * grad * grad
    return state.exp_avg, state.exp_avg_sq


def corrections(state: Any, betas: tuple[float, float], wanted: bool = True) -> tuple[float, float]:
    """What the mean, and the root of the square, fall short by for having started at zero."""
    beta1, beta2 = betas
    return (1 - beta1**state.step, (1 - beta2**state.step) ** 0.5) if wanted else (1.0, 1.0)


@builtin(STATES)
def Adam(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    amsgrad: bool = False,
    *,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    decoupled_weight_decay: bool = False,
    bias_correction: bool = True,
) -> Tensor:
    """Adam (Kingma and Ba, arXiv 1412.6980), with the arguments and state of `torch.optim.Adam`.

    At step t, with g the gradient plus `weight_decay` times the weight::

        m = beta1 m + (1 - beta1) g
        v = beta2 v + (1 - beta2) g^2
        w = w - lr (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    `bias_correction=False` leaves out the two divisions. `amsgrad` uses the largest v so far.
    To regularise, prefer `AdamW`: here decay is weakest on the weights with large gradients.
    docs/reference.md describes the options that all of hoststep's optimizers share.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = hoststep.Adam([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    weight, grad = apply_decay(weight, grad, lr, weight_decay, decoupled_weight_decay)
    mean, square = update_averages(grad, state, betas)
    if amsgrad:
        square = state.max_exp_avg_sq = torch.maximum(square, state.max_exp_avg_sq)
    of_mean, of_root = corrections(state, betas, bias_correction)
    return weight - lr / of_mean * mean / (square.sqrt() / of_root + eps)
