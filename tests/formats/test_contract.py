"""What every format promises."""

import math
from functools import cache

import pytest
import torch

from hoststep._formats import FLOAT_DTYPES, ROUNDINGS, moment_format, weight_format
from hoststep._ir import BLOCK
from tests.backends.cpu.workload import assert_same_outcome, run, run_interpreted
from tests.formats.codec import MOST_NOISE, decode, encode, hard_floats, round_trip

WEIGHTS = {
    f"{str(dtype)[6:]}-{rounding}": weight_format(dtype, rounding)
    for dtype in FLOAT_DTYPES
    for rounding in (ROUNDINGS if dtype.itemsize == 2 else ["nearest"])
}
MOMENTS = {
    f"{str(dtype)[6:]}-{'signed' if signed else 'unsigned'}": moment_format(dtype, signed)
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int8)
    for signed in ([True, False] if dtype is torch.int8 else [True])
}
FINE = {
    f"int8fine-{'signed' if signed else 'unsigned'}": moment_format(torch.int8, signed, fine=True)
    for signed in (True, False)
}
FORMATS = WEIGHTS | MOMENTS | FINE
pytestmark = pytest.mark.parametrize("name", FORMATS)


def _values(name):
    """In order, so that a block's values are alike; then shuffled, so that they are not."""
    generator, floats = torch.Generator().manual_seed(0), hard_floats()
    shuffled = floats[torch.randint(len(floats), (100_000,), generator=generator)]
    values = torch.cat([floats, shuffled])
    if name.startswith("float64"):
        values = values.double()
        values[::3] *= math.pi * 2.0**-900
    return values.abs() if name.endswith("unsigned") else values


@pytest.mark.parametrize("noise", [0, MOST_NOISE, None])
def test_error_bound(name, noise):
    format, values = FORMATS[name], _values(name)
    largest = torch.finfo(torch.float32 if "int8" in name else format.buffers("")[0].dtype).max
    values = values[values.abs() <= largest]
    sizes = values.double().abs()
    peaks = torch.nn.functional.pad(sizes, (0, -len(sizes) % BLOCK)).view(-1, BLOCK).amax(1)
    relative, absolute, of_block_max = format.error_bound
    bound = (
        relative * sizes + absolute + of_block_max * peaks.repeat_interleave(BLOCK)[: len(sizes)]
    )
    beyond = ~((round_trip(format, values, noise).double() - values.double()).abs() <= bound)
    assert not beyond.any(), values[beyond][:5].tolist()


@pytest.mark.parametrize("noise", [0, MOST_NOISE])
def test_zeros_infinities_and_nan(name, noise):
    values = _values(name)
    special = ~values.isfinite() | (values == 0)
    back, values = round_trip(FORMATS[name], values, noise)[special], values[special]
    nan = values.isnan()
    assert nan.any() and values.isinf().any() and (values == 0).any()
    assert torch.equal(back[~nan], values[~nan])
    assert not back[nan].isfinite().any()
    if not name.startswith("int8"):  # It has one code for all that is not finite.
        assert back[nan].isnan().all()


def test_size(name):
    kind, manner = name.split("-")
    sizes = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "int8": 1 + 4 / 128}
    expected = (sizes | {"int8fine": 2 + 4 / 128})[kind] + 2 * (manner == "compensated")
    stored = encode(FORMATS[name], _values(name)[: 10 * BLOCK])
    assert FORMATS[name].bytes_per_element == expected
    assert sum(tensor.nbytes for tensor in stored) == expected * 10 * BLOCK


def test_declares_whether_noise_matters(name):
    format, values = FORMATS[name], torch.rand(1000).to(_values(name).dtype)
    low, high = (round_trip(format, values, noise) for noise in (0, MOST_NOISE))
    assert torch.equal(low, high) != format.takes_noise


def _both_ways(name, runner):
    """Also decodes bytes that no encoder wrote, as a stale residual is."""
    format, generator = FORMATS[name], torch.Generator().manual_seed(0)
    stored = encode(format, _values(name), runner=runner)
    arbitrary = [
        torch.randint(256, (b.length(70_001) * b.dtype.itemsize,), generator=generator)
        .byte()
        .view(b.dtype)
        for b in format.buffers("")
    ]
    if name.endswith("compensated"):  # A NaN's payload may reach its residual.
        stored[1][stored[0].isnan()] = 0
    return [*stored, decode(format, stored, runner), decode(format, arbitrary, runner)]


@cache
def _interpreted(name):
    return _both_ways(name, run_interpreted)


def test_same_bits_as_the_interpreter(name, target):
    assert_same_outcome(_both_ways(name, run), _interpreted(name))
