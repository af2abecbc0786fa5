"""DeepSpeed's `fused_adam` op, for CPU and XPU tensors."""

from collections.abc import Sequence

from torch import Tensor

from hoststep.deepspeed._rules import adam
from hoststep.deepspeed._settings import count_before
from hoststep.deepspeed._updates import update_lists

__all__ = ["multi_tensor_adam"]


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> int:
    """Updates `[grads, params, exp_avgs, exp_avg_sqs]` in one launch, and returns 0.

    `mode` is 1 for AdamW and 0 for L2 decay. No `chunk_size` changes the result. `noop_flag` must
    be zero.
    """
    if mode not in (0, 1):
        raise ValueError(f"mode must be 0 for L2 decay or 1 for AdamW, not {mode}")
    variant = adam(bool(mode), bool(bias_correction))
    numbers = count_before(step), 1.0, lr, beta1, beta2, eps, weight_decay
    update_lists("multi_tensor_adam", variant, chunk_size, noop_flag, tensor_lists, numbers)
    return 0
