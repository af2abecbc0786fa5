import pytest
import torch

from hoststep._formats import Nearest, Stochastic, moment_format
from tests.backends.catalogue import assert_same_bits
from tests.formats.codec import (
    MOST_NOISE,
    decode,
    encode,
    every_value,
    hard_floats,
    round_trip,
    spacing,
)

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@halves
def test_nearest_is_torchs_cast(dtype):
    assert_same_bits(decode(Nearest(dtype), [every_value(dtype)]), every_value(dtype).float())
    assert_same_bits(encode(Nearest(dtype), hard_floats())[0], hard_floats().to(dtype))


@halves
@pytest.mark.parametrize("noise", [0, MOST_NOISE, None])
def test_stochastic_leaves_every_representable_value_alone(dtype, noise):
    values = every_value(dtype)
    assert_same_bits(encode(Stochastic(dtype), values.float(), noise)[0], values)


@halves
def test_stochastic_picks_a_neighbour(dtype):
    values = hard_floats()[hard_floats().abs() <= torch.finfo(dtype).max]
    (rounded,) = encode(Stochastic(dtype), values)
    ladder = every_value(dtype).float()
    ladder = ladder[ladder.isfinite()].unique()
    below = ladder[torch.searchsorted(ladder, values, right=True) - 1]
    above = ladder[torch.searchsorted(ladder, values)]
    assert ((rounded == below) | (rounded == above)).all()
    assert torch.equal(rounded.signbit(), values.signbit())


@halves
def test_stochastic_is_unbiased_over_all_noise(dtype):
    info = torch.finfo(dtype)
    edges = [1 - 2.0**-14, 1 + 2.0**-20, info.smallest_normal / 3, -info.max * 0.9999]
    for value in torch.cat([torch.tensor(edges), torch.randn(12)]):
        back = round_trip(Stochastic(dtype), value.repeat(2**16), torch.arange(2**16))
        assert (back.double().mean() - value.double()).abs() <= spacing(value.to(dtype)) / 2**16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
@pytest.mark.parametrize("signed", [True, False])
def test_no_moment_comes_back_subnormal(dtype, signed):
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    smallest = torch.finfo(wide).smallest_normal
    values = smallest * 2 ** torch.linspace(-24, 12, 100_000, dtype=wide)
    values = torch.cat([values, values[torch.randperm(len(values))]]) * (-1 if signed else 1)
    back = round_trip(moment_format(dtype, signed), values).abs()
    assert ((back == 0) | (back >= smallest)).all()
    assert (back[values.abs() >= 64 * smallest] > 0).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_a_narrow_second_moment_does_not_freeze(dtype):
    format, values = moment_format(dtype, signed=False), torch.full((4096,), 0.5)
    for _ in range(300):
        values *= 0.999
        values[::128] = 1.0  # Keeps each block's scale from doing the work.
        values = round_trip(format, values, torch.randint(2**16, values.shape))
    assert values.view(-1, 128)[:, 1:].mean() == pytest.approx(0.5 * 0.999**300, rel=0.01)
