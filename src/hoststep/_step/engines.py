"""Recognises the engines that step an optimizer on something other than the model's weights.

DeepSpeed's ZeRO flattens each param group, gives every rank a slice, and calls `step()` once for
each slice. Its stage 0 steps fp32 copies of 16-bit weights. FSDP1 gives every rank flat slices,
and ZeroRedundancyOptimizer some of the tensors. What would then mean something else is refused.

Only FSDP1 leaves a mark on the optimizer or its weights. The others are found on the call stack.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hoststep._ir import reachable
from hoststep._options import is_on
from hoststep._state.storage import Storage

_CONSEQUENCES = {
    "layers": "treat each flat shard as if it were one layer",
    "totals": "take its sums over a part of the weights, in place of all",
    "noise": "draw the same random numbers for the weights of every rank",
    "modes": "change weights in train() and eval() that the model does not see",
    "max_grad_norm": "clip each shard by its own norm",
    "skip_nonfinite": "skip some shards and step the others",
    "undo": "leave the model with weights that rollback() has not put back",
    "ema_decay": "keep averages that ema_applied() cannot give to the whole model",
}
_WHOLE_TENSOR_OPS = "tensor_sum", "reduce", "torch_call"


class _Engine(NamedTuple):
    name: str
    instead: Mapping[str, str]
    """What to use in place of each thing that it would change."""


_ANOTHER = "hoststep.AdamW, or this optimizer with FSDP2 or DDP"
_FOR_COPIES = {
    "modes": _ANOTHER,
    "undo": "engine.save_checkpoint() and load_checkpoint()",
    "ema_decay": "torch.optim.swa_utils.AveragedModel, or FSDP2 or DDP",
}
_STAGE_0 = _Engine("DeepSpeed with 16-bit weights", _FOR_COPIES)
_ZERO = _Engine(
    "DeepSpeed's ZeRO",
    {
        **_FOR_COPIES,
        **dict.fromkeys(("layers", "totals", "noise"), _ANOTHER),
        "max_grad_norm": '"gradient_clipping" in its config',
        "skip_nonfinite": 'the overflow check of the "fp16" or "bf16" section of its config',
    },
)
_ZERO_REDUNDANCY = _Engine(
    "ZeroRedundancyOptimizer",
    {
        **dict.fromkeys(("totals", "noise", "modes", "undo", "ema_decay"), "FSDP2, or DDP alone"),
        "max_grad_norm": "torch.nn.utils.clip_grad_norm_",
        "skip_nonfinite": "torch.amp.GradScaler, or DDP alone",
    },
)
_FSDP1 = _Engine("FullyShardedDataParallel", dict.fromkeys(_CONSEQUENCES, "FSDP2's fully_shard"))


def _frames(package: str) -> Iterator[FrameType]:
    """The calls under way in that package's code, innermost first."""
    frame = inspect.currentframe() if package in sys.modules else None
    while frame:
        if frame.f_globals.get("__name__", "").startswith(package + "."):
            yield frame
        frame = frame.f_back


def calling(module: str, class_name: str, method: str | None = None) -> Any:
    """The instance of that class that has called us, from any method or from `method`, or None."""
    if kind := getattr(sys.modules.get(module), class_name, None):
        for frame in _frames(module.partition(".")[0]):
            if method in (None, frame.f_code.co_name):
                caller = frame.f_locals.get("self")
                if isinstance(caller, kind):
                    return caller
    return None


def calling_zero() -> Any:
    return calling("deepspeed.runtime.base_optimizer", "ZeROOptimizer")


def _engine(weights: Iterable[Tensor]) -> _Engine | None:
    if calling_zero() is not None:
        return _ZERO
    if calling("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer") is not None:
        return _STAGE_0
    if any(getattr(weight, "_fsdp_flattened", False) for weight in weights):
        return _FSDP1
    if calling("torch.distributed.optim", "ZeroRedundancyOptimizer") is not None:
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


def refuse_modes(optimizer: str, weights: Iterable[Tensor]) -> None:
    """For the step of an optimizer whose `train()` and `eval()` write the weights."""
    _refuse(_engine(weights), "modes", optimizer)


def _check_storage(engine: _Engine, storage: Storage) -> None:
    trace, name = storage.trace, storage.rule.name
    extents = {storage.rule.states[key].per for key in trace.states}
    if trace.totals or extents & {"group", "optimizer"}:
        _refuse(engine, "totals", name)
    reduces = any(reachable(trace.roots, op) for op in _WHOLE_TENSOR_OPS)
    if reduces or trace.reads_shape or extents & {"row", "column"}:
        _refuse(engine, "layers", name)
    if trace.draws_noise:
        _refuse(engine, "noise", name)
    if storage.averaged:
        _refuse(engine, "ema_decay", "ema_decay")
    narrow = storage.state_dtype not in (None, torch.float32)
    if narrow and engine is _ZERO and getattr(calling_zero(), "swap_optimizer", False):
        raise ValueError(
            f"DeepSpeed's NVMe offload would read state_dtype={storage.state_dtype} back as "
            'float32; use state_dtype=torch.float32, or offload to the device "cpu"'
        )


def check_flat_shards(slots: Iterable[tuple[Tensor, Storage]], options: Mapping[str, Any]) -> None:
    """Called whenever slots have been built, before anything is written."""
    weights, storages = zip(*slots, strict=True)
    if engine := _engine(weights):
        for storage in dict.fromkeys(storages):
            _check_storage(engine, storage)
        for name in ("max_grad_norm", "skip_nonfinite", "undo"):
            if is_on(options[name]):
                _refuse(engine, name, name)


def is_only_making_state() -> bool:
    """torch.distributed.checkpoint steps an empty optimizer, with lr=0, to have its state made."""
    frames = _frames("torch.distributed.checkpoint")
    return any(frame.f_code.co_name == "_init_optim_state" for frame in frames)
