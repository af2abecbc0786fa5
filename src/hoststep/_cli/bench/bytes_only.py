"""Loops that move an optimizer's bytes and compute nothing: the least time that a step can take."""

from collections.abc import Sequence
from functools import cache, reduce
from operator import xor

import torch
from torch import Tensor

from hoststep._backends import Work, launch
from hoststep._cli.bench.workload import gradients
from hoststep._ir import F32, I32, Buffer, Kernel, Value, scalar, tensor_sum
from hoststep._step.binding import bind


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


def _bytes_of(tensors: Sequence[Sequence[Tensor]]) -> int:
    return sum(tensor.nbytes for row in tensors for tensor in row)


class _Loop:
    """A table bound once, so that a run costs nothing in Python for each tensor."""

    def __init__(self, kernel: Kernel, tensors: Sequence[Sequence[Tensor]]) -> None:
        self._tensors = tensors  # The table holds only their addresses.
        self._rows = [bind(kernel, row) for row in tensors]

    def run(self) -> None:
        launch(self._rows, Work.PASSES)


class BytesOnly:
    """Makes the passes of `optimizer`'s step over its own tensors, which must be contiguous.

    `two_passes` reads each tensor's buffers once more before writing them, as Lamb must.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, *, two_passes: bool) -> None:
        (group,) = optimizer.param_groups
        params = group["params"]
        state = {
            key: value
            for key, value in optimizer.state[params[0]].items()
            if isinstance(value, Tensor) and (value.shape == params[0].shape or "_scales" in key)
        }
        buffers = (
            Buffer("weight", params[0].dtype),
            *(Buffer(key, value.dtype, "_scales" in key) for key, value in state.items()),
        )
        written = [[param, *(optimizer.state[param][key] for key in state)] for param in params]
        backups = [list(map(torch.empty_like, row)) if group["undo"] else [] for row in written]
        grads = [[grad] for grad in gradients(params)]
        grad = Buffer("grad", grads[0][0].dtype)
        kernel = moving_kernel(grad, buffers, read_first=two_passes, backups=group["undo"])

        rows = [[*g, *w, *b] for g, w, b in zip(grads, written, backups, strict=True)]
        self._loops = [_Loop(kernel, rows)]
        read = _bytes_of(grads) + _bytes_of(written)
        self.bytes = read * (1 + two_passes) + _bytes_of(written) + _bytes_of(backups)
        if group["max_grad_norm"] is not None:
            self._loops.insert(0, _Loop(_reading_kernel(grad), grads))
            self.bytes += _bytes_of(grads)

    def step(self) -> None:
        for loop in self._loops:
            loop.run()
