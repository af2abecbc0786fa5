import pytest
import torch

from hoststep._formats import weight_format
from tests.backends.catalogue import assert_same_bits
from tests.formats.codec import decode, encode, every_value, hard_floats, round_trip, spacing

BF16, F16 = (weight_format(dtype, "compensated") for dtype in (torch.bfloat16, torch.float16))
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def test_bf16_keeps_every_bit():
    assert_same_bits(round_trip(BF16, hard_floats()), hard_floats())
    for high in (0x0000, 0x3F80, 0x3FFF, 0x7F7F, -0x8000, -0x4001):
        values = ((high << 16) + torch.arange(2**16)).int().view(torch.float32)
        assert_same_bits(round_trip(BF16, values), values)


def test_bf16_shows_the_nearest_with_ties_away_from_zero():
    values = hard_floats()
    tie = values.view(torch.int32) & 0xFFFF == 0x8000
    nudged = torch.where(tie, values.nextafter(values.sign() * torch.inf), values)
    assert_same_bits(encode(BF16, values)[0], nudged.bfloat16())


def test_fp16_shows_the_nearest_and_is_exact_for_ordinary_weights():
    assert_same_bits(encode(F16, hard_floats())[0], hard_floats().half())
    values = hard_floats()[(hard_floats().abs() >= 2.0**-16) & (hard_floats().abs() <= 65504)]
    assert_same_bits(round_trip(F16, values), values)


@halves
def test_a_zero_residual_leaves_every_weight_as_it_is(dtype):
    weights = every_value(dtype)
    stored = [weights, torch.zeros(2**16, dtype=torch.int16)]
    assert_same_bits(decode(weight_format(dtype, "compensated"), stored), weights.float())


@halves
def test_a_stale_residual_moves_a_weight_by_half_a_unit_at_most(dtype):
    info, residuals = torch.finfo(dtype), every_value(torch.int16)
    weights = every_value(dtype)[every_value(dtype).isfinite()]
    edges = [0.0, info.smallest_normal * info.eps, info.smallest_normal, 1.0, 1.5, info.max]
    edges = torch.tensor(edges, dtype=dtype)
    extremes = torch.tensor([-32768, -32767, -16385, -1, 1, 32767], dtype=torch.int16)
    for some_weights, some_residuals in (
        (weights, extremes),
        (torch.cat([edges, -edges]), residuals),
    ):
        visible = some_weights.repeat_interleave(len(some_residuals))
        stored = [visible, some_residuals.repeat(len(some_weights))]
        whole = decode(weight_format(dtype, "compensated"), stored)
        assert ((whole.double() - visible.double()).abs() <= spacing(visible) / 2).all()
        shown, _ = encode(weight_format(dtype, "compensated"), whole)
        assert torch.equal(shown, visible)


@halves
def test_a_stale_residual_does_not_hide_nan(dtype):
    weights = every_value(dtype)[every_value(dtype).isnan()]
    for residual in (-32768, -1, 32767):
        stored = [weights, torch.full(weights.shape, residual, dtype=torch.int16)]
        assert decode(weight_format(dtype, "compensated"), stored).isnan().all()
