"""Adamax."""

from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.decay import penalized


@builtin({"exp_avg": State(), "exp_inf": State(nonnegative=True)})
def Adamax(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    foreach: bool | None = None,
    *,
    differentiable: bool = False,
    capturable: bool = False,
) -> Tensor:
    """Adamax (Kingma and Ba, arXiv 1412.6980), with the arguments and state of torch's.

    With g the gradient plus `weight_decay` times the weight::

        m = beta1 m + (1 - beta1) g
        u = max(beta2 u, |g| + eps)
        w = w - lr / (1 - beta1^t) * m / u

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.Adamax([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    grad = penalized(grad, weight, weight_decay)
    beta1, beta2 = betas
    mean = state.exp_avg = torch.lerp(state.exp_avg, grad, 1 - beta1)
    peak = state.exp_inf = torch.maximum(beta2 * state.exp_inf, grad.abs() + eps)
    rate: float = lr / (1 - beta1**state.step)
    return weight - rate * mean / peak
