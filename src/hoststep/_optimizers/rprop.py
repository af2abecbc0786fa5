"""Rprop."""

import math
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._options import (
    FINITE,
    Within,
    above,
    number,
    several,
)

_ETAS = "two numbers, the first between 0 and 1 and the second above 1"


def _largest(value: Any) -> float:
    return math.inf if number(value) == math.inf else FINITE(value)


_LIMITS = {
    "etas": several(Within(above(0.0), 1.0, _ETAS), Within(above(1.0), math.inf, _ETAS)),
    "step_sizes": several(FINITE, _largest),
}


@builtin({"prev": State(), "step_size": State(nonnegative=True, init="lr", narrow=False)}, _LIMITS)
def Rprop(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-2,
    etas: tuple[float, float] = (0.5, 1.2),
    step_sizes: tuple[float, float] = (1e-6, 50),
    *,
    capturable: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
) -> Tensor:
    """Rprop (Riedmiller and Braun, 1993), with the arguments and state of `torch.optim.Rprop`.

    Each weight has its own step size, which starts at `lr` and stays within `step_sizes`. It grows
    by etas[1] while the gradient keeps its sign. When the sign changes it shrinks by etas[0], and
    the weight rests for a step. It is meant for full batches.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.Rprop([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    agreement = grad * state.prev
    factor = torch.where(
        agreement > 0, etas[1], torch.where(agreement < 0, etas[0], torch.ones_like(grad))
    )
    size = state.step_size = torch.clamp(state.step_size * factor, *step_sizes)
    grad = state.prev = torch.where(agreement < 0, 0.0, grad)
    return weight - grad.sign() * size
