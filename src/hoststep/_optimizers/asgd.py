"""ASGD."""

from typing import Any

from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.decay import penalized

_STATES = {
    "eta": State(init="lr", per="tensor"),
    "mu": State(init=1.0, per="tensor"),
    "ax": State(narrow=False),  # It is the result of training.
}


@builtin(_STATES)
def ASGD(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-2,
    lambd: float = 1e-4,
    alpha: float = 0.75,
    t0: float = 1e6,
    weight_decay: float = 0,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
) -> Tensor:
    """Averaged SGD (Polyak and Juditsky, 1992), with the arguments and state of torch's.

    With g the gradient plus `weight_decay` times the weight::

        w = w (1 - lambd eta) - eta g
        eta = lr / (1 + lambd lr t)^alpha

    The state "ax" is the mean of the weights since step `t0`. It stays at full precision.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.ASGD([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    grad = penalized(grad, weight, weight_decay)
    eta: float = state.eta
    weight = weight * (1 - lambd * eta) - eta * grad
    state.ax = weight if state.mu == 1 else state.ax + state.mu * (weight - state.ax)
    state.eta = lr / (1 + lambd * lr * state.step) ** alpha
    state.mu = 1 / max(1, state.step - t0)
    return weight
