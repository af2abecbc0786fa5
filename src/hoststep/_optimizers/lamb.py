"""LAMB."""

import math
from typing import Any

import torch
from torch import Tensor

from hoststep._optimizers.adam import AVERAGES, corrections, update_averages
from hoststep._optimizers.builtin import builtin
from hoststep._options import (
    number,
    optional,
    several,
)


def _bounds(value: Any) -> tuple[float, float]:
    low, high = several(number, number)(value)
    if not 0 <= low <= high or low == math.inf:
        raise ValueError("None or (low, high), with 0 <= low <= high")
    return low, high


def trust_ratio(weight: Tensor, direction: Tensor, low: float, high: float) -> Tensor:
    size, length = weight.norm(), direction.norm()
    # Once gradients stop, the direction dwindles until the ratio would overflow. The limit leaves
    # room for the learning rate.
    ratio = (size / length).clamp(low, high).clamp(max=torch.finfo(weight.dtype).max / 2**16)
    return torch.where((size == 0) | (length == 0), 1.0, ratio)


@builtin(AVERAGES, {"trust_bounds": optional(_bounds)})
def Lamb(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    bias_correction: bool = True,
    trust_bounds: tuple[float, float] | None = None,
) -> Tensor:
    """LAMB (You et al., arXiv 1904.00962): Adam's direction, sized to each tensor's own norm.

    With Adam's bias-corrected moments m and v::

        u = m / (sqrt(v) + eps) + weight_decay w
        w = w - lr (|w| / |u|) u

    The trust ratio |w| / |u| is clamped to `trust_bounds`, and is 1 if either norm is zero.
    `lr` is the fraction by which a tensor changes at each step. It is meant for large batches.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = hoststep.Lamb([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    mean, square = update_averages(grad, state, betas)
    of_mean, of_root = corrections(state, betas, bias_correction)
    direction = mean / of_mean / (square.sqrt() / of_root + eps) + weight_decay * weight
    return weight - lr * trust_ratio(weight, direction, *trust_bounds or (0, math.inf)) * direction
