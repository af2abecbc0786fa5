"""Lion."""

from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin


@builtin({"exp_avg": State()})
def Lion(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
) -> Tensor:
    """Lion (Chen et al., arXiv 2302.06675): the sign of a momentum, with half of Adam's state.

    With sign(0) = 0::

        w = w (1 - lr weight_decay) - lr sign(beta1 m + (1 - beta1) g)
        m = beta2 m + (1 - beta2) g

    Every weight moves by a whole `lr`. So take AdamW's learning rate divided by 3 to 10, and its
    decay multiplied by the same factor.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = hoststep.Lion([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    beta1, beta2 = betas
    direction = torch.sign(beta1 * state.exp_avg + (1 - beta1) * grad)
    state.exp_avg = beta2 * state.exp_avg + (1 - beta2) * grad
    return weight * (1 - lr * weight_decay) - lr * direction
