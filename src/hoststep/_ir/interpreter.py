"""Runs a kernel eagerly with torch: slow, and the definition of what each operation means."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hoststep._ir.kernel import BAND, BLOCK, CHUNK, SUM_LANES, Kernel
from hoststep._ir.value import BOOL, F32, F64, I32, Value, walk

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


def _one_by_one(terms: Tensor) -> Tensor:
    """Adds along the last dimension, from 0.0."""
    return reduce(operator.add, terms.unbind(-1), terms.new_zeros(terms.shape[:-1]))


def _sum_along_width(lines: Tensor) -> Tensor:
    total = lines.new_zeros(lines.shape[:-1])
    for chunk in lines.split(CHUNK, -1):
        groups = chunk.shape[-1] // SUM_LANES
        whole, leftover = chunk.tensor_split([groups * SUM_LANES], -1)
        lanes = _one_by_one(whole.reshape(*total.shape, groups, SUM_LANES).mT)
        total = total + reduce(operator.add, lanes.unbind(-1), _one_by_one(leftover))
    return total


def _sum_along_height(planes: Tensor) -> Tensor:
    return _one_by_one(torch.stack([_one_by_one(band.mT) for band in planes.split(BAND, -2)], -1))


def _largest(lines: Tensor) -> Tensor:
    largest = torch.nn.functional.pad(lines, (0, 1), value=-math.inf).amax(-1)
    has_positive_zero = ((lines == 0) & ~lines.signbit()).any(-1)
    return torch.where((largest == 0) & has_positive_zero, 0.0, largest)


def _reduce(reduction: Value, terms: Tensor, planes: tuple[int, int, int] | None) -> Tensor:
    terms = terms.view(planes if reduction.attr and planes else (1, 1, len(terms)))
    down = reduction.attr == "height"
    if reduction.op.endswith("max"):
        return _largest(terms.mT if down else terms).flatten()
    return (_sum_along_height if down else _sum_along_width)(terms).flatten()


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
    "block_max": _block_max,
}


def _evaluator(operate: Callable[[Value, list[Tensor]], Tensor]) -> Callable[[Value], Tensor]:
    """Works out each value once, from those of its arguments."""
    known: dict[Value, Tensor] = {}

    def evaluate(root: Value) -> Tensor:
        for value in walk([root], known.__contains__):
            known[value] = operate(value, [known[argument] for argument in value.args])
        return known[root]

    return evaluate


def work_out(source: str | Value, named: Mapping[Any, float]) -> float:
    """The number that a scalar stands for."""

    @_evaluator
    def evaluate(value: Value, arguments: list[Tensor]) -> Tensor:
        if value.op in ("constant", "scalar"):
            number = value.attr if value.op == "constant" else named[value.attr]
            return torch.tensor([number], dtype=DTYPES[value.type], device="cpu")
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
    plane: tuple[int, int] | None = None,
    planes: int | None = None,
) -> None:
    """Applies `kernel` in place to flat CPU tensors, by buffer name. The options are a row's."""
    lead = next(b for b in (*kernel.walked, *kernel.buffers) if b.name in tensors)
    count = len(tensors[lead.name])
    stack = plane and (count // math.prod(plane) if planes is None else planes, *plane)

    @_evaluator
    def evaluate(value: Value, arguments: list[Tensor]) -> Tensor:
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
                if value.attr.uniform:
                    stored = stored.reshape(1).repeat(count)
                if stored.dtype in _HALVES:
                    return _unsigned_bits(stored)
                return stored.to(dtype, copy=True)
            case "convert":
                return arguments[0].to(dtype)
            case "reinterpret":
                return arguments[0].view(dtype)
            case "tensor_sum" | "tensor_max":
                return _reduce(value, arguments[0], None).repeat(count)
        return OPERATIONS[value.op](*arguments)

    results = {b: _reduce(v, evaluate(v.args[0]), stack) for b, v in kernel.results.items()}
    if kernel.gate is None or evaluate(kernel.gate).all():
        results |= {buffer: evaluate(value) for buffer, value in kernel.stores.items()}
    for buffer, result in results.items():
        stored = result.short().view(buffer.dtype) if buffer.dtype in _HALVES else result
        destination = tensors[buffer.name]
        destination.copy_((stored[::BLOCK] if buffer.per_block else stored).view(destination.shape))
