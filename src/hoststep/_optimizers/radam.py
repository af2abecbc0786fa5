"""RAdam."""

from typing import Any

from torch import Tensor

from hoststep._optimizers.adam import AVERAGES, corrections, update_averages
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.decay import apply_decay


@builtin(AVERAGES)
def RAdam(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
) -> Tensor:
    """Rectified Adam (Liu et al., arXiv 1908.03265), with the arguments and state of torch's.

    v is an average of about n = N - 2 t beta2^t / (1 - beta2^t) squares, N = 2 / (1 - beta2) - 1.
    Until n exceeds 5, the step is lr times the bias-corrected m. After that it is Adam's, times::

        sqrt((n - 4) (n - 2) N / ((N - 4) (N - 2) n))

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.RAdam([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    weight, grad = apply_decay(weight, grad, lr, weight_decay, decoupled_weight_decay)
    mean, square = update_averages(grad, state, betas)
    of_mean, of_root = corrections(state, betas)
    limit, decayed = 2 / (1 - betas[1]) - 1, betas[1] ** state.step
    length = limit - 2 * state.step * decayed / (1 - decayed)
    if length <= 5:
        return weight - lr / of_mean * mean
    variance = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    rate: float = lr / of_mean * variance**0.5 * of_root
    return weight - rate * (mean / (square.sqrt() + eps))
