"""Muon."""

from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State, torch_call
from hoststep._optimizers.builtin import builtin
from hoststep._options import (
    FINITE,
    number,
    one_of,
    several,
)


def _iterations(value: Any) -> float:
    if number(value) not in range(100):
        raise ValueError("a whole number below 100")
    return number(value)


_LIMITS = {
    "ns_coefficients": several(FINITE, FINITE, FINITE),
    "ns_steps": _iterations,
    "adjust_lr_fn": one_of(None, "original", "match_rms_adamw"),
}


@torch_call
def _orthogonalise(
    matrix: Tensor, a: float, b: float, c: float, steps: float, eps: float
) -> Tensor:
    """Newton-Schulz, in bf16: each turn maps a singular value s to a s + b s^3 + c s^5."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).bfloat16()  # Wide, so that x x^T is the smaller product.
    x = x / x.norm().clamp(min=eps)
    for _ in range(int(steps)):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


@builtin({"momentum_buffer": State()}, _LIMITS)
def Muon(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Tensor:
    """Muon (Jordan et al., 2024), for matrices, with the arguments and state of `torch.optim.Muon`.

    It steps along the momentum with its singular values all brought near 1::

        b = momentum b + (1 - momentum) g
        u = momentum b + (1 - momentum) g      # or, without nesterov: b
        w = w (1 - lr weight_decay) - lr scale orthogonalise(u)

    For R rows and C columns, scale is sqrt(max(1, R / C)), or with "match_rms_adamw"
    0.2 sqrt(max(R, C)). Give embeddings, the output layer, biases and norms to `AdamW`.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(1, 1, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.Muon([weight], lr=0.1).step()
        >>> weight.detach().round(decimals=2)
        tensor([[0.9200]])
    """
    if weight.dim() != 2:
        raise ValueError(
            f"Muon takes only 2D weights, and this is {weight.dim()}D; give it to AdamW"
        )
    mean = state.momentum_buffer = torch.lerp(state.momentum_buffer, grad, 1 - momentum)
    update = torch.lerp(grad, mean, momentum) if nesterov else mean
    rows, columns = weight.shape
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * max(rows, columns) ** 0.5
    else:
        scale = max(1, rows / columns) ** 0.5
    direction = _orthogonalise(update, *ns_coefficients, ns_steps, eps)
    rate: float = lr * scale
    return weight * (1 - lr * weight_decay) - rate * direction
