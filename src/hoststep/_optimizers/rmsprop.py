"""RMSprop."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.decay import penalized
from hoststep._options import SIZE

_STATES = {"square_avg": State(nonnegative=True), "momentum_buffer": State(), "grad_avg": State()}


def _check(options: Mapping[str, Any]) -> None:
    if options["centered"] and options["state_dtype"] not in (None, torch.float32):
        raise ValueError(
            "centered=True subtracts two averages that are nearly equal, and rounding noise would "
            "swamp the difference; leave state_dtype at its default"
        )


@builtin(_STATES, {"alpha": SIZE}, check=_check)
def RMSprop(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0,
    momentum: float = 0,
    centered: bool = False,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
) -> Tensor:
    """RMSprop (Tieleman and Hinton, 2012), with the arguments and state of `torch.optim.RMSprop`.

    With g the gradient plus `weight_decay` times the weight::

        v = alpha v + (1 - alpha) g^2
        b = momentum b + g / (sqrt(v) + eps)
        w = w - lr b

    `centered` takes the square of the average of g from v, which leaves its variance.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.RMSprop([weight], lr=0.01).step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    grad = penalized(grad, weight, weight_decay)
    square = state.square_avg = alpha * state.square_avg + (1 - alpha) * grad * grad
    if centered:
        state.grad_avg = torch.lerp(state.grad_avg, grad, 1 - alpha)
        square = square - state.grad_avg**2
    direction = grad / (torch.sqrt(square) + eps)
    if momentum > 0:
        direction = state.momentum_buffer = momentum * state.momentum_buffer + direction
    return weight - lr * direction
