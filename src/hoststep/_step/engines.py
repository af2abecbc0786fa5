"""Recognises the engines that call `step()` for purposes of their own.

Some options would change their meaning when an optimizer sees only a part of the model.
DeepSpeed's ZeRO flattens each param group, gives every rank a slice, and calls `step()` once for
each slice. FSDP1 gives every rank flat slices too, and ZeroRedundancyOptimizer whole tensors.
"""

import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hoststep._options import is_on
from hoststep._state.storage import Storage

_CONSEQUENCES = {
    "layers": "treat each flat shard as if it were one layer",
    "max_grad_norm": "clip each shard by its own norm",
    "skip_nonfinite": "skip some shards and step the others",
    "undo": "roll back only one shard",
    "ema_decay": "average flat copies of the weights, which ema_applied() cannot put in the model",
}


class _Engine(NamedTuple):
    name: str
    instead: Mapping[str, str]
    """What to use in place of each thing that it would change."""


_ZERO = _Engine(
    "DeepSpeed's ZeRO",
    {
        "layers": "hoststep.AdamW, or this optimizer with FSDP2 or DDP",
        "max_grad_norm": '"gradient_clipping" in its config',
        "skip_nonfinite": 'the overflow check of the "fp16" or "bf16" section of its config',
        "undo": "engine.save_checkpoint() and load_checkpoint()",
        "ema_decay": "torch.optim.swa_utils.AveragedModel, or FSDP2 or DDP",
    },
)
_ZERO_REDUNDANCY = _Engine(
    "ZeroRedundancyOptimizer",
    {
        "max_grad_norm": "torch.nn.utils.clip_grad_norm_",
        "skip_nonfinite": "torch.amp.GradScaler, or DDP alone",
        "undo": "FSDP2, or DDP alone",
    },
)
_FSDP1 = _Engine(
    "FullyShardedDataParallel",
    dict.fromkeys(("layers", "max_grad_norm", "skip_nonfinite"), "FSDP2's fully_shard"),
)


def _caller(module: str, class_name: str) -> Any:
    """The wrapper of that class whose step this is. It leaves no mark on what it wraps."""
    kind = getattr(sys.modules.get(module), class_name, None)
    frame = inspect.currentframe() if kind else None
    package = module.partition(".")[0] + "."
    while kind and frame:
        if frame.f_globals.get("__name__", "").startswith(package):
            caller = frame.f_locals.get("self")
            if isinstance(caller, kind):
                return caller
        frame = frame.f_back
    return None


def _calling_zero() -> Any:
    return _caller("deepspeed.runtime.base_optimizer", "ZeROOptimizer")


def _engine(weights: Iterable[Tensor]) -> _Engine | None:
    if _calling_zero() is not None:
        return _ZERO
    if any(getattr(weight, "_fsdp_flattened", False) for weight in weights):
        return _FSDP1
    if _caller("torch.distributed.optim", "ZeroRedundancyOptimizer") is not None:
        return _ZERO_REDUNDANCY
    return None


def _refuse(engine: _Engine | None, feature: str, name: str) -> None:
    if engine and feature in engine.instead:
        raise ValueError(
            f"under {engine.name}, {name} would {_CONSEQUENCES[feature]}; "
            f"use {engine.instead[feature]}"
        )


def refuse_layer_norms(optimizer: str, weights: Iterable[Tensor]) -> None:
    _refuse(_engine(weights), "layers", optimizer)


def check_flat_shards(slots: Iterable[tuple[Tensor, Storage]], options: Mapping[str, Any]) -> None:
    """Called whenever slots have been built, before anything is written."""
    weights, storages = zip(*slots, strict=True)
    engine = _engine(weights)
    if engine is None:
        return
    for storage in set(storages):
        if storage.trace.sums or storage.trace.reads_shape or storage.staged:
            _refuse(engine, "layers", storage.rule.name)
        if storage.averaged:
            _refuse(engine, "ema_decay", "ema_decay")
        narrow = storage.state_dtype not in (None, torch.float32)
        if narrow and engine is _ZERO and getattr(_calling_zero(), "swap_optimizer", False):
            raise ValueError(
                f"DeepSpeed's NVMe offload would read state_dtype={storage.state_dtype} back as "
                'float32; use state_dtype=torch.float32, or offload to the device "cpu"'
            )
    for name in ("max_grad_norm", "skip_nonfinite", "undo"):
        if is_on(options[name]):
            _refuse(engine, name, name)


def is_only_making_state() -> bool:
    """torch.distributed.checkpoint steps an empty optimizer, with lr=0, to have its state made."""
    frame = inspect.currentframe() if "torch.distributed.checkpoint" in sys.modules else None
    while frame and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"].startswith("torch.distributed.")
