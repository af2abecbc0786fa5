"""SparseAdam."""

from typing import Any

from torch import Tensor

from hoststep._optimizers.adam import AVERAGES, corrections, update_averages
from hoststep._optimizers.builtin import builtin


@builtin(AVERAGES, sparse="named rows")
def SparseAdam(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    maximize: bool = False,
) -> Tensor:
    """Adam for embeddings, with the arguments and state of `torch.optim.SparseAdam`.

    Only the rows that a sparse gradient names change, and only their m and v decay::

        w = w - lr sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + eps)

    A dense gradient names every row, so the rest of a model can share the optimizer.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.SparseAdam([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    mean, square = update_averages(grad, state, betas)
    of_mean, of_root = corrections(state, betas)
    return weight - lr * of_root / of_mean * mean / (square.sqrt() + eps)
