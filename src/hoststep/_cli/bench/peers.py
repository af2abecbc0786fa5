"""Other libraries' optimizers, each driven as its users would drive it."""

import os
from collections.abc import Callable
from importlib import import_module
from itertools import count
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from hoststep._cli.bench.workload import (
    HYPERPARAMETERS,
    MAX_GRAD_NORM,
    Contender,
    Step,
    Workload,
    gradients,
    training,
)
from hoststep.deepspeed import cpu_adam

Factory = Callable[[list[Any]], Any]
_DEEPSPEED_CLASSES = {"AdamW": "Adam", "Adagrad": "Adagrad", "Lion": "Lion"}
_FUSED_IN_TORCH = ("Adam", "AdamW", "Adagrad", "SGD")
_REFLOW_ID = 1 << 20  # Clear of the ids that DeepSpeed's classes count up from zero.


def _deepspeed_module(name: str) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    return import_module(f"deepspeed.ops.{name}")


def _deepspeed(rule: str, **options: Any) -> Factory:
    def create(params: list[Any]) -> Any:
        name = _DEEPSPEED_CLASSES[rule]
        optimizer = getattr(_deepspeed_module(name.lower()), f"DeepSpeedCPU{name}")
        return optimizer(params, **HYPERPARAMETERS[rule], **options)

    return create


def deepspeed_on_our_op(workload: Workload) -> Any:
    """DeepSpeed's class as `install()` leaves it, while the other races keep its own op."""
    builder = SimpleNamespace(load=lambda: cpu_adam)
    with patch.object(_deepspeed_module("adam.cpu_adam"), "CPUAdamBuilder", lambda: builder):
        return _deepspeed("AdamW")(workload.groups())


def _torch(rule: str, **options: Any) -> Factory:
    options = HYPERPARAMETERS.get(rule, {}) | options
    return lambda params: getattr(torch.optim, rule)(params, **options)


def _factories(rule: str, **deepspeed_options: Any) -> dict[str, Factory]:
    factories: dict[str, Factory] = {}
    if rule in _FUSED_IN_TORCH:
        factories["torch fused"] = _torch(rule, fused=True)
    if rule in _DEEPSPEED_CLASSES:
        factories["DeepSpeed"] = _deepspeed(rule, **deepspeed_options)
    return factories


def _stepping(optimizer: Any, params: list[Tensor], clip: bool) -> Step:
    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM)
        optimizer.step()

    return clip_and_step if clip else optimizer.step


def _direct(name: str, create: Factory, clip: bool = False) -> Contender:
    return Contender(name, lambda work: _stepping(create(work.groups()), work.params, clip))


def torch_default(rule: str, **options: Any) -> Contender:
    return _direct(f"torch {rule}", _torch(rule, **options))


def torch_paths(rule: str) -> list[Contender]:
    """Each of torch's implementations."""
    paths = {"single-tensor": {"foreach": False}, "foreach": {"foreach": True}}
    paths |= {"fused": {"fused": True}} if rule in _FUSED_IN_TORCH else {}
    return [_direct(f"torch {name}", _torch(rule, **path)) for name, path in paths.items()]


def fused_then_average(decay: float) -> Contender:
    def build(workload: Workload) -> Step:
        optimizer = _torch("AdamW", fused=True)(workload.groups())
        weights = [param.detach() for param in workload.params]
        averages = [weight.clone() for weight in weights]

        def step() -> None:
            optimizer.step()
            torch._foreach_lerp_(averages, weights, 1 - decay)

        return step

    return Contender("torch fused + _foreach_lerp_", build)


def plain(rule: str, *, clip: bool = False, **deepspeed_options: Any) -> list[Contender]:
    """They step the weights as they are, whatever their dtype."""
    return [
        _direct(f"clip_grad_norm_ + {name}" if clip else name, create, clip)
        for name, create in _factories(rule, **deepspeed_options).items()
    ]


