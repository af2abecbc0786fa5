"""The software fp16 conversions, against torch's."""

import pytest
import torch

from hoststep._ir import Buffer, Kernel, half
from tests.backends.catalogue import assert_same_bits
from tests.backends.cpu.workload import run, run_interpreted
from tests.formats.codec import every_value, hard_floats

HALF, FLOAT = Buffer("half", torch.float16), Buffer("float", torch.float32)
WIDEN = Kernel("widen", [HALF, FLOAT], {FLOAT: half.widen(HALF.load())})
NARROW = Kernel("narrow", [FLOAT, HALF], {HALF: half.narrow(FLOAT.load())})


@pytest.mark.parametrize("runner", [run, run_interpreted])
def test_widens_every_fp16(runner):
    halves = every_value(torch.float16)
    floats = torch.empty(len(halves))
    runner(WIDEN, [halves, floats])
    assert_same_bits(floats, halves.float())


@pytest.mark.parametrize("runner", [run, run_interpreted])
def test_narrows_to_nearest_even_on_both_sides_of_every_tie(runner):
    halves = torch.empty(len(hard_floats()), dtype=torch.float16)
    runner(NARROW, [hard_floats(), halves])
    assert_same_bits(halves, hard_floats().half())
