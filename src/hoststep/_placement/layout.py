"""Works out, from shapes and strides alone, how a kernel walks its tensors."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from hoststep._backends import Strides
from hoststep._backends.memory import overlaps_itself
from hoststep._ir import Kernel

Order = tuple[int, ...]
"""Dimensions, from the slowest in memory to the fastest."""

Shape = tuple[int, ...]
Description = tuple[torch.dtype, Sequence[int], tuple[int, ...]]
"""A tensor's dtype, shape and strides."""


class Walk(NamedTuple):
    elements: int
    strides: Strides | None


@lru_cache(maxsize=4096)
def _order(shape: Sequence[int], strides: tuple[int, ...]) -> Order:
    # The stride of a dimension of one element says nothing, so those keep their places.
    moving = [dim for dim, size in enumerate(shape) if size > 1]
    by_stride = iter(sorted(moving, key=lambda dim: -strides[dim]))
    return tuple(next(by_stride) if size > 1 else dim for dim, size in enumerate(shape))


def memory_order(tensor: Tensor) -> Order:
    return _order(tensor.shape, tensor.stride())


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    """The strides of a tensor without gaps whose dimensions lie in `order`."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


@torch.inference_mode(False)
def dense_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised tensor that a kernel walks as a plain array beside `tensor`."""
    strides = dense_strides(tensor.shape, memory_order(tensor))
    return torch.empty_strided(
        tensor.shape, strides, dtype=dtype or tensor.dtype, device=tensor.device
    )


def _merge(sizes: list[int], strides: list[list[int]]) -> None:
    """Joins neighbouring dimensions, fastest first, wherever every buffer allows it."""
    for dim in range(len(sizes) - 1, 0, -1):
        if all(steps[dim] == steps[dim - 1] * sizes[dim - 1] for steps in strides):
            sizes[dim - 1] *= sizes.pop(dim)
            for steps in strides:
                del steps[dim]


@lru_cache(maxsize=4096)
def plan_walk(
    kernel: Kernel, descriptions: tuple[Description | None, ...], shape: Shape, order: Order
) -> Walk:
    """Visits the indices of `shape` in `order`. A buffer with no description is a plain array.

    Raises ValueError or TypeError for tensors that do not fit the kernel or each other.
    """
    elements = math.prod(shape)
    fastest_first = [dim for dim in reversed(order) if shape[dim] > 1]
    sizes = [shape[dim] for dim in fastest_first]
    walked: dict[int, list[int]] = {}
    for slot, (buffer, description) in enumerate(zip(kernel.buffers, descriptions, strict=True)):
        if description is None:
            continue
        dtype, own_shape, strides = description
        if dtype is not buffer.dtype:
            raise TypeError(f"{buffer.name} has dtype {dtype}, but must have {buffer.dtype}")
        if buffer.uniform or buffer in kernel.results:  # These are never a user's tensors.
            continue
        expected = (buffer.length(elements),) if buffer.per_block else shape
        if tuple(own_shape) != expected:
            raise ValueError(
                f"{buffer.name} has shape {tuple(own_shape)}, but must have {expected}"
            )
        if elements and buffer in kernel.stores and overlaps_itself(own_shape, strides):
            raise ValueError(f"{buffer.name} overlaps itself in memory; give it a clone()")
        if buffer in kernel.walked:
            walked[slot] = [strides[dim] for dim in fastest_first]
        elif buffer.per_block and expected[0] > 1 and strides != (1,):
            raise ValueError(f"{buffer.name} must be contiguous")

    _merge(sizes, list(walked.values()))
    plain = [math.prod(sizes[:dim]) for dim in range(len(sizes))]
    of_buffers = tuple(
        None if walked.get(slot, plain) == plain else tuple(walked[slot])
        for slot in range(len(kernel.buffers))
    )
    gaps = Strides(tuple(sizes), of_buffers) if elements and any(of_buffers) else None
    return Walk(elements, gaps)


class Picks(NamedTuple):
    """The rows that a sparse gradient names: int64s that the caller has found to be in range."""

    rows: Tensor
    picked: tuple[bool, ...]
    """For each buffer: whether it has all rows. The others have only those that are named."""


_APART = (1 << 61) - 1  # A stride that no other dimension can be merged with.


def plan_picked_walk(
    kernel: Kernel,
    descriptions: tuple[Description | None, ...],
    shape: Shape,
    order: Order,
    picks: Picks,
) -> Walk:
    """`order` starts with the rows. Two stand for any number, so one plan serves every step."""
    two_rows = tuple(
        own and (own[0], (2, *own[1][1:]), (_APART, *own[2][1:]) if is_picked else own[2])
        for own, is_picked in zip(descriptions, picks.picked, strict=True)
    )
    elements, found = plan_walk(kernel, two_rows, (2, *shape[1:]), order)
    if found is None:
        return Walk(0, None)
    of_buffers = tuple(
        (*steps[:-1], own[2][0]) if steps and own and is_picked else steps
        for steps, own, is_picked in zip(found.of_buffers, descriptions, picks.picked, strict=True)
    )
    addresses = tuple(picks.rows.data_ptr() * is_picked for is_picked in picks.picked)
    count = len(picks.rows)
    return Walk(elements // 2 * count, Strides((*found.sizes[:-1], count), of_buffers, addresses))
