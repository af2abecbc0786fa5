"""The mean of each stochastic format over all 65536 noises, across its whole range."""

import pytest
import torch

from hoststep._formats import Stochastic, moment_format
from hoststep._ir import BLOCK
from tests.formats.codec import MOST_NOISE, round_trip

SMALLEST_NORMAL = 2.0**-126
SECOND_MOMENT_FLOOR = 6.3e-8


def _mean_and_gap(format, values):
    """Rounding flips once as the noise grows, so bisection finds the exact odds."""
    first, last = (round_trip(format, values, noise) for noise in (0, MOST_NOISE))
    last_alike = torch.zeros(len(values), dtype=torch.int32)
    for bit in reversed(range(16)):
        back = round_trip(format, values, last_alike | 1 << bit)
        assert ((back == first) | (back == last)).all()
        last_alike |= (back == first).int() << bit
    share, first, last = (last_alike.double() + 1) / 2**16, first.double(), last.double()
    return share * first + (1 - share) * last, (first - last).abs()


def _assert_unbiased(format, values):
    """To two noises. A value that no noise moves shows no gap, but it is at most thrice that."""
    mean, gap = _mean_and_gap(format, values)
    gap = torch.where(gap == 0, 3 * values.abs(), gap)
    beyond = (mean - values).abs() > gap / 2**15 + values.abs() / 2**21
    assert not beyond.any(), (values[beyond][:5], mean[beyond][:5])


def _blocks(peak, least, signed):
    """Blocks that each hold `peak`, and values from `least` up: spread evenly, then by exponent."""
    generator = torch.Generator().manual_seed(0)
    shares = torch.rand(2, 64 * BLOCK, generator=generator, dtype=torch.float64)
    values = torch.cat([least + (peak - least) * shares[0], peak * (least / peak) ** shares[1]])
    values[::BLOCK] = peak
    signs = torch.randint(2, values.shape, generator=generator) * 2 - 1
    return (values * signs if signed else values).float()


every_peak = pytest.mark.parametrize("peak", [1.0, 1.37, 1.999, 1e5, 3.4e38, 1e-20, 1e-34])
either_fineness = pytest.mark.parametrize("fine", [False, True])


@every_peak
@either_fineness
@pytest.mark.parametrize("signed", [True, False])
def test_int8(peak, signed, fine):
    least = max(peak * (2e-9 if signed else SECOND_MOMENT_FLOOR * 1.1), 2 * SMALLEST_NORMAL)
    _assert_unbiased(moment_format(torch.int8, signed, fine), _blocks(peak, least, signed))


@every_peak
@either_fineness
def test_the_bias_that_stays_in_int8_shrinks_a_step(peak, fine):
    values = _blocks(peak, max(peak * 1e-12, SMALLEST_NORMAL), signed=False)
    rounding = values.double() / 2**21
    first, _ = _mean_and_gap(moment_format(torch.int8, True, fine), values)
    second, _ = _mean_and_gap(moment_format(torch.int8, False, fine), values)
    assert (first <= values + rounding).all()
    assert (second >= values - rounding).all()
    assert (second <= values * 1.001 + max(peak * SECOND_MOMENT_FLOOR * 1.1, 2**-125)).all()


@pytest.mark.parametrize(
    ("format", "peak", "least"),
    [
        (Stochastic(torch.bfloat16), 3.38e38, 2.0**-149),
        (Stochastic(torch.float16), 65504.0, 2.0**-39),
        (moment_format(torch.bfloat16, signed=True), 3.38e38, SMALLEST_NORMAL),
    ],
    ids=["bfloat16", "float16", "flushed"],
)
def test_floats(format, peak, least):
    _assert_unbiased(format, _blocks(peak, least, signed=True))
