"""DeepSpeed's `cpu_adagrad` op. Tensors and return values are as in `cpu_adam`."""

from torch import Tensor

from hoststep.deepspeed._registry import Registry, learning_rate
from hoststep.deepspeed._rules import adagrad
from hoststep.deepspeed._settings import count_before
from hoststep.deepspeed._updates import update_one

__all__ = ["adagrad_update", "create_adagrad", "destroy_adagrad"]

_optimizers = Registry("adagrad")


def create_adagrad(
    optimizer_id: int,
    alpha: float | None = None,
    eps: float = 1e-8,
    weight_decay: float = 0,
    should_log: bool = False,
    *,
    lr: float | None = None,
) -> int:
    """Registers an id. `alpha`, also called `lr`, is 1e-2 by default.

    Each update brings its own hyperparameters.
    """
    settings = {"lr": learning_rate(alpha, lr, 1e-2), "eps": eps, "weight_decay": weight_decay}
    _optimizers.create(optimizer_id, settings, should_log)
    return 0


def adagrad_update(
    optimizer_id: int,
    step: int,
    lr: float,
    epsilon: float,
    weight_decay: float,
    params: Tensor,
    grads: Tensor,
    exp_avg_sq: Tensor,
) -> int:
    """Takes step number `step`, counted from 1, in place. `grads` is only read."""
    _optimizers.require(optimizer_id)
    numbers = count_before(step), 1.0, lr, 0.0, 0.0, epsilon, weight_decay
    update_one("adagrad_update", adagrad(), (params, grads, exp_avg_sq), numbers)
    return 0


def destroy_adagrad(optimizer_id: int) -> int:
    """Forgets an id."""
    _optimizers.destroy(optimizer_id)
    return 0
