"""Divides tensors into buckets: the amounts in which they are copied and updated."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hoststep._placement.layout import Order, dense_strides, memory_order

BUCKET_ELEMENTS = 1 << 24
"""A multiple of BLOCK, so that a tensor's update can be divided where its buckets are.

A bucket's update must take longer than queueing its copies does.
"""


class Layout(NamedTuple):
    """How a weight and its gradient lie on the host: in the weight's order, without gaps."""

    shape: torch.Size
    order: Order
    strides: tuple[int, ...]
    device: torch.device
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype

    @staticmethod
    def of(weight: Tensor, grad_dtype: torch.dtype) -> "Layout":
        shape, order = weight.shape, memory_order(weight)
        strides = dense_strides(shape, order)
        return Layout(shape, order, strides, weight.device, weight.dtype, grad_dtype)

    def fits(self, grad: Tensor) -> bool:
        found = grad.layout, grad.shape, grad.device, grad.dtype
        return found == (torch.strided, self.shape, self.device, self.grad_dtype)


class Segment(NamedTuple):
    """Elements `start` to `stop` of a tensor, in its memory order."""

    key: int
    """The id of the weight."""
    layout: Layout
    start: int
    stop: int


def divide(layouts: Mapping[int, Layout]) -> list[list[Segment]]:
    """Lists of whole tensors to lay end to end: one large tensor, or small ones to fill a bucket.

    The last tensors come first, since backward finishes them first.
    """
    found: list[list[Segment]] = []
    filling: dict[tuple[object, ...], tuple[list[Segment], int]] = {}
    for key, layout in reversed(list(layouts.items())):
        kind, elements = layout[3:], layout.shape.numel()
        members, used = filling.get(kind, ([], 0))
        if not members or used + elements > BUCKET_ELEMENTS:
            members, used = [], 0
            found.append(members)
        members.append(Segment(key, layout, 0, elements))
        if len(members) > 1 or 2 * elements <= BUCKET_ELEMENTS:
            filling[kind] = members, used + elements  # Biases between large weights share a bucket.
    position = {key: position for position, key in enumerate(layouts)}
    return sorted(found, key=lambda members: -position[members[-1].key])


def cut(whole: Segment) -> list[Segment]:
    """A tensor's segments, each of at most one bucket."""
    key, layout, _, stop = whole
    starts = range(0, stop or 1, BUCKET_ELEMENTS)
    return [Segment(key, layout, start, min(start + BUCKET_ELEMENTS, stop)) for start in starts]
