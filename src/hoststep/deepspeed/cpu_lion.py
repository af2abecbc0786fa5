"""DeepSpeed's `cpu_lion` op. Tensors and return values are as in `cpu_adam`."""

from torch import Tensor

from hoststep.deepspeed._registry import Registry, learning_rate
from hoststep.deepspeed._rules import lion
from hoststep.deepspeed._settings import count_before
from hoststep.deepspeed._updates import update_one

__all__ = ["create_lion", "destroy_lion", "lion_update"]

_optimizers = Registry("lion")


def create_lion(
    optimizer_id: int,
    alpha: float | None = None,
    betta1: float = 0.9,
    betta2: float = 0.999,
    weight_decay: float = 0,
    should_log: bool = False,
    *,
    lr: float | None = None,
) -> int:
    """Registers an id. `alpha`, also called `lr`, is 1e-3 by default.

    Each update brings its own hyperparameters.
    """
    settings = {
        "lr": learning_rate(alpha, lr, 1e-3),
        "betas": (betta1, betta2),
        "weight_decay": weight_decay,
    }
    _optimizers.create(optimizer_id, settings, should_log)
    return 0


def lion_update(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    params: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
) -> int:
    """Takes step number `step`, counted from 1, in place. `grads` is only read."""
    _optimizers.require(optimizer_id)
    numbers = count_before(step), 1.0, lr, beta1, beta2, 0.0, weight_decay
    update_one("lion_update", lion(), (params, grads, exp_avg), numbers)
    return 0


def destroy_lion(optimizer_id: int) -> int:
    """Forgets an id."""
    _optimizers.destroy(optimizer_id)
    return 0
