"""Reads int8 state that was saved with another sharding.

Blocks are formed within a shard. So each rank puts its codes back at their places in the shards
that saved them, and decodes them there, with those shards' scales.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hoststep._formats import Format
from hoststep._ir import BLOCK, Buffer
from hoststep._kernels import Rule
from hoststep._placement import shards
from hoststep._state import conversion, lookup
from hoststep._state.tensors import allocate, expected_form


def _grid(indices: Sequence[Tensor], device: torch.device) -> tuple[Tensor, ...]:
    return torch.meshgrid([index.to(device) for index in indices], indexing="ij")


def _decode_part(
    format: Format, codes: Tensor, places: list[Tensor], shape: list[int], scales: Tensor
) -> Tensor:
    """The values of `codes`, which lay at `places` in a contiguous shard of `shape`."""
    # Only the rows in question, from one at which a block begins.
    first, row = int(places[0][0]) // BLOCK * BLOCK, math.prod(shape[1:])
    rows = codes.new_zeros(int(places[0][-1]) + 1 - first, *shape[1:])
    grid = _grid([places[0] - first, *places[1:]], codes.device)
    rows[grid] = codes
    scales = scales[first * row // BLOCK :][: -(-rows.numel() // BLOCK)]
    like = torch.empty(rows.shape, dtype=torch.float32, device="meta")
    return conversion.decode(like, format, [rows, scales], codes.device)[grid]


def _decoded(
    param: Tensor, format: Format, codes: Tensor, scales: Tensor, layout: list[list[int]]
) -> Tensor:
    """This rank's fp32 values. `scales` are those of all ranks."""
    order, division = layout
    rounds = shards.rounds_behind(tuple(division))
    if rounds is None or param.is_complex():
        raise ValueError(lookup.ANOTHER_SHARDING)
    saved_shards = shards.every_shard(param.shape, rounds)
    largest = max(math.prod(map(len, shard)) for shard in saved_shards)
    if scales.shape != (len(saved_shards) * -(-largest // BLOCK),):
        raise ValueError(lookup.ANOTHER_SHARDING)
    values = allocate(param, Buffer("values", torch.float32), codes.device)
    if not codes.numel():
        return values
    into, codes = shards.local(values).permute(order), codes.permute(order)
    own = shards.own_indices(param)
    for shard, stretch in zip(saved_shards, scales.chunk(len(saved_shards)), strict=True):
        here = [torch.isin(own[dim], shard[dim]).nonzero().flatten() for dim in order]
        if all(map(len, here)):
            places = [
                torch.searchsorted(shard[d], own[d][h]) for d, h in zip(order, here, strict=True)
            ]
            grid, shape = _grid(here, codes.device), [len(shard[dim]) for dim in order]
            into[grid] = _decode_part(format, codes[grid], places, shape, stretch)
    return values


def fitted(
    param: Tensor, saved: Mapping[str, Any], rule: Rule, device: torch.device
) -> dict[str, Any]:
    """`saved`, with int8 moments of another sharding as fp32 values. All ranks must call it."""
    state = dict(saved)
    for name, declared in rule.states.items():
        keys = lookup.keys_of(name)
        if saved.get(name) is not None or keys.codes not in saved or lookup.was_cast(saved):
            continue
        layout, scales = lookup.read_block_layout(param, saved), saved.get(keys.scales)
        format = lookup.coded_format(saved, name, declared)
        of_codes, of_scales = format.buffers(name)
        if not isinstance(scales, Tensor) or scales.dtype is not of_scales.dtype:
            continue  # Conforming it says what is wrong.
        lookup.check_readable(scales, f"state {keys.scales!r}")
        if layout[1] != shards.division(param):
            codes = shards.local(lookup.find_tensor(param, saved, of_codes)).to(device)
            state[name] = _decoded(param, format, codes, shards.gathered(scales), layout)
            del state[keys.codes], state[keys.scales]
        elif shards.is_sharded(param) and not shards.is_sharded(scales):
            whole = lookup.find_shaped(saved, keys.scales, expected_form(param, of_scales)[1])
            state[keys.scales] = placed = allocate(param, of_scales, device)
            if shards.is_here(placed):
                shards.local(placed).copy_(shards.own_part(whole, placed))
    return state
