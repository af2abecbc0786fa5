"""Gives Hugging Face's Trainer a hoststep optimizer, which clips inside its step.

Trainer takes a norm and rewrites every gradient before each step, even with `max_grad_norm=0`.
No argument turns that off, so `attach` overrides the methods that do it.
"""

import inspect
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from transformers import Trainer, TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import check_torch_load_is_safe, is_sagemaker_mp_enabled

from hoststep._optim.optimizer import HostOptimizer
from hoststep._optimizers.adamw import AdamW

__all__ = ["attach"]

_T = TypeVar("_T", bound=Trainer)
_NORM_METHODS = ("_clip_grad_norm", "_get_grad_norm")
_FROM_ARGUMENTS = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}
_UNFUSED = "pass optimizer_cls_and_kwargs=(hoststep.AdamW, {...}) to Trainer instead"


def attach(trainer: _T, optimizer_class: type[HostOptimizer] = AdamW, **options: Any) -> _T:
    """Makes `trainer` build `optimizer_class` with `options`, and leave clipping to it.

    The learning rate, the weight decay with its groups, and `max_grad_norm` come from the
    TrainingArguments. So do `betas` and `eps`, for a class with betas, unless `options` has them.
    Returns `trainer`, whose class is now a subclass of what it was.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach() takes an instance of transformers.Trainer, not {trainer!r}")
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, HostOptimizer)):
        raise TypeError(f"attach() takes a hoststep optimizer's class, not {optimizer_class!r}")
    if isinstance(trainer, _FusedTrainer):
        raise ValueError("attach() has been called on this Trainer already")
    _refuse(_rival_optimizers(trainer))
    _refuse(_obstacles_to_fusing(trainer))
    # So that a bad option raises here, and not once training starts.
    optimizer_class([{"params": []}], **_keywords(trainer.args, optimizer_class, options))

    # Ours comes after a subclass, whose overrides then still run and reach ours through super().
    own = type(trainer)
    bases = (_FusedTrainer,) if own is Trainer else (own, _FusedTrainer)
    trainer.__class__ = type(own.__name__, bases, {})
    trainer._hoststep_choice = optimizer_class, options
    trainer.add_callback(_StepOutcome(trainer))
    return trainer


def _refuse(reasons: Iterator[str]) -> None:
    for reason in reasons:
        raise ValueError(f"hoststep cannot be attached to this Trainer: {reason}")


def _rival_optimizers(trainer: Trainer) -> Iterator[str]:
    if trainer.optimizer is not None or trainer.lr_scheduler is not None:
        yield "it has an optimizer or scheduler; leave out `optimizers`, and attach before train()"
    if trainer.optimizer_cls_and_kwargs is not None:
        yield "it has optimizer_cls_and_kwargs; give the class and its options to attach()"
    if trainer.args.optim not in ("adamw_torch", "adamw_torch_fused") or trainer.args.optim_args:
        yield "its optim or optim_args would be ignored; give the class and its options to attach()"


def _obstacles_to_fusing(trainer: Trainer) -> Iterator[str]:
    engines = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled,
        "XLA": trainer.accelerator.distributed_type == "XLA",
        "Megatron-LM": trainer.accelerator.distributed_type == "MEGATRON_LM",
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
    }
    for name, enabled in engines.items():
        if enabled:
            yield f"{name} clips and saves in its own way; {_UNFUSED}"
    for method in _NORM_METHODS:
        if not hasattr(Trainer, method):
            yield f"transformers {transformers.__version__} has no Trainer.{method}; {_UNFUSED}"
        elif getattr(getattr(trainer, method), "__func__", None) not in (
            getattr(Trainer, method),
            getattr(_FusedTrainer, method),
        ):
            yield f"{type(trainer).__name__} overrides {method}; {_UNFUSED}"
    for callback in trainer.callback_handler.callbacks:
        # transformers' own callbacks use this event for other things than gradients.
        if not callback.on_pre_optimizer_step.__module__.startswith("transformers."):
            yield (
                f"{type(callback).__name__}.on_pre_optimizer_step would see gradients that are "
                f"not yet unscaled or clipped; {_UNFUSED}"
            )


def _limit(args: Any) -> float:
    """Infinity clips nothing, but still has the step take the norm that Trainer logs."""
    return float(args.max_grad_norm) if args.max_grad_norm > 0 else math.inf


def _keywords(args: Any, kind: type[HostOptimizer], options: dict[str, Any]) -> dict[str, Any]:
    for option, argument in _FROM_ARGUMENTS.items():
        if option in options:
            raise ValueError(
                f"attach() takes {option} from TrainingArguments; set {argument} there"
            )
    accepted = inspect.signature(kind).parameters
    if args.weight_decay and "weight_decay" not in accepted:
        raise ValueError(f"{kind.__name__} has no weight_decay; set it to 0 in TrainingArguments")
    found: dict[str, Any] = {"lr": args.learning_rate}
    if "betas" in accepted:  # Without them, eps is not Adam's.
        found |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    taken = {name: value for name, value in found.items() if name in accepted}
    return taken | options | {"max_grad_norm": _limit(args)}


def _unwrapped(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


class _FusedTrainer(Trainer):  # type: ignore[misc]
    _hoststep_choice: tuple[type[HostOptimizer], dict[str, Any]]

    def get_optimizer_cls_and_kwargs(self, args: Any, model: Any = None) -> tuple[Any, Any]:
        kind, options = self._hoststep_choice
        return kind, _keywords(args, kind, options)

    def _clip_grad_norm(self, model: Any) -> None:
        """The step clips."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> torch.Tensor:
        """Trainer asks before the step and logs after it, so `_StepOutcome` fills this in."""
        limit = _limit(self.args)
        for group in self.optimizer.param_groups:
            if group["max_grad_norm"] != limit:  # Trainer reads its arguments at every step.
                group["max_grad_norm"] = limit
        self._hoststep_norm = torch.full((), math.nan, dtype=torch.float64, device="cpu")
        return self._hoststep_norm

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Trainer's own holds the state twice, and with several ranks puts it on the device."""
        files = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(file.is_file() for file in files):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        check_torch_load_is_safe()
        adopts = self.optimizer.param_groups[0]["offload"]
        saved = torch.load(files[0], map_location="cpu", weights_only=True, mmap=not adopts)
        for group in saved["param_groups"]:
            group["max_grad_norm"] = _limit(self.args)
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))


class _StepOutcome(TrainerCallback):  # type: ignore[misc]
    """Tells Trainer each step's norm, and whether the step was skipped."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        _refuse(_obstacles_to_fusing(trainer))
        built = _unwrapped(trainer.optimizer)
        if not isinstance(built, trainer._hoststep_choice[0]):
            raise ValueError(
                f"{type(trainer).__name__} has built its own {type(built).__name__} in place of "
                "the attached optimizer; build it from self.get_optimizer_cls_and_kwargs(self.args)"
            )

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        wrapper = self._trainer.optimizer
        optimizer = _unwrapped(wrapper)
        # Accelerate sees only the steps that GradScaler skips. Trainer holds its schedule by this.
        never_called = wrapper.scaler is not None and wrapper.step_was_skipped
        wrapper._is_overflow = skipped = never_called or optimizer.step_skipped
        norm = math.inf if skipped else optimizer.grad_norm
        self._trainer._hoststep_norm.fill_(0.0 if norm is None else norm)
