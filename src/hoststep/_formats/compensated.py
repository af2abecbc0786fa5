"""A 16-bit weight with a 16-bit residual, which together hold its fp32 value.

Users overwrite weights and leave the residual. So a residual counts only while the sum still
rounds to the visible weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hoststep._formats.base import ErrorBound, Format
from hoststep._formats.floats import bits_or_nan, half_binade, half_steps
from hoststep._ir import F32, Buffer, Value, from_half, minimum, rarely, select, to_half


@dataclass(frozen=True)
class CompensatedBfloat16(Format):
    """The fp32's bits are the weight's, shifted up, plus the signed residual.

    Ties round away from zero: half a step upward is the one residual that int16 cannot hold.
    """

    hidden_up_to = 2.0**-134

    def buffers(self, name: str) -> tuple[Buffer, ...]:
        return Buffer(name, torch.bfloat16), Buffer(f"{name}_residual", torch.int16)

    def decode(self, stored: Sequence[Value]) -> Value:
        visible, residual = stored[0] << 16, stored[1]
        # A stale residual can only leave the weight's interval below zero or above infinity,
        # and both are NaN patterns.
        whole = (visible + residual).as_float()
        return select(rarely(whole.is_nan()), visible.as_float(), whole)

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]:
        bits = bits_or_nan(value, value.bits())
        return (bits + 0x8000) >> 16, bits

    @property
    def error_bound(self) -> ErrorBound:
        return ErrorBound()


@dataclass(frozen=True)
class CompensatedFloat16(Format):
    """The residual counts 65536ths of the weight's spacing: exact from 2^-16 up."""

    hidden_up_to = 2.0**-25

    def buffers(self, name: str) -> tuple[Buffer, ...]:
        return Buffer(name, torch.float16), Buffer(f"{name}_residual", torch.int16)

    def decode(self, stored: Sequence[Value]) -> Value:
        visible, residual = from_half(stored[0]), stored[1]
        whole = visible + residual.to(F32) * 2.0**-26 * half_binade(visible).as_float()
        counts = from_half(to_half(whole)).equals(visible) & (abs(residual.to(F32)) > 0.0)
        return select(counts, whole, visible)

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]:
        bits = to_half(value)
        visible = from_half(bits)
        lost = select(abs(visible) < float("inf"), value - visible, 0.0)
        binade = minimum(half_binade(visible), (127 + 15) << 23)
        return bits, minimum(half_steps(lost, binade), 0x7FFF)

    @property
    def error_bound(self) -> ErrorBound:
        return ErrorBound(absolute=2.0**-40)
