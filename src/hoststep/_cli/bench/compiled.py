"""The update rules in plain torch, as peers under torch.compile. One call updates one tensor."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from hoststep._cli.bench.workload import (
    HYPERPARAMETERS,
    Contender,
    Prepared,
    Step,
    Workload,
    gradients,
)


def _adam_direction(rule: str, grad: Tensor, moments: list[Tensor], unbias: Tensor) -> Tensor:
    (beta1, beta2), eps = HYPERPARAMETERS[rule]["betas"], HYPERPARAMETERS[rule]["eps"]
    mean = moments[0].mul_(beta1).add_(grad, alpha=1 - beta1)
    square = moments[1].mul_(beta2).add_(grad * grad, alpha=1 - beta2)
    direction: Tensor = mean * unbias[0] / (square.sqrt() * unbias[1] + eps)
    return direction


def _adamw(weight: Tensor, grad: Tensor, moments: list[Tensor], unbias: Tensor) -> None:
    h = HYPERPARAMETERS["AdamW"]
    direction = _adam_direction("AdamW", grad, moments, unbias)
    weight.sub_(h["lr"] * (direction + h["weight_decay"] * weight))


def _lamb(weight: Tensor, grad: Tensor, moments: list[Tensor], unbias: Tensor) -> None:
    h = HYPERPARAMETERS["Lamb"]
    direction = _adam_direction("Lamb", grad, moments, unbias) + h["weight_decay"] * weight
    size, length = weight.norm(), direction.norm()
    weight.sub_(h["lr"] * torch.where((size > 0) & (length > 0), size / length, 1.0) * direction)


def _adagrad(weight: Tensor, grad: Tensor, moments: list[Tensor], unbias: Tensor) -> None:
    h = HYPERPARAMETERS["Adagrad"]
    weight.sub_(h["lr"] * grad / (moments[0].add_(grad * grad).sqrt() + h["eps"]))


def _lion(weight: Tensor, grad: Tensor, moments: list[Tensor], unbias: Tensor) -> None:
    h = HYPERPARAMETERS["Lion"]
    beta1, beta2 = h["betas"]
    direction = (beta1 * moments[0] + (1 - beta1) * grad).sign()
    weight.sub_(h["lr"] * (direction + h["weight_decay"] * weight))
    moments[0].mul_(beta2).add_(grad, alpha=1 - beta2)


RULES: dict[str, tuple[Callable[..., None], int]] = {
    "AdamW": (_adamw, 2),
    "Adagrad": (_adagrad, 1),
    "Lion": (_lion, 1),
    "Lamb": (_lamb, 2),
}


def compiled(rule: str) -> Contender:
    """For fp32 weights. Each size is compiled on its own, which gives the fastest code."""

    def build(workload: Workload) -> Step:
        torch.compiler.reset()  # Earlier races' sizes would count towards the limit on recompiles.
        function, moments = RULES[rule]
        update = torch.compile(function, fullgraph=True, dynamic=False)
        weights = [param.view(-1).detach() for param in workload.params]
        states = [[torch.zeros_like(weight) for _ in range(moments)] for weight in weights]
        grads: list[Tensor] = []
        beta1, beta2 = HYPERPARAMETERS[rule].get("betas", (0.0, 0.0))
        steps = count(1)

        def flatten_gradients() -> None:
            grads[:] = [grad.view(-1).detach() for grad in gradients(workload.params)]

        def step() -> None:
            number = next(steps)
            unbias = torch.tensor([1 / (1 - beta1**number), (1 - beta2**number) ** -0.5])
            for row in zip(weights, grads, states, strict=True):
                update(*row, unbias)

        return Prepared(flatten_gradients, step)

    return Contender("torch.compile", build)
