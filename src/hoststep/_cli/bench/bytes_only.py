"""Loops that move an optimizer's bytes and compute nothing: the least time that a step can take."""

from array import array
from collections.abc import Sequence
from functools import cache, reduce
from operator import xor
from typing import Any

import torch
from torch import Tensor

from hoststep._backends import Row, Work, launch, launch_listed
from hoststep._backends.words import start_of
from hoststep._ir import F32, I32, Buffer, Kernel, Value, scalar, tensor_sum
from hoststep._placement.binding import bind


def _bits(buffer: Buffer) -> Value:
    loaded = buffer.load()
    return loaded.bits() if loaded.type is F32 else loaded


@cache
def moving_kernel(
    grad: Buffer, written: tuple[Buffer, ...], *, read_first: bool, backups: bool
) -> Kernel:
    """Stores every value back, XORed with all that it loaded under the scalar "mask".

    The mask is zero, so nothing changes; but LLVM cannot know, so it keeps each load and store.
    """
    mask = scalar("mask", I32)
    mixed = reduce(xor, (_bits(buffer) for buffer in (grad, *written) if not buffer.per_block))
    stores: dict[Buffer, Value] = {}
    for buffer in written:
        bits = _bits(buffer) ^ (mask if buffer.per_block else mixed & mask)
        stores[buffer] = bits.as_float() if buffer.dtype is torch.float32 else bits
    for buffer in written if backups else ():
        backup = Buffer(f"old_{buffer.name}", buffer.dtype, buffer.per_block, streaming=True)
        stores[backup] = buffer.load()
    sums = [tensor_sum(mixed.to(F32))] if read_first else []
    return Kernel("bytes only", [grad, *stores], stores, sums)


@cache
def _reading_kernel(grad: Buffer) -> Kernel:
    return Kernel("read only", [grad], {}, [tensor_sum(_bits(grad).to(F32))])


class _Launch:
    """Its rows are listed beforehand, so a run costs nothing in Python for each tensor."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self._listed = rows, array("Q", [row.address for row in rows])
        self._on_sycl = any(row.sycl_device for row in rows)
        self._arguments = start_of(self._listed), len(rows), int(Work.PASSES), 1.0, 1.0

    def run(self) -> None:
        if self._on_sycl:
            launch(self._rows, Work.PASSES)
        else:
            launch_listed(*self._arguments)


class _Passes:
    """The rows for one parameter. They are bound once, unless its gradients are sparse."""

    def __init__(
        self, param: Tensor, state: dict[str, Any], group: dict[str, Any], two_passes: bool
    ) -> None:
        assert param.grad is not None
        state = {
            key: value
            for key, value in state.items()
            if isinstance(value, Tensor) and (value.shape == param.shape or "_scales" in key)
        }
        written = {"weight": param.detach(), **state}
        buffers = tuple(Buffer(key, t.dtype, "_scales" in key) for key, t in written.items())
        undo, clips = group.get("undo", False), group.get("max_grad_norm") is not None
        grad = Buffer("grad", param.grad.dtype)
        backups = [torch.empty_like(tensor) for tensor in written.values() if undo]
        self.param, self._tensors = param, [*written.values(), *backups]
        self._kernel = moving_kernel(grad, buffers, read_first=two_passes, backups=undo)
        self.rows: list[Row] = []
        """The update's, then that of the norm if there is one."""
        if not param.grad.is_sparse:
            self.rows.append(bind(self._kernel, [param.grad, *self._tensors]))
            self.rows += [bind(_reading_kernel(grad), [param.grad])] if clips else []
        of_grad = param.numel() * grad.dtype.itemsize
        read = of_grad + sum(tensor.nbytes for tensor in written.values())
        stored = sum(tensor.nbytes for tensor in self._tensors)
        self._bytes = read * (1 + two_passes) + stored + of_grad * clips

    @property
    def bytes(self) -> int:
        return self._bytes * self.rows[0].elements // self.param.numel()

    def point_at(self, grad: Tensor) -> None:
        if grad.is_sparse:
            picked = [False, *[True] * len(self._tensors)]
            tensors = [grad._values(), *self._tensors]
            self.rows = [bind(self._kernel, tensors, picked, grad._indices()[0])]
        else:
            for row in self.rows:
                row.addresses[0] = grad.data_ptr()


class BytesOnly:
    """Makes the passes of `optimizer`'s step over its own tensors, which must be contiguous.

    State that has no value for each element is left out. `two_passes` reads each tensor's buffers
    once more before writing them, as Lamb must. Call `prepare` whenever the gradients change.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, *, two_passes: bool) -> None:
        self._all = [
            _Passes(param, optimizer.state[param], group, two_passes)
            for group in optimizer.param_groups
            for param in group["params"]
        ]
        self.prepare()

    @property
    def bytes(self) -> int:
        return sum(passes.bytes for passes in self._active)

    @property
    def elements(self) -> int:
        return sum(passes.rows[0].elements for passes in self._active)

    def prepare(self) -> None:
        self._active: list[_Passes] = []
        for passes in self._all:
            if (grad := passes.param.grad) is not None:
                passes.point_at(grad)
                self._active.append(passes)
        by_kernel = zip(*(passes.rows for passes in self._active), strict=True)
        self._launches = [_Launch(rows) for rows in by_kernel][::-1]

    def step(self) -> None:
        for listed in self._launches:
            listed.run()
