"""Loops that move an optimizer's bytes and compute nothing: the least time that a step can take."""

from array import array
from collections.abc import Sequence
from functools import cache, partial, reduce
from itertools import zip_longest
from operator import xor

import torch
from torch import Tensor

from hoststep._backends import Row, Work, launch_listed
from hoststep._backends.words import start_of
from hoststep._cli.bench.traffic import Traffic, moved
from hoststep._cli.bench.workload import Step
from hoststep._ir import F32, I32, Buffer, Kernel, Value, scalar, tensor_sum
from hoststep._placement.binding import bind
from hoststep._placement.layout import Picks

_SUM = Buffer("sum", torch.float64)


def _bits(buffer: Buffer) -> Value:
    loaded = buffer.load()
    return loaded.bits() if loaded.type is F32 else loaded


def _mixed(buffers: Sequence[Buffer]) -> Value:
    return reduce(xor, (_bits(buffer) for buffer in buffers if not buffer.per_block))


@cache
def moving_kernel(
    grad: Buffer, written: tuple[Buffer, ...], *, read_first: bool, backups: bool
) -> Kernel:
    """Stores every value back, XORed with all that it loaded under the scalar "mask".

    The mask is zero, so nothing changes; but LLVM cannot know, so it keeps each load and store.
    With `read_first` the stores wait for a sum over the tensor, which takes a sweep of its own.
    """
    mask, mixed = scalar("mask", I32), _mixed((grad, *written))
    if read_first:
        mixed ^= tensor_sum(mixed.to(F32)).to(F32).bits()
    stores: dict[Buffer, Value] = {}
    for buffer in written:
        bits = _bits(buffer) ^ (mask if buffer.per_block else mixed & mask)
        stores[buffer] = bits.as_float() if buffer.dtype is torch.float32 else bits
    for buffer in written if backups else ():
        backup = Buffer(f"old_{buffer.name}", buffer.dtype, buffer.per_block, streaming=True)
        stores[backup] = buffer.load()
    return Kernel("bytes only", [grad, *stores], stores)


@cache
def reading_kernel(buffers: tuple[Buffer, ...]) -> Kernel:
    return Kernel("read only", [*buffers, _SUM], {}, {_SUM: tensor_sum(_mixed(buffers).to(F32))})


class _Rows:
    """One weight's row for each pass. They are bound once, unless its gradients are sparse."""

    def __init__(self, traffic: Traffic) -> None:
        self.param, written = traffic.param, traffic.written
        assert self.param.grad is not None
        tensors = {"grad": self.param.grad} | written
        buffers = {key: Buffer(key, t.dtype, "_scales" in key) for key, t in tensors.items()}
        backups = [torch.empty_like(tensor) for tensor in written.values() if traffic.backs_up]
        self._tensors = [*written.values(), *backups]
        self._kernel = moving_kernel(
            buffers["grad"],
            tuple(buffers[key] for key in written),
            read_first=traffic.sweeps_twice,
            backups=traffic.backs_up,
        )
        self.sum = self.param.new_zeros(1, dtype=torch.float64)
        self.rows: list[Row] = []
        if not self.param.grad.is_sparse:
            for keys in traffic.earlier_reads:
                kernel = reading_kernel(tuple(buffers[key] for key in keys))
                self.rows.append(bind(kernel, [*(tensors[key] for key in keys), self.sum]))
            self.rows.append(bind(self._kernel, [self.param.grad, *self._tensors]))

    def point_at(self, grad: Tensor) -> None:
        if grad.is_sparse:
            picks = Picks(grad._indices()[0], (False, *[True] * len(self._tensors)))
            self.rows = [bind(self._kernel, [grad._values(), *self._tensors], picks=picks)]
        else:
            for row in self.rows:
                row.addresses[0] = grad.data_ptr()


class BytesOnly:
    """Makes a step's passes over its own tensors, which must be contiguous.

    `prepare` lists the rows whenever the gradients change, so `step` does nothing for each tensor.
    """

    def __init__(self, traffic: Sequence[Traffic]) -> None:
        self.weights = [_Rows(each) for each in traffic]
        self.prepare()

    def prepare(self) -> None:
        active = []
        for weight in self.weights:
            if (grad := weight.param.grad) is not None:
                weight.point_at(grad)
                active.append(weight.rows)
        self._passes = [
            array("Q", [row.address for row in rows if row]) for rows in zip_longest(*active)
        ]

    def step(self) -> None:
        for listed in self._passes:
            launch_listed(start_of(listed), len(listed), Work.KERNELS)


def device_copy(traffic: list[Traffic]) -> Step:
    """The limit on a GPU: one copy, which reads half of the step's bytes and writes the rest."""
    source = traffic[0].param.new_zeros(moved(traffic)[1] // 2, dtype=torch.uint8)
    return partial(torch.empty_like(source).copy_, source)
