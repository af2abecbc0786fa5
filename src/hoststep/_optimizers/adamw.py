"""AdamW."""

from typing import Any

from torch import Tensor

from hoststep._optimizers.adam import STATES, Adam
from hoststep._optimizers.builtin import builtin


@builtin(STATES, base=Adam, fixed={"decoupled_weight_decay": True})
def AdamW(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    *,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    decoupled_weight_decay: bool = True,
    bias_correction: bool = True,
) -> Tensor:
    """Adam with decoupled weight decay (Loshchilov and Hutter, arXiv 1711.05101).

    It has the arguments and state of `torch.optim.AdamW`. The weight is multiplied by
    1 - lr * weight_decay, and then takes Adam's step on the plain gradient. For transformers,
    start from betas=(0.9, 0.95) and weight_decay=0.1, with no decay on norms and biases.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = hoststep.AdamW([weight], lr=0.1, weight_decay=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.8900, 0.8900])
    """
    options = {"decoupled_weight_decay": decoupled_weight_decay, "bias_correction": bias_correction}
    new: Tensor = Adam.rule(weight, grad, state, lr, betas, eps, weight_decay, amsgrad, **options)
    return new
