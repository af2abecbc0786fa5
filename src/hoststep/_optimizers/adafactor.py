"""Adafactor."""

import math
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._options import (
    FINITE,
    SIZE,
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
}


def _rms(values: Tensor) -> Tensor:
    rms: Tensor = values.norm() / values.numel() ** 0.5
    return rms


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
) -> Tensor:
    """Adafactor (Shazeer and Stern, arXiv 1804.04235), with the arguments and state of torch's.

    A matrix keeps averages of g^2 only for its rows and its columns, R and C, each at the rate
    t^beta2_decay. A vector keeps the whole of v::

        v = R C / max(mean(R), eps1)
        u = g / max(sqrt(v), eps1)
        w = w (1 - lr weight_decay) - max(eps2, rms(w)) min(lr, 1 / sqrt(t)) u / max(1, rms(u) / d)

    eps1 is by default the epsilon of the arithmetic, which is fp32's for 16-bit weights too.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.Adafactor([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    least = torch.finfo(weight.dtype).eps if eps[0] is None else eps[0]
    rate, square = state.step**beta2_decay, grad * grad
    if weight.dim() > 1:
        rows = state.row_var = torch.lerp(state.row_var, square.mean(-1, keepdim=True), rate)
        columns = state.col_var = torch.lerp(state.col_var, square.mean(-2, keepdim=True), rate)
        # The roots are taken before the product, so the kernels divide nothing.
        scale = (rows / rows.mean(-2, keepdim=True).clamp(min=least)).rsqrt() * columns.rsqrt()
    else:
        state.variance = torch.lerp(state.variance, square, rate)
        scale = state.variance.rsqrt()
    direction: Tensor = grad * scale.clamp(max=1 / least if least else math.inf)
    size = _rms(weight).clamp(min=eps[1]) * min(lr, state.step**-0.5)
    return weight * (1 - lr * weight_decay) - size / (_rms(direction) / d).clamp(min=1) * direction
