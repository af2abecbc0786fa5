"""The tensors that hold a weight's state: their keys, shapes and memory."""

import math
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from hoststep._formats import FLOAT_DTYPES
from hoststep._ir import Buffer
from hoststep._kernels import State
from hoststep._placement import shards
from hoststep._placement.layout import dense_strides, memory_order

ORDINAL_KEY = "noise_ordinal"
BLOCK_LAYOUT_KEY = "block_layout"
RESIDUAL_KEY = "weight_residual"
IN_GROUP = ("group", "optimizer")
"""State that is declared `per` one of these stands in the param groups."""
WEIGHT_DTYPES = (*FLOAT_DTYPES, torch.complex64, torch.complex128)

StateDict = dict[str, Any]
States = MutableMapping[Tensor, StateDict]


def raw(tensor: Tensor) -> Tensor:
    """The local, real view that a kernel takes."""
    tensor = shards.local(tensor)
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def raw_buffer(tensor: Tensor, buffer: Buffer, elements: int) -> Tensor:
    """Scales of a DTensor have the largest shard's length on every rank."""
    if buffer.per_block and shards.is_sharded(tensor):
        return raw(tensor)[: buffer.length(elements)]
    return raw(tensor)


def state_device(param: Tensor, options: Mapping[str, Any]) -> torch.device:
    return torch.device("cpu") if options["offload"] else param.device


def expected_form(param: Tensor, buffer: Buffer) -> tuple[torch.dtype, tuple[int, ...]]:
    """The dtype and the whole shape of the state tensor that holds `buffer`."""
    if buffer.per_block:
        count = math.prod(shards.shard_counts(param))
        elements = shards.largest_shard(param) * (2 if param.is_complex() else 1)
        return buffer.dtype, (count * buffer.length(elements),)
    if not param.is_complex():
        return buffer.dtype, tuple(param.shape)
    if buffer.dtype in (torch.float32, torch.float64):
        return buffer.dtype.to_complex(), tuple(param.shape)
    return buffer.dtype, (*param.shape, 2)  # torch has no complex type this narrow.


def allocate(param: Tensor, buffer: Buffer, device: torch.device) -> Tensor:
    """Uninitialised, and laid out and sharded as `param` is."""
    dtype, shape = expected_form(param, buffer)
    sharded = shards.is_sharded(param)
    # Whatever mode the first step runs in, later ones must be able to write this.
    with torch.inference_mode(False):
        if buffer.per_block:
            length = shape[0] // math.prod(shards.shard_counts(param))
            scales = torch.zeros(length, dtype=dtype, device=device)
            return shards.one_per_shard(param, scales) if sharded else scales
        if sharded:
            return torch.empty_like(param, dtype=dtype, device=device)
        order = memory_order(param) + tuple(range(param.dim(), len(shape)))
        return torch.empty_strided(shape, dense_strides(shape, order), dtype=dtype, device=device)


def line_shape(param: Tensor, declared: State) -> tuple[int, ...]:
    dims = declared.dims(param.dim())
    return tuple(size if dim in dims else 1 for dim, size in enumerate(param.shape))


def allocate_line(param: Any, declared: State, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised state by row or column, sharded as `param` is along the dimensions it keeps."""
    shape = line_shape(param, declared)
    if not shards.is_sharded(param):
        return torch.empty(shape, dtype=dtype, device=device)
    own_shape = line_shape(shards.local(param), declared) if shards.is_here(param) else (0,)
    placements = shards.placements_along(param, declared.dims(param.dim()))
    shard = torch.empty(own_shape, dtype=dtype, device=device)
    return shards.wrap(shard, param.device_mesh, placements, shape)


def block_layout(param: Tensor) -> list[list[int]]:
    """What decides which elements share a scale: each dimension's place in memory, and shards."""
    return [list(memory_order(shards.local(param))), shards.division(param)]
