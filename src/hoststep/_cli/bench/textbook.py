"""AdamW as a user would copy it from the paper, with no thought for speed."""

from typing import Any

import torch
from torch import Tensor

import hoststep


@hoststep.optimizer(m=hoststep.State(), v=hoststep.State(nonnegative=True))
def TextbookAdamW(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> Tensor:
    beta1, beta2 = betas
    state.m = beta1 * state.m + (1 - beta1) * grad
    state.v = beta2 * state.v + (1 - beta2) * grad**2
    m_hat: Tensor = state.m / (1 - beta1**state.step)
    v_hat: Tensor = state.v / (1 - beta2**state.step)
    return weight - lr * (m_hat / (torch.sqrt(v_hat) + eps) + weight_decay * weight)
