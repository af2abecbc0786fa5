"""One parameter's part in a step: its checks, its state, and the tensors that its kernel takes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hoststep._launch import sharding
from hoststep._optim.settings import Settings
from hoststep._optim.storage import WEIGHT_DTYPES, State, Storage, raw, raw_buffer
from hoststep._placement.checks import check_addressable, check_device

Rows = tuple[Tensor, ...]
"""The indices that a sparse gradient names."""


def check_pair(param: Tensor, grad: Tensor, settings: Settings) -> None:
    """Everything about a weight and its gradient that does not depend on the state."""
    options = settings.options
    check_addressable(sharding.local(param), "the weight")
    if not options["offload"] or param.is_meta:
        check_device(param.device, "the weight")
    if sharding.is_sharded(param) and options["offload"]:
        raise ValueError("offload=True does not take DTensors; use FSDP2's CPUOffloadPolicy")
    if sharding.is_sharded(param) and param.is_complex():
        raise TypeError("complex DTensors are not supported")
    if sharding.is_sharded(param) != sharding.is_sharded(grad):
        raise TypeError("a weight and its gradient must both be DTensors, or neither")
    if grad.dtype not in WEIGHT_DTYPES or grad.is_complex() != param.is_complex():
        raise TypeError(f"a {param.dtype} weight cannot take a {grad.dtype} gradient")
    if grad.shape != param.shape:
        raise ValueError(f"its gradient has shape {tuple(grad.shape)}, not {tuple(param.shape)}")
    if grad.device != param.device:
        raise ValueError(f"its gradient is on {grad.device}, but the weight is on {param.device}")
    if grad.layout is torch.strided:
        return
    if not grad.is_sparse or not settings.rule.rests_without_gradient:
        raise RuntimeError(f"this optimizer does not support {grad.layout} (sparse) gradients")
    if options["weight_decay"]:
        raise RuntimeError("weight_decay is not compatible with sparse gradients")
    if options.get("eps") == 0 and (options["offload"] or options["state_dtype"] is torch.int8):
        raise ValueError("sparse gradients need eps > 0 with int8 state or offload")


def raw_gradient(param: Any, grad: Any) -> Tensor:
    """A dense gradient as its kernel takes it."""
    if sharding.is_sharded(grad) and not sharding.same_sharding(param, grad):
        grad = grad.redistribute(param.device_mesh, param.placements)
    return raw(sharding.local(grad).resolve_conj()).resolve_neg()


@dataclass
class Entry:
    name: str
    param: Tensor
    group: int
    storage: Storage
    state: State
    """The optimizer's own dict. New ones join the optimizer when the step is taken."""
    repeat: int = 0
    """How often the parameter came earlier in its group. torch steps it each time, and so do we."""
    rows: Rows | None = None
    backups: list[Tensor] = field(default_factory=list)
    trades: bool = False
    """Whether new state goes to the backups, which then trade memory with the state tensors."""

    def written(self, weight: Tensor, state: State) -> list[Tensor]:
        """The raw weight and state tensors, in the kernel's order."""
        weight = raw(weight)
        elements = weight.numel()
        return [weight, *(raw_buffer(state[b.name], b, elements) for b in self.storage.buffers)]

    def put(self, weight: Tensor, values: list[Tensor]) -> None:
        """Writes `values` over `written`, or over the rows that a sparse gradient named."""
        for tensor, value in zip(self.written(weight, self.state), values, strict=True):
            if self.rows is None:
                tensor.detach().copy_(value)
            else:
                tensor.detach()[self.rows] = value
