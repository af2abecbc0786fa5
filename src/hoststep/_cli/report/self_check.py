"""Runs compiled kernels against the interpreter, on this machine and in this environment."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import hoststep
from hoststep._cli.report.kernels import kernel_of, options_of
from hoststep._cli.terminal import describe
from hoststep._formats import FLOAT_DTYPES, ROUNDINGS, weight_format
from hoststep._ir import Buffer, Kernel
from hoststep._ir.interpreter import interpret, work_out
from hoststep._kernels import formula_for, noise_scalars, numbers_of, square_sum_kernel
from hoststep._placement.binding import bind, run_once

_OPTIMIZERS: dict[Any, dict[str, Any]] = {
    hoststep.Adam: {"amsgrad": True},
    hoststep.AdamW: {},
    hoststep.Adagrad: {"lr_decay": 0.01},
    hoststep.Lion: {},
    hoststep.Lamb: {},
}
_NUMBERS = {"state.step": 2.0, "grad.factor": 0.5}
_ELEMENTS = 309
"""Two blocks, some whole vectors and a tail."""
_ELEMENTS_FOR_THREADS = 70_001

Check = tuple[str, Kernel, dict[Any, float], int]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _update_check(
    name: str, kind: Any, dtype: torch.dtype, given: dict[str, Any], elements: int = _ELEMENTS
) -> Check:
    options = options_of(kind, **_OPTIMIZERS[kind], **given)
    kernel = kernel_of(kind, dtype, options)
    numbers = numbers_of(options)
    numbers |= noise_scalars(1, 0) | _NUMBERS
    return (
        name,
        kernel,
        {source: work_out(formula_for(source), numbers) for source in kernel.scalars},
        elements,
    )


def _checks() -> Iterator[Check]:
    """Each rule meets each weight format and each state format, though not every pair of them."""
    weights = {
        weight_format(dtype, rounding): (dtype, rounding)
        for dtype in FLOAT_DTYPES
        for rounding in ROUNDINGS
    }
    narrow_states = cycle((torch.float32, torch.bfloat16, torch.int8))
    for kind in _OPTIMIZERS:
        for dtype, rounding in weights.values():
            state = dtype if dtype is torch.float64 else next(narrow_states)
            given: dict[str, Any] = {"rounding": rounding}
            given["state_dtype"] = None if state is dtype else state
            stored = _name(dtype) + (f" {rounding}" if dtype.itemsize == 2 else "")
            label = f"{kind.__name__}, {stored} weights, {_name(state)} state"
            if dtype is torch.float32:
                label += ", clipping, undo, all threads"
                given |= {"undo": True, "max_grad_norm": 1.0}
                yield _update_check(label, kind, dtype, given, _ELEMENTS_FOR_THREADS)
            else:
                yield _update_check(label, kind, dtype, given)
    for dtype in FLOAT_DTYPES:
        yield f"norm of {_name(dtype)} gradients", square_sum_kernel(dtype), _NUMBERS, _ELEMENTS


def _random(buffer: Buffer, elements: int, generator: torch.Generator) -> Tensor:
    """Valid in any format: second moments and scales are positive, and codes are in range."""
    values = torch.rand(buffer.length(elements), generator=generator, dtype=torch.float64)
    if buffer.name in ("weight", "grad"):
        values -= 0.5
    return (values if buffer.dtype.is_floating_point else 100 * values).to(buffer.dtype)


def _disagreement(kernel: Kernel, scalars: dict[Any, float], elements: int) -> str | None:
    generator = torch.Generator().manual_seed(0)
    expected = {
        buffer.name: _random(buffer, 1 if buffer in kernel.results else elements, generator)
        for buffer in kernel.buffers
    }
    actual = {name: tensor.clone() for name, tensor in expected.items()}
    interpret(kernel, expected, scalars)
    run_once(bind(kernel, list(actual.values())), scalars)
    wrong = [name for name, tensor in actual.items() if not torch.equal(tensor, expected[name])]
    return f"differs from the interpreter in {', '.join(wrong)}" if wrong else None


def self_check() -> dict[str, str | None]:
    """For each kernel: what is wrong with it, or None."""
    results: dict[str, str | None] = {}
    for name, kernel, scalars, elements in _checks():
        try:
            results[name] = _disagreement(kernel, scalars, elements)
        except Exception as error:  # Whatever goes wrong here is what the user came to learn.
            results[name] = describe(error)
    return results
