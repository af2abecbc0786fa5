"""Schedule-free AdamW."""

import math
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.modes import TrainsAndEvaluates
from hoststep._options import FINITE, SIZE, Reader, Within, above, several

_STATES = {
    "z": State(narrow=False),  # It is a set of weights, and takes the same small steps.
    "exp_avg_sq": State(nonnegative=True),
    **dict.fromkeys(("k", "weight_sum", "scheduled_lr"), State(per="group")),
    "lr_max": State(per="group", init=-1.0),
}
_BETAS = "two numbers below 1, the first above 0 and the second at least 0"
_LIMITS: dict[str, Reader] = {
    "betas": several(Within(above(0.0), 1.0, _BETAS), Within(0.0, 1.0, _BETAS)),
    "warmup_steps": SIZE,
    "r": FINITE,
    "weight_lr_power": SIZE,
}


@builtin(_STATES, _LIMITS, base=TrainsAndEvaluates)
def AdamWScheduleFree(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 0.0025,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    warmup_steps: int = 0,
    r: float = 0.0,
    weight_lr_power: float = 2.0,
    foreach: bool | None = True,
) -> Tensor:
    """Schedule-free AdamW (Defazio et al., arXiv 2405.15682), with the arguments and state of the
    schedulefree package. It averages its steps, so it needs no schedule and no planned end.

    z takes Adam's steps, without momentum. x is their average, and is the model to evaluate and to
    ship. Gradients are taken at y, between the two. At step t, with Adam's bias-corrected v::

        z = z - lr (g / (sqrt(v) + eps) + weight_decay y)
        x = (1 - c) x + c z       # c is this step's share, by t^r max(lr)^weight_lr_power
        y = beta1 x + (1 - beta1) z

    `lr` rises linearly over `warmup_steps`. Call `train()` before the first step: it puts y in the
    model. `eval()` puts x there. A checkpoint may be saved in either mode.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = hoststep.AdamWScheduleFree([weight], lr=0.1)
        >>> optimizer.train()
        >>> weight.sum().backward()
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> weight.detach()
        tensor([0.8500, 0.8500])
    """
    beta1, beta2 = betas
    t = state.k = state.k + 1
    rate = state.scheduled_lr = lr * (t / warmup_steps if t < warmup_steps else 1.0)
    state.lr_max = max(rate, state.lr_max)
    share = t**r * max(state.lr_max, 0.0) ** weight_lr_power
    state.weight_sum = state.weight_sum + share
    c = share / state.weight_sum if state.weight_sum != 0 else 0.0

    state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * grad * grad
    root = torch.sqrt(state.exp_avg_sq) / math.sqrt(1 - beta2**t)
    direction = grad / (root + eps) + weight_decay * weight
    z = weight if state.step == 1 else state.z
    state.z = z - rate * direction
    # This is the new y, written without x.
    new: Tensor = weight + (c * (z - weight) + rate * (beta1 * (1 - c) - 1) * direction)
    return new
