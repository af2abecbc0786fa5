"""Adagrad."""

from typing import Any

from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.decay import penalized
from hoststep._options import SIZE


@builtin(
    {"sum": State(nonnegative=True, init="initial_accumulator_value")},
    {"lr_decay": SIZE, "initial_accumulator_value": SIZE},
    sparse="named rows",
)
def Adagrad(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-2,
    lr_decay: float = 0,
    weight_decay: float = 0,
    initial_accumulator_value: float = 0,
    eps: float = 1e-10,
    foreach: bool | None = None,
    *,
    differentiable: bool = False,
    fused: bool | None = None,
) -> Tensor:
    """Adagrad (Duchi, Hazan and Singer, 2011), with the arguments and state of torch's.

    At step t, with g the gradient plus `weight_decay` times the weight::

        sum = sum + g^2
        w = w - lr / (1 + (t - 1) lr_decay) * g / (sqrt(sum) + eps)

    Steps only ever shrink, which suits embeddings whose rows are seen rarely. Sparse gradients
    touch only the rows that they name, and cannot be combined with `weight_decay`.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = hoststep.Adagrad([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    grad = penalized(grad, weight, weight_decay)
    total: Tensor = state.sum + grad * grad
    state.sum = total
    rate: float = lr / (1 + (state.step - 1) * lr_decay)
    return weight - rate * grad / (total.sqrt() + eps)
