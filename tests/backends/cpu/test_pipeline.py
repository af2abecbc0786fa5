"""Random graphs, whose stages store some buffers long before others are loaded."""

import operator
import random

import pytest
import torch

from hoststep._ir import F32, F64, Buffer, Kernel, element_index, scalar, select, sqrt
from tests.backends.cpu.workload import assert_same_outcome, run, run_interpreted

BUFFERS = [Buffer(name, torch.float32) for name in "abcde"]
OPERATIONS = [
    operator.add,
    operator.truediv,
    lambda a, b: sqrt(abs(a)) - b,
    lambda a, b: (a.to(F64) / b.to(F64)).to(F32),
]


def _kernel(draw):
    values = [*(buffer.load() for buffer in BUFFERS), scalar("s", F32), element_index().to(F32)]
    conditions = [values[0] < values[1]]
    for _ in range(16):
        recent, any_other = draw(values[-3:]), draw(values)
        conditions.append(recent < any_other)
        values.append(draw(OPERATIONS)(recent, select(draw(conditions), any_other, draw(values))))
    stores = {buffer: draw(values) for buffer in BUFFERS[:3]} | {BUFFERS[3]: values[-1]}
    return Kernel("random", BUFFERS, stores)


@pytest.mark.parametrize("seed", range(12))
def test_stages_give_the_interpreters_bits(seed):
    kernel = _kernel(random.Random(seed).choice)
    for length in 5, 16, 50, 1003:
        ours, expected = torch.randn(len(BUFFERS), length).repeat(2, 1, 1)
        run(kernel, list(ours), {"s": 0.7})
        run_interpreted(kernel, list(expected), {"s": 0.7})
        assert_same_outcome(ours, expected)
        assert ours.isfinite().float().mean() > 0.5
