"""Gives Hugging Face's Trainer a hoststep optimizer, which clips inside its step.

Trainer takes a norm and rewrites every gradient before each step, even with `max_grad_norm=0`.
No argument turns that off, so `attach` overrides the methods that do it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import check_torch_load_is_safe, is_sagemaker_mp_enabled

from hoststep._optim.optimizer import HostOptimizer
from hoststep._optimizers.adamw import AdamW
from hoststep._optimizers.muon import Muon
from hoststep._optimizers.muon_groups import muon_groups
from hoststep._optimizers.prodigy import Prodigy

__all__ = ["attach"]

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group]

_T = TypeVar("_T", bound=Trainer)
_NORM_METHODS = ("_clip_grad_norm", "_get_grad_norm")
_FROM_ARGUMENTS = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}
_UNFUSED = "pass optimizer_cls_and_kwargs=(hoststep.AdamW, {...}) to Trainer instead"


def attach(
    trainer: _T,
    optimizer_class: type[HostOptimizer] = AdamW,
    params: Params | Callable[[nn.Module], Params] | None = None,
    **options: Any,
) -> _T:
    """Makes `trainer` build `optimizer_class` with `options`, and leave clipping to it.

    The learning rate, the weight decay and `max_grad_norm` come from the TrainingArguments. So do
    `adam_beta1`, `adam_beta2` and `adam_epsilon` where they differ from Trainer's defaults.

    `params` are weights or param groups, or a function that gives them for a model. A group that
    sets no `weight_decay` is split by Trainer's rule, which spares biases and norms. Muon's are
    by default those of `muon_groups`.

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
    if params is None and issubclass(optimizer_class, Muon):
        params = _muon_groups
    makes_groups = callable(params) and not isinstance(params, nn.Module)
    choice = _Choice(optimizer_class, params if makes_groups else _listed(params), options)
    choice.keywords(trainer, trainer.model)  # A bad option raises now, not once training starts.

    # Ours comes after a subclass, whose overrides then still run and reach ours through super().
    own = type(trainer)
    bases = (_FusedTrainer,) if own is Trainer else (own, _FusedTrainer)
    trainer.__class__ = type(own.__name__, bases, {})
    trainer._hoststep_choice = choice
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


def _was_set(args: Any, name: str) -> bool:
    return bool(getattr(args, name) != TrainingArguments.__dataclass_fields__[name].default)


def _adams_options(args: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Trainer's defaults are Adam's, so only what the user has set replaces a rule's own."""
    found: dict[str, Any] = {}
    if not isinstance(defaults.get("betas"), tuple | list):  # Then eps is not Adam's either.
        return found
    betas = list(defaults["betas"])
    for place, name in enumerate(("adam_beta1", "adam_beta2")[: len(betas)]):
        if _was_set(args, name):
            betas[place] = getattr(args, name)
            found["betas"] = tuple(betas)
    if _was_set(args, "adam_epsilon") and isinstance(defaults.get("eps"), int | float):
        found["eps"] = args.adam_epsilon
    return found


def _muon_groups(model: nn.Module) -> list[Group]:
    """Muon's groups follow the attached class, which may be a subclass."""
    groups = muon_groups(model)
    return [{k: v for k, v in group.items() if k != "rule" or v != "Muon"} for group in groups]


def _listed(params: Any) -> list[Group] | None:
    """As groups that can be read twice. Names are dropped, as Trainer's own groups have none."""
    if params is None:
        return None
    if isinstance(params, Tensor | nn.Module | Mapping | set):
        raise TypeError(f"params must list weights or groups, not be a {type(params).__name__}")
    items: list[Any] = list(params)
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]

    def weights(given: Any) -> list[Tensor]:
        listed = [given] if isinstance(given, Tensor) else given
        return [item[1] if isinstance(item, tuple) else item for item in listed]

    return [{**group, "params": weights(group["params"])} for group in groups]


