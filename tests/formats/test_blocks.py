import math

import pytest
import torch

from hoststep._formats import ScaledBytes, ScaledHalves
from hoststep._ir import BLOCK
from tests.formats.codec import MOST_NOISE, decode, encode, every_value, round_trip

SIGNED, UNSIGNED = ScaledBytes(signed=True), ScaledBytes(signed=False)
FINE = [ScaledHalves(signed=True), ScaledHalves(signed=False)]
both = pytest.mark.parametrize("format", [SIGNED, UNSIGNED], ids=["signed", "unsigned"])
every_format = pytest.mark.parametrize("format", [SIGNED, UNSIGNED, *FINE], ids=repr)


def _moments(format, blocks=200):
    """Each block has its own magnitude."""
    values = torch.randn(blocks, BLOCK) * 2.0 ** torch.randint(-40, 40, (blocks, 1))
    return (values if format.signed else values.square()).flatten()


def test_adams_state_is_within_its_budget():
    assert SIGNED.bytes_per_element + UNSIGNED.bytes_per_element <= 2.25


@every_format
@pytest.mark.parametrize("noise", [0, MOST_NOISE])
def test_a_blocks_largest_value_is_exact(format, noise):
    values = _moments(format)
    back = round_trip(format, values, noise)
    assert torch.equal(*(t.view(-1, BLOCK).abs().amax(1) for t in (back, values)))
    assert (back * values.sign() >= 0).all()


@every_format
@pytest.mark.parametrize("noise", [0, MOST_NOISE])
def test_an_unchanged_value_does_not_drift(format, noise):
    settled = round_trip(format, _moments(format))
    assert torch.equal(round_trip(format, settled, noise), settled)


@both
def test_larger_codes_mean_larger_values(format):
    dtype = format.buffers("")[0].dtype
    codes = torch.arange(torch.iinfo(dtype).max + 1).to(dtype)
    for scale in (1.0, 1.999, 3e38, 1e-20):
        values = decode(format, [codes, torch.full((len(codes) // BLOCK,), scale)])
        assert values[0] == 0
        assert (values.diff() > 0).all()


@every_format
@pytest.mark.parametrize("noise", [0, MOST_NOISE])
@pytest.mark.parametrize("scale", [1.0, 1.37, 1.999, 3.4e38, 1e-20, 1e-36, 1.2e-38])
def test_every_code_comes_back(format, noise, scale):
    top, dtype = 126 if format.signed else 254, format.buffers("")[0].dtype
    ladder = every_value(torch.float16) if dtype.is_floating_point else torch.arange(-126, 255)
    ladder = ladder[(ladder <= top) & (ladder >= (-top if format.signed else 4))].to(dtype)
    codes = torch.stack([ladder, torch.full_like(ladder, top)], 1).flatten()
    values = decode(format, [codes, torch.full((-(-len(codes) // BLOCK),), scale)])
    assert torch.equal(round_trip(format, values, noise), values)


@both
def test_a_cast_code_keeps_its_meaning(format):
    codes, fine = torch.arange(256).to(format.buffers("")[0].dtype), ScaledHalves(format.signed)
    for scale in (1.37, 3.4e38, 1e-36, 0.0):
        scales = torch.full((2,), scale)
        assert torch.equal(decode(fine, [codes.half(), scales]), decode(format, [codes, scales]))


@both
def test_rounding_is_nearly_unbiased(format):
    block = torch.cat([torch.ones(1), 0.01 + 0.99 * torch.rand(BLOCK - 1)]) * 1.37
    noise = (torch.arange(1024) * 64 + 32).repeat_interleave(BLOCK)
    mean = round_trip(format, block.repeat(1024), noise).view(-1, BLOCK).mean(0)
    bias = (mean / block - 1).abs()
    assert bias.mean() < 0.001
    assert bias.max() < 0.03  # Between two codes that straddle a corner of the curve.


@every_format
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_nonfinite_value_leaves_its_block_alone(format, poison):
    values = _moments(format)
    values[:BLOCK], values[BLOCK] = 0, torch.finfo(torch.float32).max
    values[5::BLOCK] = 0
    expected = round_trip(format, values)
    values[5::BLOCK] = poison
    back, healthy = round_trip(format, values), values.isfinite()
    assert not back[~healthy].isfinite().any()
    assert torch.equal(back[healthy], expected[healthy])


@every_format
@pytest.mark.parametrize("tail", [1, 7, 17, BLOCK - 1])
def test_a_last_short_block_is_as_if_padded_with_zeros(format, tail, target):
    values, length = _moments(format, 3), 2 * BLOCK + tail
    values[length:] = 0
    padded = round_trip(format, values, 12345)
    assert torch.equal(round_trip(format, values[:length], 12345), padded[:length])


@pytest.mark.parametrize("noises", [(0, 0), (MOST_NOISE, 0)])
def test_beside_an_outlier_the_update_does_not_explode(noises):
    grads = 2 ** torch.linspace(-40, 0, 400 * BLOCK)
    grads[::BLOCK] = 1.0
    mean = round_trip(SIGNED, grads, noises[0])
    square = decode(UNSIGNED, encode(UNSIGNED, grads.square(), noises[1]))
    assert (square > 0).all()
    assert (mean / square.sqrt()).max() <= 3  # It is 1 without rounding.
