"""Adadelta."""

from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.decay import penalized
from hoststep._options import FRACTION

_STATES = {"square_avg": State(nonnegative=True), "acc_delta": State(nonnegative=True)}


@builtin(_STATES, {"rho": FRACTION})
def Adadelta(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0,
    foreach: bool | None = None,
    *,
    capturable: bool = False,
    differentiable: bool = False,
) -> Tensor:
    """Adadelta (Zeiler, arXiv 1212.5701), with the arguments and state of torch's.

    With g the gradient plus `weight_decay` times the weight::

        v = rho v + (1 - rho) g^2
        d = g sqrt((u + eps) / (v + eps))
        u = rho u + (1 - rho) d^2
        w = w - lr d

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.Adadelta([weight], lr=1.0).step()
        >>> weight.detach()
        tensor([0.9968, 0.9968])
    """
    grad = penalized(grad, weight, weight_decay)
    state.square_avg = rho * state.square_avg + (1 - rho) * grad * grad
    delta = torch.sqrt(state.acc_delta + eps) / torch.sqrt(state.square_avg + eps) * grad
    state.acc_delta = rho * state.acc_delta + (1 - rho) * delta * delta
    return weight - lr * delta
