"""A compiled block bets that nothing rare happens in it. Losing the bet must change no bit."""

import math

import pytest
import torch

from hoststep._ir import BLOCK
from hoststep._kernels import update_kernel
from tests.backends.catalogue import BF16, INT8, scalars, update
from tests.backends.cpu.workload import assert_same_outcome, run, run_interpreted

RARE = [
    {"grad": math.inf},
    {"grad": math.nan},
    {"weight": math.nan},
    {"weight": math.inf, "weight_residual": 5},
    {"weight": 0.0, "weight_residual": -5},
    *({"exp_avg_codes": code} for code in (127, -127, -128)),
    {"exp_avg_sq_codes": 255},
]


@pytest.mark.parametrize("rule", ["adamw", "adam"])
def test_one_rare_value_anywhere_in_a_block(rule, target):
    kernel = update_kernel(update(rule, BF16, "compensated", INT8))
    generator = torch.Generator().manual_seed(0)
    length = len(RARE) * BLOCK * BLOCK
    tensors = {}
    for buffer in kernel.buffers:
        values = torch.rand(buffer.length(length), generator=generator) + 0.1
        scale = 1 if buffer.dtype.is_floating_point else 100
        tensors[buffer.name] = (values * scale).to(buffer.dtype)
    for case, rare in enumerate(RARE):
        for name, value in rare.items():
            tensors[name].view(-1, BLOCK, BLOCK)[case].fill_diagonal_(value)
    compiled, interpreted = ([t.clone() for t in tensors.values()] for _ in range(2))
    run(kernel, compiled, scalars(kernel, 3))
    run_interpreted(kernel, interpreted, scalars(kernel, 3))
    assert_same_outcome(compiled, interpreted)
