"""DeepSpeed's `cpu_adam` op.

Weights are fp32, fp16 or bf16, on the CPU. Gradients have the weights' dtype, and moments have
that or fp32. Bad input raises before anything is written. Otherwise each function returns 0.
"""

from typing import NoReturn

import torch
from torch import Tensor

from hoststep.deepspeed._registry import Registry, learning_rate, logger
from hoststep.deepspeed._rollback import NoInverseError, roll_back
from hoststep.deepspeed._rules import adam
from hoststep.deepspeed._settings import count_before
from hoststep.deepspeed._updates import update_one

__all__ = [
    "adam_block_numel",
    "adam_copy_supported",
    "adam_grad_scale_supported",
    "adam_rollback",
    "adam_update",
    "adam_update_scaled",
    "adam_update_scaled_copy",
    "create_adam",
    "destroy_adam",
]

_optimizers = Registry("adam")


def create_adam(
    optimizer_id: int,
    alpha: float | None = None,
    betta1: float = 0.9,
    betta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0,
    adamw_mode: bool = True,
    should_log: bool = False,
    *,
    lr: float | None = None,
) -> int:
    """Registers an id. `alpha`, also called `lr`, is 1e-3 by default.

    Only `adamw_mode` persists: each update brings its own hyperparameters.
    """
    settings = {
        "lr": learning_rate(alpha, lr, 1e-3),
        "betas": (betta1, betta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "adamw_mode": bool(adamw_mode),
    }
    _optimizers.create(optimizer_id, settings, should_log)
    return 0


def adam_update(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    bias_correction: bool,
    params: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
) -> int:
    """Takes step number `step`, counted from 1, in place. `grads` is only read."""
    variant = adam(_optimizers.require(optimizer_id), bool(bias_correction))
    numbers = count_before(step), 1.0, lr, beta1, beta2, epsilon, weight_decay
    update_one("adam_update", variant, (params, grads, exp_avg, exp_avg_sq), numbers)
    return 0


def adam_update_scaled(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    bias_correction: bool,
    params: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad_scale: float,
) -> int:
    """`adam_update` with the gradient times `grad_scale`."""
    variant = adam(_optimizers.require(optimizer_id), bool(bias_correction))
    numbers = count_before(step), grad_scale, lr, beta1, beta2, epsilon, weight_decay
    tensors = params, grads, exp_avg, exp_avg_sq
    update_one("adam_update_scaled", variant, tensors, numbers)
    return 0


def adam_update_scaled_copy(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    bias_correction: bool,
    params: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad_scale: float,
    bf16_out: Tensor,
) -> int:
    """`adam_update_scaled`, which in the same pass writes the new weights to `bf16_out`."""
    variant = adam(_optimizers.require(optimizer_id), bool(bias_correction))
    numbers = count_before(step), grad_scale, lr, beta1, beta2, epsilon, weight_decay
    if getattr(bf16_out, "dtype", None) is not torch.bfloat16:
        raise TypeError("adam_update_scaled_copy: bf16_out must be a tensor of torch.bfloat16")
    tensors = params, grads, exp_avg, exp_avg_sq, bf16_out
    update_one("adam_update_scaled_copy", variant, tensors, numbers)
    return 0


def adam_rollback(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    bias_correction: bool,
    params: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
) -> int:
    """Inverts the `adam_update` that had these arguments, up to rounding.

    Where there is no inverse it logs why, changes nothing and returns -1.
    """
    decoupled, tensors = _optimizers.require(optimizer_id), (params, grads, exp_avg, exp_avg_sq)
    numbers = count_before(step), 1.0, lr, beta1, beta2, epsilon, weight_decay
    try:
        roll_back("adam_rollback", decoupled, bool(bias_correction), tensors, numbers)
    except NoInverseError as error:
        logger.warning("%s", error)
        return -1
    return 0


def adam_block_numel() -> int:
    """Pieces may start at any element: an update in pieces gives the same bits as a whole one."""
    return 1


def adam_copy_supported() -> bool:
    """Every target has `adam_update_scaled_copy`."""
    return True


def adam_grad_scale_supported() -> bool:
    """Every target has `adam_update_scaled`."""
    return True


def destroy_adam(optimizer_id: int) -> int:
    """Forgets an id."""
    _optimizers.destroy(optimizer_id)
    return 0


class _Lacking(AttributeError, NotImplementedError):
    """An AttributeError, so that `hasattr` says no."""


def __getattr__(name: str) -> NoReturn:
    if name.startswith("zenflow_"):
        raise _Lacking(
            f"hoststep has no {name}. ZenFlow's overlapped step needs DeepSpeed's own op: "
            'set "overlap_step" to false, or do not call hoststep.deepspeed.install()'
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
