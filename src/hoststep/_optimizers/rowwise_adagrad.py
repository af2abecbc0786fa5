"""RowwiseAdagrad."""

from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin


@builtin({"sum": State(nonnegative=True, per="row")}, sparse="named rows")
def RowwiseAdagrad(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-2,
    eps: float = 1e-10,
) -> Tensor:
    """Adagrad with one sum for each row, so that an embedding table needs next to no state::

        sum = sum + mean(g^2 along the last dimension)
        w = w - lr g / (sqrt(sum) + eps)

    A sparse gradient touches only the rows that it names. A vector counts as one row.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.RowwiseAdagrad([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    total = state.sum = state.sum + grad.square().mean(-1, keepdim=True)
    return weight - lr / (torch.sqrt(total) + eps) * grad
