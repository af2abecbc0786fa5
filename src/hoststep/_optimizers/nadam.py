"""NAdam."""

from typing import Any

from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.adam import AVERAGES, corrections, update_averages
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.decay import apply_decay
from hoststep._options import SIZE


@builtin({"mu_product": State(init=1.0, per="tensor")} | AVERAGES, {"momentum_decay": SIZE})
def NAdam(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    momentum_decay: float = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
) -> Tensor:
    """Adam with Nesterov's momentum (Dozat, 2016), with the arguments and state of torch's.

    With Adam's m, its bias-corrected v, and P(t) the product of mu(1) to mu(t)::

        mu(t) = beta1 (1 - 0.96^(t momentum_decay) / 2)
        w = w - lr (mu(t + 1) m / (1 - P(t + 1)) + (1 - mu(t)) g / (1 - P(t))) / (sqrt(v) + eps)

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.NAdam([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.8944, 0.8944])
    """
    weight, grad = apply_decay(weight, grad, lr, weight_decay, decoupled_weight_decay)
    mean, square = update_averages(grad, state, betas)
    mu, next_mu = (
        betas[0] * (1 - 0.96 ** (t * momentum_decay) / 2) for t in (state.step, state.step + 1)
    )
    product = state.mu_product = state.mu_product * mu
    ahead: Tensor = (
        lr * next_mu / (1 - product * next_mu) * mean + lr * (1 - mu) / (1 - product) * grad
    )
    return weight - ahead / (square.sqrt() / corrections(state, betas)[1] + eps)