@dataclass(frozen=True)
class _Choice:
    """What `attach` was given."""

    kind: type[HostOptimizer]
    params: Any
    """None, a list of groups, or a function of the model."""
    options: dict[str, Any]

    def keywords(self, trainer: Trainer, model: nn.Module) -> dict[str, Any]:
        """The constructor's arguments. Trainer takes its groups from "params", if that is there."""
        args = trainer.args
        for option, argument in _FROM_ARGUMENTS.items():
            if option in self.options:
                raise ValueError(
                    f"attach() takes {option} from TrainingArguments; set {argument} there"
                )
        keywords = self.options | {"lr": args.learning_rate, "max_grad_norm": _limit(args)}
        if issubclass(self.kind, Prodigy) and not _was_set(args, "learning_rate"):
            del keywords["lr"]  # It multiplies the rate that Prodigy finds, so 5e-5 would stall it.
        # Only an instance tells the defaults of a subclass with a constructor of its own.
        keywords = _adams_options(args, self.kind([{"params": []}], **keywords).defaults) | keywords
        given = _listed(self.params(model)) if callable(self.params) else self.params
        trial = self.kind([{**group, "params": []} for group in given or [{}]], **keywords)
        groups = []
        for group, built in zip(given or [{}], trial.param_groups, strict=True):
            rule, defaults = trial._class_of(built), trial._options_of(built).defaults
            if args.weight_decay and "weight_decay" not in defaults:
                raise ValueError(
                    f"{rule.__name__} has no weight_decay; set it to 0 in TrainingArguments"
                )
            if rule._rule is not trial._rule:
                group = _adams_options(args, defaults) | group
            groups.append((group, "weight_decay" in defaults and "weight_decay" not in group))
        if given is None:
            return keywords
        return keywords | {"params": list(_split_by_decay(trainer, model, groups))}


def _split_by_decay(
    trainer: Trainer, model: nn.Module, groups: list[tuple[Group, bool]]
) -> Iterator[Group]:
    """Each group comes with whether its weight decay is left to Trainer."""
    if set(model.parameters()).isdisjoint(p for group, _ in groups for p in group["params"]):
        raise ValueError(
            "params has no weight of Trainer's model; with model_init, give attach() a function "
            "that takes the model and returns its groups"
        )
    names = set(trainer.get_decay_parameter_names(model))
    decayed = {param for name, param in model.named_parameters() if name in names}
    for group, splits in groups:
        if not splits:
            yield dict(group)
            continue
        for decays, decay in ((True, trainer.args.weight_decay), (False, 0.0)):
            if part := [param for param in group["params"] if (param in decayed) is decays]:
                yield {**group, "params": part, "weight_decay": decay}


def _to_eval_mode(trainer: Trainer) -> None:
    """A schedule-free optimizer trains other weights than those to keep.

    Trainer switches modes for an evaluation and a step, but not for a save or the end.
    """
    if switch := getattr(_unwrapped(trainer.optimizer), "eval", None):
        switch()


def _unwrapped(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


class _FusedTrainer(Trainer):  # type: ignore[misc]
    _hoststep_choice: _Choice

    def get_optimizer_cls_and_kwargs(self, args: Any, model: Any = None) -> tuple[Any, Any]:
        choice = self._hoststep_choice
        return choice.kind, choice.keywords(self, self.model if model is None else model)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        _to_eval_mode(self)
        super().save_model(*args, **kwargs)

    def _load_best_model(self) -> None:
        _to_eval_mode(self)  # Later, it would take the loaded weights for those being trained.
        super()._load_best_model()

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
        saved = torch.load(files[0], map_location="cpu", weights_only=True, mmap=True)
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
        if not isinstance(built, trainer._hoststep_choice.kind):
            raise ValueError(
                f"{type(trainer).__name__} has built its own {type(built).__name__} in place of "
                "the attached optimizer; build it from self.get_optimizer_cls_and_kwargs(self.args)"
            )

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        _to_eval_mode(self._trainer)

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        wrapper = self._trainer.optimizer
        optimizer = _unwrapped(wrapper)
        # Accelerate sees only the steps that GradScaler skips. Trainer holds its schedule by this.
        never_called = wrapper.scaler is not None and wrapper.step_was_skipped
        wrapper._is_overflow = skipped = never_called or optimizer.step_skipped
        norm = math.inf if skipped else optimizer.grad_norm
        self._trainer._hoststep_norm.fill_(0.0 if norm is None else norm)
