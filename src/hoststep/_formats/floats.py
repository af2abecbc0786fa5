"""Formats that are one of torch's float dtypes, rounded to nearest or stochastically."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hoststep._formats.base import INFINITY_BITS, ErrorBound, Format, unit_roundoff
from hoststep._ir import F32, F64, I32, Buffer, Value, from_half, maximum, rarely, select, to_half

_QUIET_NAN_BITS = 0x7FC00000
_LARGEST_HALF = 65504.0


def bits_or_nan(value: Value, bits: Value) -> Value:
    """`bits`, unless `value` is NaN: adding to a NaN's bits can carry it into inf or zero."""
    return select(rarely(value.is_nan()), bits.lift(_QUIET_NAN_BITS), bits)


def half_binade(value: Value) -> Value:
    """The bits of the power of two that is 1024 times fp16's spacing at `value`."""
    return maximum(value.bits() & INFINITY_BITS, (127 - 14) << 23)


def half_steps(value: Value, binade: Value) -> Value:
    """`value` in 65536ths of fp16's spacing, truncated."""
    return (value * 2.0**26 * ((254 << 23) - binade).as_float()).to(I32)


@dataclass(frozen=True)
class Nearest(Format):
    """Ties go to even."""

    dtype: torch.dtype

    def buffers(self, name: str) -> tuple[Buffer, ...]:
        return (Buffer(name, self.dtype),)

    def decode(self, stored: Sequence[Value]) -> Value:
        if self.dtype is torch.bfloat16:
            return (stored[0] << 16).as_float()
        return from_half(stored[0]) if self.dtype is torch.float16 else stored[0]

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]:
        value = value.to(F64 if self.dtype is torch.float64 else F32)
        if self.dtype is torch.bfloat16:
            bits = value.bits()
            return (bits_or_nan(value, bits + 0x7FFF + (bits >> 16 & 1)) >> 16,)
        return (to_half(value) if self.dtype is torch.float16 else value,)

    @property
    def error_bound(self) -> ErrorBound:
        return unit_roundoff(self.dtype)


@dataclass(frozen=True)
class Stochastic(Nearest):
    """bf16 or fp16. Picks either neighbour, with the odds that make the mean exact."""

    takes_noise = True

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]:
        value = value.to(F32)
        if self.dtype is torch.bfloat16:
            return (bits_or_nan(value, value.bits() + noise) >> 16,)
        in_range = abs(value) <= _LARGEST_HALF
        magnitude = select(in_range, abs(value), 0.0)
        binade = half_binade(magnitude)
        steps = (half_steps(magnitude, binade) + noise) >> 16
        rounded = steps.to(F32) * 2.0**-10 * binade.as_float()
        signed = (rounded.bits() | value.bits() & 1 << 31).as_float()
        return (to_half(select(in_range, signed, value)),)

    @property
    def error_bound(self) -> ErrorBound:
        return ErrorBound(*(2 * term for term in unit_roundoff(self.dtype)))


@dataclass(frozen=True)
class Flushed(Format):
    """Stores zero for a subnormal. A decaying moment would stay one, and slow every step."""

    inner: Nearest

    @property
    def takes_noise(self) -> bool:  # type: ignore[override]
        return self.inner.takes_noise

    @property
    def _smallest(self) -> float:
        wide = torch.float64 if self.inner.dtype is torch.float64 else torch.float32
        return torch.finfo(wide).smallest_normal

    def buffers(self, name: str) -> tuple[Buffer, ...]:
        return self.inner.buffers(name)

    def decode(self, stored: Sequence[Value]) -> Value:
        return self.inner.decode(stored)

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]:
        return self.inner.encode(select(abs(value) < self._smallest, value.lift(0.0), value), noise)

    @property
    def error_bound(self) -> ErrorBound:
        relative, absolute, _ = self.inner.error_bound
        return ErrorBound(relative, max(absolute, self._smallest))
