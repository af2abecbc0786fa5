"""Checks a gradient against its weight, and brings it into the form that a kernel takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hoststep._backends import check_served
from hoststep._kernels import Rule
from hoststep._placement import shards
from hoststep._placement.checks import check_addressable
from hoststep._state.lookup import check_readable
from hoststep._state.storage import Storage
from hoststep._state.tensors import WEIGHT_DTYPES, raw, state_device
from hoststep._step import sparse


class Gradient(NamedTuple):
    values: Tensor
    """Local and dense."""
    selection: sparse.Selection | None = None
    """The elements that they are for, if not all."""
    named: Tensor | None = None
    """Of those, the ones that may change, if not all."""


def check_pair(param: Tensor, grad: Tensor, rule: Rule, options: Mapping[str, Any]) -> None:
    """Everything about a weight and its gradient that does not depend on the state."""
    sharded = shards.is_sharded(param)
    check_addressable(shards.local(param), "the weight")
    if not options["offload"] or param.is_meta:
        check_served(shards.local(param).device)
    if sharded and param.is_complex():
        raise TypeError("complex DTensors are not supported")
    if sharded != shards.is_sharded(grad):
        raise TypeError("a weight and its gradient must both be DTensors, or neither")
    if param.dtype in WEIGHT_DTYPES and (
        grad.dtype not in WEIGHT_DTYPES or grad.is_complex() != param.is_complex()
    ):
        raise TypeError(f"a {param.dtype} weight cannot take a {grad.dtype} gradient")
    if grad.shape != param.shape:
        raise ValueError(f"its gradient has shape {tuple(grad.shape)}, not {tuple(param.shape)}")
    if grad.device != param.device:
        raise ValueError(f"its gradient is on {grad.device}, but the weight is on {param.device}")
    if grad.layout is not torch.strided and (not grad.is_sparse or rule.sparse == "refused"):
        raise RuntimeError(f"{rule.name} does not support {grad.layout} (sparse) gradients")
    if grad.is_sparse and options.get("weight_decay"):
        raise RuntimeError("weight_decay is not compatible with sparse gradients")


def dense(param: Any, grad: Any) -> Tensor:
    if shards.is_sharded(grad) and not shards.same_sharding(param, grad):
        grad = grad.redistribute(param.device_mesh, param.placements)
    values = shards.local(grad)
    if values._is_zerotensor():  # As `sgn` gives it. It has no storage.
        return zeros_like(values, values.dtype)
    if values.is_conj() or values.is_neg():
        check_readable(values, "grad")
    return values.resolve_conj().resolve_neg()


def of_sparse(
    param: Tensor, grad: Tensor, storage: Storage, options: Mapping[str, Any]
) -> Gradient:
    index, values = sparse.named_entries(grad)
    # With momentum, rows that are not named move too.
    every_row = storage.rule.sparse == "named rows, if stateless" and bool(storage.trace.states)
    by_rows = len(index) == 1 < param.dim()
    device = state_device(param, options)
    if every_row or storage.averaged or not index or (storage.lines and not by_rows):
        whole, named = sparse.made_dense(grad, index, values, device)  # Averages move in all rows.
        return Gradient(whole, None, None if every_row else named)
    index, values = tuple(along.to(device) for along in index), values.to(device)
    if storage.has_blocks:
        selection, values = sparse.whole_blocks(raw(param), index, raw(values))
        return Gradient(values, selection, selection.named)
    return Gradient(values, sparse.Selection(index))


def zeros_like(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A gradient that takes no memory."""
    return torch.zeros((), dtype=dtype, device=weight.device).expand(weight.shape)
