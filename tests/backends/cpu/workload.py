"""Kernels of every rule and format, awkward inputs for them, and ways to run them."""

import math
import os
import subprocess
import sys
from array import array
from functools import cache
from pathlib import Path

import torch

from hoststep._backends import Formulas, Numbers, Work, launch
from hoststep._ir import F64, constant
from hoststep._ir.interpreter import interpret
from hoststep._kernels import COUNT_BEFORE, formula_for, square_sum_kernel, update_kernel
from hoststep._placement.binding import bind, run_once
from tests.backends.catalogue import (
    BF16,
    F16,
    GRAD_FACTOR,
    OTHER_SAMPLES,
    SAMPLES,
    UNIFORM,
    assert_same_bits,
    named_numbers,
    scalars,
    shape_of,
    update,
)

ORDINAL, FIRST_INDEX = 7, 2**32 - 1000  # Indices wrap inside the tensor.
SHAPE = (37, 1013)  # Several chunks, then part of a block, then part of a vector.
_NEVER_NEGATIVE = ("_sq", "sum", "square_avg", "acc_delta", "exp_inf", "step_size")

_UPDATES = SAMPLES | {
    "lamb-fp16-bf16": update("lamb", F16, "compensated", BF16, undo=True, clipped=True, gated=True),
}
KERNELS = {name: update_kernel(options, sums=True) for name, options in _UPDATES.items()}
KERNELS["norm-fp16"] = square_sum_kernel(F16)
KERNELS["norm-fp64"] = square_sum_kernel(torch.float64)
OF_EVERY_FORMAT = list(KERNELS)
KERNELS |= {name: update_kernel(options) for name, options in OTHER_SAMPLES.items()}
STEP = 7  # RAdam has begun to adapt.


@cache
def scalars_of(name):
    return scalars(KERNELS[name], STEP)


def _random(buffer, length, finite, generator):
    if buffer.uniform:
        return torch.tensor([UNIFORM])
    if buffer.dtype is torch.bool:
        return torch.randint(2, (length,), generator=generator)
    if not buffer.dtype.is_floating_point:
        limits = torch.iinfo(buffer.dtype)
        # The largest codes stand for infinity.
        return torch.randint(limits.min + 2, limits.max, (length,), generator=generator)
    values = torch.randn(length, generator=generator, dtype=torch.float64)
    info = torch.finfo(buffer.dtype)
    specials = [0.0, -0.0, info.smallest_normal, info.smallest_normal / 4, -info.smallest_normal]
    specials += [] if finite else [info.max, -info.max, math.inf, -math.inf, math.nan]
    if not buffer.per_block:
        values *= 2.0 ** torch.randint(-20, 4, (length,), generator=generator)
        places = torch.randint(max(length, 1), (length // 20,), generator=generator).unique()
        values[places] = torch.tensor(specials, dtype=torch.float64)[places % len(specials)]
    if buffer.name == "grad_avg":  # Its square is taken from the mean square.
        return values * 2.0**-24
    unsigned = buffer.per_block or buffer.name.removesuffix("_codes").endswith(_NEVER_NEGATIVE)
    return values.abs() if unsigned else values


def inputs(name, shape=SHAPE):
    """With zeros and subnormals; and infinities and NaN, unless they would fill a whole sum."""
    kernel, generator = KERNELS[name], torch.Generator().manual_seed(0)
    shapes = {buffer: shape_of(kernel, buffer, shape) for buffer in kernel.buffers}
    return [
        _random(buffer, math.prod(own), bool(kernel.reductions), generator)
        .to(buffer.dtype)
        .view(own)
        for buffer, own in shapes.items()
    ]


def row_of(kernel, tensors, **options):
    return bind(kernel, tensors, ordinal=ORDINAL, first_index=FIRST_INDEX, **options)


def run(kernel, tensors, numbers=None):
    """Runs the compiled kernel in place."""
    run_once(row_of(kernel, tensors), numbers or {})


def run_with_formulas(kernel, tensors, count):
    """As a step does: the row works out its scalars from `count`, and advances that."""
    named = named_numbers(STEP)
    del named["state.step"]
    results, cells = tuple(map(formula_for, kernel.scalars)), {"state.step": COUNT_BEFORE + 1.0}
    formulas = Formulas(tuple(named), (), results, cells, constant(0, F64))
    row = row_of(kernel, tensors, numbers=Numbers(formulas, array("d", named.values()), array("d")))
    row.addresses[len(tensors)] = count.data_ptr()
    assert not launch([row], Work.STEP, GRAD_FACTOR)


def stepped(name, tensors=None):
    """The outcome of `run_with_formulas`, and then the count."""
    count = torch.tensor([STEP - 1.0])
    return [*outcome(name, tensors, lambda k, t, _: run_with_formulas(k, t, count)), count]


def run_interpreted(kernel, tensors, numbers=None):
    by_name = {b.name: t.view(-1) for b, t in zip(kernel.buffers, tensors, strict=True)}
    interpret(kernel, by_name, numbers or {}, ORDINAL, FIRST_INDEX)


def outcome(name, tensors=None, runner=run):
    """The tensors after a step, its results among them."""
    tensors = tensors or inputs(name)
    runner(KERNELS[name], tensors, scalars_of(name))
    return tensors


@cache
def interpreted(name):
    return outcome(name, runner=run_interpreted)


def assert_same_outcome(actual, expected):
    for slot, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_same_bits(ours, theirs, f"buffer {slot}")


def start_module(module, *arguments, emulator=(), **environment):
    """Starts a module of this directory in a process of its own."""
    return subprocess.Popen(
        [*emulator, sys.executable, "-m", f"tests.backends.cpu.{module}", *map(str, arguments)],
        cwd=Path(__file__).parents[3],
        env={k: v for k, v in os.environ.items() if not k.startswith("HOSTSTEP")} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    """Its output, once it has succeeded."""
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output[-3000:]
    return output
