"""Runs a kernel eagerly with torch: slow, and the definition of what each operation means."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hoststep._ir.kernel import BLOCK, Kernel
from hoststep._ir.value import BOOL, F32, F64, I32, Value

DTYPES = {BOOL: torch.bool, I32: torch.int32, F32: torch.float32, F64: torch.float64}
_HALVES = (torch.float16, torch.bfloat16)


def _sqrt(values: Tensor) -> Tensor:
    # torch's vectorised square root is not correctly rounded on every build.
    roots = [math.sqrt(value) if value >= 0 else math.nan for value in values.tolist()]
    return torch.tensor(roots, dtype=values.dtype)


def _unsigned_bits(halves: Tensor) -> Tensor:
    return halves.view(torch.int16).int() & 0xFFFF


def _block_max(values: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(values, (0, -len(values) % BLOCK))
    return padded.view(-1, BLOCK).amax(1).repeat_interleave(BLOCK)[: len(values)]


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": lambda bits, places: ((bits.long() & 0xFFFFFFFF) >> places).int(),
    "shift_right_signed": operator.rshift,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "negate": operator.neg,
    "above_unsigned": lambda left, right: left.long() % 2**32 > right.long() % 2**32,
    "unordered": lambda left, right: left.isnan() | right.isnan(),
    "rarely": lambda condition: condition,
    "abs": torch.abs,
    "sqrt": _sqrt,
    "select": torch.where,
    "to_half": lambda values: _unsigned_bits(values.half()),
    "from_half": lambda bits: bits.short().view(torch.float16).float(),
    "tensor_sum": lambda values: values.sum().repeat(len(values)),
    "block_max": _block_max,
}


def work_out(source: str | Value, named: Mapping[Any, float]) -> float:
    """The number that a scalar stands for."""

    @cache
    def evaluate(value: Value) -> Tensor:
        if value.op in ("constant", "scalar"):
            number = value.attr if value.op == "constant" else named[value.attr]
            return torch.tensor([number], dtype=DTYPES[value.type], device="cpu")
        arguments = list(map(evaluate, value.args))
        if value.op == "convert":
            return arguments[0].to(DTYPES[value.type])
        function = getattr(torch, value.attr) if value.op == "libm" else OPERATIONS[value.op]
        return function(*arguments)

    return named[source] if isinstance(source, str) or source in named else evaluate(source).item()


def interpret(
    kernel: Kernel,
    tensors: Mapping[str, Tensor],
    scalars: Mapping[Any, float],
    ordinal: int = 0,
    first_index: int = 0,
) -> list[float]:
    """Applies `kernel` in place to flat CPU tensors, by buffer name, and returns its sums."""
    count = len(tensors[kernel.buffers[0].name])

    @cache
    def evaluate(value: Value) -> Tensor:
        dtype = DTYPES[value.type]

        def repeated(number: float) -> Tensor:
            wide = torch.int64 if value.type is I32 else torch.float64
            return torch.full((count,), number, dtype=wide).to(dtype)

        match value.op:
            case "constant":
                return repeated(value.attr)
            case "scalar":
                return repeated(work_out(value.attr, scalars))
            case "ordinal":
                return repeated(ordinal)
            case "index":
                return torch.arange(first_index, first_index + count).int()
            case "load":
                stored = tensors[value.attr.name]
                if value.attr.per_block:
                    stored = stored.repeat_interleave(BLOCK)[:count]
                if stored.dtype in _HALVES:
                    return _unsigned_bits(stored)
                return stored.to(dtype, copy=True)
            case "convert":
                return evaluate(value.args[0]).to(dtype)
            case "reinterpret":
                return evaluate(value.args[0]).view(dtype)
        return OPERATIONS[value.op](*map(evaluate, value.args))

    sums = [evaluate(total.args[0]).sum().item() for total in kernel.sums]
    results = {buffer: evaluate(value) for buffer, value in kernel.stores.items()}
    for buffer, result in results.items():
        stored = result.short().view(buffer.dtype) if buffer.dtype in _HALVES else result
        tensors[buffer.name].copy_(stored[::BLOCK] if buffer.per_block else stored)
    return sums
