"""DeepSpeed's `fused_lion` op, for CPU and XPU tensors."""

from collections.abc import Sequence

from torch import Tensor

from hoststep.deepspeed._rules import lion
from hoststep.deepspeed._settings import count_before
from hoststep.deepspeed._updates import update_lists

__all__ = ["multi_tensor_lion"]


def multi_tensor_lion(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> int:
    """Updates `[grads, params, exp_avgs]` in one launch, and returns 0.

    No `chunk_size` changes the result. `noop_flag` must be zero.
    """
    numbers = count_before(step), 1.0, lr, beta1, beta2, 0.0, weight_decay
    update_lists("multi_tensor_lion", lion(), chunk_size, noop_flag, tensor_lists, numbers)
    return 0
