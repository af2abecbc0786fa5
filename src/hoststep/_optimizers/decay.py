"""Weight decay, as torch.optim's rules apply it."""

from torch import Tensor


def penalized(grad: Tensor, weight: Tensor, decay: float) -> Tensor:
    """The gradient with the L2 penalty's added."""
    return grad + decay * weight if decay != 0 else grad


def apply_decay(
    weight: Tensor, grad: Tensor, lr: float, decay: float, decoupled: bool
) -> tuple[Tensor, Tensor]:
    if decoupled:
        return weight * (1 - lr * decay), grad
    return weight, penalized(grad, weight, decay)
