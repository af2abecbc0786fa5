"""Muon."""

import math
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import State, torch_call
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.newton_schulz import orthogonalised
from hoststep._options import FINITE, FLAG, HeldIfUsed, Reader, number, one_of, several


def _iterations(value: Any) -> float:
    if number(value) not in range(100):
        raise ValueError("a whole number below 100")
    return number(value)


_LIMITS: dict[str, Reader] = {
    "ns_coefficients": several(FINITE, FINITE, FINITE),
    "ns_steps": _iterations,
    "adjust_lr_fn": one_of(None, "original", "match_rms_adamw", "spectral_unclamped"),
    "as_matrix": HeldIfUsed(one_of(None, "flatten", "batch")),
    "transposed": HeldIfUsed(FLAG),
}


@torch_call(batched=True)
def _orthogonalise(updates: Tensor, flatten: bool, *settings: Any) -> Tensor:
    matrices = updates.flatten(2) if flatten else updates.flatten(0, -3)
    return orthogonalised(matrices, *settings).reshape(updates.shape)


def _sides(shape: Any, as_matrix: str | None) -> tuple[Any, Any]:
    """The rows and the columns of each of a weight's matrices."""
    if len(shape) < 2:
        raise ValueError(
            f"Muon takes only 2D weights, and this is {len(shape)}D; give it to AdamW, "
            "as hoststep.muon_groups(model) does"
        )
    if len(shape) > 2 and as_matrix is None:
        raise ValueError(
            f"Muon takes only 2D weights, and this is {len(shape)}D; give it to AdamW, or pass "
            'as_matrix="flatten" for a convolution and "batch" for stacked experts'
        )
    return (shape[0], math.prod(shape[1:])) if as_matrix == "flatten" else (shape[-2], shape[-1])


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
    *,
    as_matrix: str | None = None,
    transposed: bool = False,
) -> Tensor:
    """Muon (Jordan et al., 2024), for matrices, with the arguments and state of `torch.optim.Muon`.

    It steps along the momentum with its singular values all brought near 1::

        b = momentum b + (1 - momentum) g
        u = momentum b + (1 - momentum) g      # or, without nesterov: b
        w = w (1 - lr weight_decay) - lr scale orthogonalise(u)

    Give embeddings, the output layer, biases and norms to `AdamW`, as `muon_groups` does.

    Args:
        adjust_lr_fn: for R outputs and C inputs, scale is sqrt(max(1, R / C)) by default,
            0.2 sqrt(max(R, C)) with "match_rms_adamw", and sqrt(R / C) with "spectral_unclamped".
        as_matrix: how to read a weight of more dimensions. "flatten" joins all but the first, as
            for a convolution. "batch" takes the last two as each matrix, as for stacked experts.
        transposed: the rows are the inputs, as in transformers' Conv1D. It swaps R and C.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(1, 1, requires_grad=True)
        >>> weight.sum().backward()
        >>> hoststep.Muon([weight], lr=0.1).step()
        >>> weight.detach().round(decimals=2)
        tensor([[0.9200]])
    """
    rows, columns = _sides(weight.shape, as_matrix)
    outputs, inputs = (columns, rows) if transposed else (rows, columns)
    mean = state.momentum_buffer = torch.lerp(state.momentum_buffer, grad, 1 - momentum)
    update = torch.lerp(grad, mean, momentum) if nesterov else mean
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * max(outputs, inputs) ** 0.5
    elif adjust_lr_fn == "spectral_unclamped":
        scale = (outputs / inputs) ** 0.5
    else:
        scale = max(1, outputs / inputs) ** 0.5
    direction = _orthogonalise(update, as_matrix == "flatten", *ns_coefficients, ns_steps, eps)
    rate: float = lr * scale
    return weight * (1 - lr * weight_decay) - rate * direction
