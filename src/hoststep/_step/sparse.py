"""The part of a weight that a sparse gradient names. No work here grows with the weight."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hoststep._backends.cpu.distinct import distinct
from hoststep._backends.memory import check_backed
from hoststep._ir import BLOCK
from hoststep._placement.layout import dense_strides, memory_order

Index = tuple[Tensor, ...]
_MOST_OVERHEAD = 32
"""Moving a row's neighbours with it, up to this much, is cheaper than indexing each element."""


def _out_of_range(size: int) -> ValueError:
    return ValueError(f"its sparse gradient has an index outside 0 to {size - 1}")


def named_entries(grad: Tensor) -> tuple[Index, Tensor]:
    """A copy of the indices, each once, and their values, in at least fp32.

    Duplicates are added in the order in which they come.
    """
    indices, values = grad._indices(), grad.detach()._values()
    check_backed(indices, "its sparse gradient")
    check_backed(values, "its sparse gradient")
    sizes, by_rows, indices = grad.shape[: len(indices)], len(indices) == 1, indices.cpu()
    for along, size in () if by_rows else zip(indices, sizes, strict=True):
        if len(along) and not 0 <= along.min() <= along.max() < size:
            raise _out_of_range(size)
    flat = indices[0] if sizes else indices.new_zeros(len(values))
    for dim in range(1, len(sizes)):
        flat = flat * sizes[dim] + indices[dim]
    found = distinct(flat, math.prod(sizes))
    if found is None:
        raise _out_of_range(math.prod(sizes))
    index = (found.numbers,) if by_rows else indices.index_select(1, found.firsts)
    precise = torch.promote_types(values.dtype, torch.float32)  # A sum can overflow fp16.
    if len(found.repeats):
        firsts, repeats, owners = (places.to(grad.device) for places in found[1:])
        totals, more = (values.index_select(0, at).to(precise) for at in (firsts, repeats))
        # Each of these keeps that order on its own kind of device only.
        if grad.is_cpu:
            values = totals.index_add_(0, owners, more)
        else:
            values = totals.index_put_((owners,), more, accumulate=True)
    return tuple(along.to(grad.device) for along in index), values.resolve_conj().to(precise)


@dataclass(frozen=True)
class Selection:
    """Elements of a weight, and of all that has its shape, laid out as their gradient is."""

    index: Index
    blocks: Tensor | None = None
    """With int8 state, whole blocks are selected."""
    named: Tensor | None = None
    """Then these are the elements that the gradient names."""

    def _index_for(self, per_block: bool) -> Index:
        return (self.blocks,) if per_block and self.blocks is not None else self.index

    def take(self, tensor: Tensor, per_block: bool = False) -> Tensor:
        index = self._index_for(per_block)
        return (
            tensor.detach().index_select(0, index[0]) if len(index) == 1 else tensor.detach()[index]
        )

    def put(self, tensor: Tensor, values: Tensor, per_block: bool = False) -> None:
        index = self._index_for(per_block)
        if values.device != tensor.device:  # State can move between a step and its rollback.
            index, values = tuple(x.to(tensor.device) for x in index), values.to(tensor.device)
        if len(index) == 1:
            tensor.detach().index_copy_(0, index[0], values)
        else:
            tensor.detach()[index] = values


def _runs(numbers: Tensor, length: int, limit: int) -> Tensor:
    """For each of the sorted numbers n, those from n * length on, as far as they are in range."""
    runs = (numbers[:, None] * length + torch.arange(length, device=numbers.device)).flatten()
    return runs[runs < limit]


def _whole_bands(
    weight: Tensor, rows: Tensor, values: Tensor, height: int
) -> tuple[Selection, Tensor]:
    """A band is `height` rows, and starts and ends where blocks do."""
    bands, which = (rows // height).unique(return_inverse=True)
    covered, spots = _runs(bands, height, len(weight)), which * height + rows % height
    blocks = _runs(
        bands, height * math.prod(weight.shape[1:]) // BLOCK, -(-weight.numel() // BLOCK)
    )
    grad = values.new_zeros(len(covered), *values.shape[1:]).index_copy_(0, spots, values)
    named = torch.zeros_like(covered, dtype=torch.bool).index_fill_(0, spots, True)
    named = named.view(-1, *[1] * (grad.dim() - 1)).expand(grad.shape)
    return Selection((covered,), blocks, named), grad


def whole_blocks(weight: Tensor, index: Index, values: Tensor) -> tuple[Selection, Tensor]:
    """A block's scale serves all of it, so each block that is touched is decoded and encoded."""
    order, device = memory_order(weight), values.device
    strides, inner = dense_strides(weight.shape, order), values.shape[1:]
    height = BLOCK // math.gcd(BLOCK, inner.numel())
    overhead = height * inner.numel() / max(BLOCK, inner.numel())
    if len(index) == 1 and list(order) == sorted(order) and overhead <= _MOST_OVERHEAD:
        return _whole_bands(weight, index[0], values, height)
    places = sum(along * stride for along, stride in zip(index, strides, strict=False))
    places = torch.as_tensor(places).view(-1, *[1] * len(inner))
    for dim, (size, stride) in enumerate(zip(inner, strides[len(index) :], strict=True)):
        steps = torch.arange(size, device=device) * stride
        places = places + steps.view(-1, *[1] * (len(inner) - 1 - dim))
    blocks, which = (places // BLOCK).unique(return_inverse=True)
    covered = _runs(blocks, BLOCK, weight.numel())
    spots = which * BLOCK + places % BLOCK
    grad, named = values.new_zeros(len(covered)), values.new_zeros(len(covered), dtype=torch.bool)
    grad[spots], named[spots] = values, True
    unravelled = tuple(
        covered // stride % max(size, 1) for stride, size in zip(strides, weight.shape, strict=True)
    )
    return Selection(unravelled, blocks, named), grad


def made_dense(
    grad: Tensor, index: Index, values: Tensor, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The whole gradient, and on `device` a view that is True at the elements that it names."""
    dense = values.new_zeros(grad.shape)
    named = torch.zeros(grad.shape[: len(index)], dtype=torch.bool, device=device)
    if len(values):
        dense[index] = values if index else values[0]
        named[tuple(along.to(device) for along in index)] = True
    shape = (*grad.shape, 2) if grad.is_complex() else grad.shape
    return dense, named.view((*named.shape, *[1] * (len(shape) - len(index)))).expand(shape)