def _around_masters(name: str, create: Factory, clip: bool) -> Contender:
    def build(workload: Workload) -> Step:
        weights, masters = workload.params, workload.masters
        wide_grads, update = gradients(masters), _stepping(create(masters), masters, clip)

        @torch.no_grad()
        def step() -> None:
            torch._foreach_copy_(wide_grads, gradients(weights))
            update()
            torch._foreach_copy_(weights, masters)

        return step

    return Contender(f"{name}, {'five' if clip else 'three'} passes", build)


def with_masters(rule: str, *, clip: bool = False) -> list[Contender]:
    """Widen the gradients, take their norm and rescale them if `clip`, update, and narrow."""
    return [_around_masters(name, create, clip) for name, create in _factories(rule).items()]


def packaged(
    path: str, rule: str, *, clip: bool = False, detail: str = "", **options: Any
) -> Contender:
    """The class at `path`, such as "prodigyopt.Prodigy", with the hyperparameters of `rule`."""
    module, _, name = path.rpartition(".")

    def create(params: list[Any]) -> Any:
        # On import, bitsandbytes looks online for inference kernels.
        with patch.dict(os.environ, HF_HUB_OFFLINE="1"):
            optimizer_class = getattr(import_module(module), name)
        return training(optimizer_class(params, **HYPERPARAMETERS.get(rule, {}) | options))

    label = f"{module.partition('.')[0]} {name}{detail}"
    return _direct(f"clip_grad_norm_ + {label}" if clip else label, create, clip)


def eight_bit(*, clip: bool = False) -> list[Contender]:
    packages = "torchao", "bitsandbytes"
    return [packaged(f"{package}.optim.AdamW8bit", "AdamW", clip=clip) for package in packages]


def foreach_lion() -> Contender:
    """torch has no Lion. This is the fastest that its operations can write one."""

    def build(workload: Workload) -> Step:
        options, weights = HYPERPARAMETERS["Lion"], [param.detach() for param in workload.params]
        (beta1, beta2), means = options["betas"], [torch.zeros_like(weight) for weight in weights]

        def step() -> None:
            grads = gradients(workload.params)
            directions = torch._foreach_lerp(means, grads, 1 - beta1)
            torch._foreach_sign_(directions)
            torch._foreach_mul_(weights, 1 - options["lr"] * options["weight_decay"])
            torch._foreach_add_(weights, directions, alpha=-options["lr"])
            torch._foreach_lerp_(means, grads, 1 - beta2)

        return step

    return Contender("Lion in torch's foreach operations", build)


def _reflow(name: str, *, weights: bool, state: bool) -> Contender:
    def build(workload: Workload) -> Step:
        op = _deepspeed_module("op_builder.cpu").ReflowCPUAdamBuilder().load()
        options = HYPERPARAMETERS["AdamW"]
        numbers = (options["lr"], *options["betas"], options["eps"], options["weight_decay"])
        op.reflow_create_adam(_REFLOW_ID, *numbers, True, False, torch.get_num_threads())
        rows = [
            (weight, master, (torch.zeros_like(master), torch.zeros_like(master)))
            for weight, master in zip(workload.params, workload.masters, strict=True)
        ]
        steps = count(1)

        def step() -> None:
            head = (_REFLOW_ID, next(steps), *numbers, True)
            for weight, master, moments in rows if weights else ():
                op.reflow_adam_update_params_halfgrad(
                    *head, master, weight.grad, *moments, weight, 1.0
                )
            for weight, master, moments in rows if state else ():
                op.reflow_adam_update_state_halfgrad(*head, master, weight.grad, *moments, 1.0)

        return step

    return Contender(name, build, "peer" if weights and state else "reference")


def reflow() -> list[Contender]:
    """DeepSpeed's Reflow writes the bf16 weights in one kernel, and the state in a later one."""
    return [
        _reflow("Reflow, both kernels", weights=True, state=True),
        _reflow("Reflow, weights kernel alone", weights=True, state=False),
        _reflow("Reflow, state kernel alone", weights=False, state=True),
    ]
