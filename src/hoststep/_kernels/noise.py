"""Rounding noise: a hash of the seed, step, tensor, buffer and element, and of nothing else."""

from collections.abc import Iterator
from itertools import count

from hoststep._ir import I32, Value, element_index, scalar, tensor_ordinal

_GOLDEN_RATIO = 0x9E3779B9
_SCALARS = "noise.seed_low", "noise.seed_high", "noise.step"


def mix(bits: Value) -> Value:
    """An invertible 32-bit hash, with the constants of Chris Wellons's lowbias32."""
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return bits ^ bits >> 16


def noise_scalars(seed: int, step: float) -> dict[str, float]:
    return dict(zip(_SCALARS, (seed % 2**32, (seed >> 32) % 2**32, step % 2**32), strict=True))


def noise_key() -> Value:
    """A hash of the seed, the step and the tensor."""
    key = mix(tensor_ordinal() + _GOLDEN_RATIO)
    for name in _SCALARS:
        key = mix(key + scalar(name, I32))
    return key


def noise_streams() -> Iterator[Value]:
    """Independent 16-bit noises, one for each buffer that asks. Two share each hash."""
    key = noise_key()
    for pair in count(1):
        start = mix(key + pair * _GOLDEN_RATIO)
        # This runs for each element, so it has one product that vectors cannot share, where `mix`
        # has two. `odd` loses no bit of the other factor, which the last term makes uniform.
        odd = element_index() * (2 * _GOLDEN_RATIO) + (start | 1)
        bits = (odd ^ odd >> 16 ^ mix(start) * _GOLDEN_RATIO) * odd
        yield bits >> 16
        yield bits & 0xFFFF
