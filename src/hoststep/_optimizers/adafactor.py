"""Adafactor."""

import math
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._options import (
    FINITE,
    FLAG,
    SIZE,
    HeldIfUsed,
    Reader,
    Within,
    above,
    optional,
    several,
)

_STATES = {
    "row_var": State(nonnegative=True, per="row"),
    "col_var": State(nonnegative=True, per="column"),
    "variance": State(nonnegative=True),
}
_LIMITS: dict[str, Reader] = {
    "beta2_decay": Within(FINITE.low, above(0.0), "finite and not positive"),
    "eps": several(optional(SIZE), SIZE),
    "d": Within(1.0, math.inf, "finite and at least 1"),
    **dict.fromkeys(("scale_parameter", "relative_step", "warmup_init"), HeldIfUsed(FLAG)),
}


def rms(values: Tensor) -> Tensor:
    result: Tensor = values.norm() / values.numel() ** 0.5
    return result


@builtin(_STATES, _LIMITS)
def Adafactor(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: float = 0.0,
    *,
    foreach: bool | None = None,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
) -> Tensor:
    """Adafactor (Shazeer and Stern, arXiv 1804.04235), with the arguments and state of torch's.

    A matrix keeps averages of g^2 only for its rows and its columns, R and C, each at the rate
    t^beta2_decay. A vector keeps the whole of v::

        v = R C / max(mean(R), eps1)
        u = g / max(sqrt(v), eps1)
        w = w (1 - lr weight_decay) - max(eps2, rms(w)) min(lr, 1 / sqrt(t)) u / max(1, rms(u) / d)

    eps1 is by default the epsilon of the arithmetic, which is fp32's for 16-bit weights too.

    Changing any of these three gives the recipes of transformers' Adafactor. As there, eps1 is
    then added to g^2 and is 1e-30 by default, and weight decay is scaled as the step is.

    Args:
        scale_parameter: False leaves out the factor max(eps2, rms(w)).
        relative_step: False takes `lr` as it is, and not min(lr, 1 / sqrt(t)).
        warmup_init: True takes min(t / 10^6, 1 / sqrt(t)), whatever `lr` is.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.Adafactor([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    if warmup_init and not relative_step:
        raise ValueError("warmup_init=True needs relative_step=True")
    as_torch = scale_parameter and relative_step and not warmup_init
    least = (torch.finfo(weight.dtype).eps if as_torch else 1e-30) if eps[0] is None else eps[0]
    rate, square = state.step**beta2_decay, grad * grad if as_torch else grad * grad + least
    if weight.dim() > 1:
        rows = state.row_var = torch.lerp(state.row_var, square.mean(-1, keepdim=True), rate)
        columns = state.col_var = torch.lerp(state.col_var, square.mean(-2, keepdim=True), rate)
        # The roots are taken before the product, so the kernels divide nothing.
        scale = (rows / rows.mean(-2, keepdim=True).clamp(min=least)).rsqrt() * columns.rsqrt()
    else:
        state.variance = torch.lerp(state.variance, square, rate)
        scale = state.variance.rsqrt()
    direction: Tensor = grad * scale.clamp(max=1 / least if least else math.inf)
    size: Any = lr
    if relative_step:
        size = min(1e-6 * state.step if warmup_init else lr, state.step**-0.5)
    if scale_parameter:
        size = rms(weight).clamp(min=eps[1]) * size
    decayed: Tensor = weight * (1 - (lr if as_torch else size) * weight_decay)
    new: Tensor = decayed - size / (rms(direction) / d).clamp(min=1) * direction
    return new
