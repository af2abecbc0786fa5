"""Divides tensors into the buckets in which they cross between device and host."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hoststep._placement.layout import Order, dense_strides, memory_order

BUCKET_ELEMENTS = 1 << 24
"""A multiple of BLOCK, so that a tensor's update can be divided where its buckets are.

A bucket's update must take longer than queueing its copies does.
"""


class Form(NamedTuple):
    """What decides a weight's place on the host."""

    shape: torch.Size
    order: Order
    strides: tuple[int, ...]
    """On the host, where it has no gaps."""
    device: torch.device
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype

    @staticmethod
    def of(weight: Tensor, grad_dtype: torch.dtype) -> "Form":
        shape, order = weight.shape, memory_order(weight)
        strides = dense_strides(shape, order)
        return Form(shape, order, strides, weight.device, weight.dtype, grad_dtype)

    def fits(self, grad: Tensor) -> bool:
        found = grad.layout, grad.shape, grad.device, grad.dtype
        return found == (torch.strided, self.shape, self.device, self.grad_dtype)


class Segment(NamedTuple):
    """Elements `start` to `stop` of a tensor, in its memory order."""

    tensor: int
    start: int
    stop: int


@dataclass
class Unit:
    """Contiguous on the host: one large tensor, or a bucket of small ones."""

    form: Form
    """Of its first tensor. The others have the same device and dtypes."""
    tensors: list[int] = field(default_factory=list)
    elements: int = 0


def divide(forms: Sequence[Form], first: int) -> list[Unit]:
    """Tensors from `first` on, last first: the order in which backward finishes them."""
    units: list[Unit] = []
    filling: dict[tuple[object, ...], Unit] = {}
    for index, form in reversed(list(enumerate(forms))[first:]):
        kind, elements = (form.device, form.weight_dtype, form.grad_dtype), form.shape.numel()
        unit = filling.get(kind)
        if unit is None or unit.elements + elements > BUCKET_ELEMENTS:
            units.append(unit := Unit(form))
            if 2 * elements <= BUCKET_ELEMENTS:  # Biases between large weights share a bucket.
                filling[kind] = unit
        unit.tensors.append(index)
        unit.elements += elements
    return sorted(units, key=lambda unit: -unit.tensors[-1])


def segments_of(unit: Unit, forms: Sequence[Form]) -> list[list[Segment]]:
    """The unit's buckets, in the order of their host memory."""
    if unit.elements <= BUCKET_ELEMENTS:
        return [[Segment(index, 0, forms[index].shape.numel()) for index in unit.tensors]]
    starts = range(0, unit.elements, BUCKET_ELEMENTS)
    return [[Segment(unit.tensors[0], s, min(s + BUCKET_ELEMENTS, unit.elements))] for s in starts]
