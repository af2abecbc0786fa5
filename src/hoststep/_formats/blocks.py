"""A code for each value, relative to the largest in its block, on a companding curve.

A float's bits are a piecewise-linear logarithm. So subtracting the block maximum's bits divides
by it, and shifting the difference takes a root: there is no table, division or square root, and
decoding is the exact inverse. Rounding is stochastic, or a slowly moving average would freeze.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hoststep._formats.base import (
    INFINITY_BITS,
    MAGNITUDE_BITS,
    SMALLEST_NORMAL_BITS,
    ErrorBound,
    Format,
)
from hoststep._ir import (
    F32,
    I32,
    Buffer,
    Value,
    block_max,
    constant,
    from_half,
    maximum,
    rarely,
    select,
    to_half,
)

_SIGN_BIT = 1 << 31
_HALF_SPACING_BITS = 1 << 13
_LEAST_SQUARE_CODE = 4
"""A positive second moment never gets less. Its root is then four times the first moment's
smallest step, so that beside an outlier an update shrinks instead of exploding."""


def _bits_of(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


@dataclass(frozen=True)
class ScaledBytes(Format):
    """Signed codes go as the square root of the value, unsigned ones as its fourth root.

    The code after the block maximum's marks a value that is not finite. It decodes as infinity,
    and leaves the rest of its block alone.
    """

    signed: bool
    takes_noise = True

    @property
    def _top_code(self) -> int:
        return 126 if self.signed else 254

    @property
    def _root_shift(self) -> int:
        return 1 if self.signed else 2

    @property
    def _code_dtype(self) -> torch.dtype:
        return torch.int8 if self.signed else torch.uint8

    def buffers(self, name: str) -> tuple[Buffer, ...]:
        codes = Buffer(f"{name}_codes", self._code_dtype)
        return codes, Buffer(f"{name}_scales", torch.float32, per_block=True)

    def decode(self, stored: Sequence[Value]) -> Value:
        (code, beyond_top), peak = self._unpack(stored[0]), stored[1].bits()
        if self.signed:
            size = code.bits() & MAGNITUDE_BITS
            bits = code.bits() + self._offset(peak) + size  # The curve, keeping the sign.
        else:
            size, bits = code.bits(), self._curve(code, peak)
        bits = select(size > self._underflow(peak), bits, 0)
        infinity = self._with_sign(constant(INFINITY_BITS, I32), code)
        return select(beyond_top, infinity, bits).as_float()

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]:
        value = value.to(F32)
        size, not_finite = self._finite_size(value)
        scale = block_max(size)
        # Any peak will do for a block of zeros, and their own would make slow subnormals.
        peak = select(scale >= SMALLEST_NORMAL_BITS, scale, _bits_of(1))
        code = select(not_finite, value.lift(self._top_code + 1), self._round(size, peak, noise))
        return self._pack(self._with_sign(code.bits(), value).as_float()), scale.as_float()

    def _finite_size(self, value: Value) -> tuple[Value, Value]:
        """The bits of the magnitude, or zero if it is not finite; and whether it is not."""
        size = value.bits() & MAGNITUDE_BITS
        usual_size = size if self.signed else value.bits()
        unusual = rarely(usual_size.above_unsigned(INFINITY_BITS - 1))
        not_finite = unusual & (size >= INFINITY_BITS)
        return select(unusual, select(not_finite, size.lift(0), size), usual_size), not_finite

    def _round(self, size: Value, peak: Value, noise: Value) -> Value:
        """One of the two codes around `size`, with the odds that make the mean value exact."""
        shift, underflow = self._root_shift, self._underflow(peak)
        exact = (size >> shift) + (_bits_of(self._top_code) - (peak >> shift))
        if not self.signed:
            first_normal = self._neighbours(underflow.as_float())[1].bits()
            exact = maximum(exact, maximum(first_normal, _bits_of(_LEAST_SQUARE_CODE)))
        below, above = self._neighbours(exact.as_float())
        low = self._curve(below, peak)
        if self.signed:
            low = select(below.bits() > underflow, low, 0)
        gap = self._curve(above, peak).as_float() - low.as_float()
        code = select(size.as_float() - low.as_float() > self._fraction(noise) * gap, above, below)
        return code if self.signed else select(size >= SMALLEST_NORMAL_BITS, code, 0.0)

    def _curve(self, code: Value, peak: Value) -> Value:
        """The bits of the value that a positive code means, unless it underflows."""
        return (code.bits() << self._root_shift) + self._offset(peak)

    def _offset(self, peak: Value) -> Value:
        return peak - (_bits_of(self._top_code) << self._root_shift)

    def _underflow(self, peak: Value) -> Value:
        """The bits of the last code whose curve is below the normal numbers. Up to it is zero."""
        below_top = ((SMALLEST_NORMAL_BITS - 1) - peak).shift_right_signed(self._root_shift)
        return below_top + _bits_of(self._top_code)

    def _with_sign(self, bits: Value, source: Value) -> Value:
        return bits | source.bits() & _SIGN_BIT if self.signed else bits

    def _fraction(self, noise: Value) -> Value:
        """Uniform from 0 to 1. Its 16 bits err towards a smaller step."""
        above_128 = (noise | _bits_of(128)).as_float()  # Here floats are 2^-16 apart.
        return above_128 - (128 - 2.0**-16 if self.signed else 128)

    def _neighbours(self, exact: Value) -> tuple[Value, Value]:
        """The code at or below `exact`, and the next."""
        below = exact.to(I32).to(F32)
        return below, below + 1.0

    def _pack(self, code: Value) -> Value:
        return code.to(I32)

    def _unpack(self, stored: Value) -> tuple[Value, Value]:
        """The code as an F32, and whether it is beyond the top."""
        lowest = -self._top_code if self.signed else 0
        return stored.to(F32), rarely((stored - lowest & 0xFF) > self._top_code - lowest)

    @property
    def error_bound(self) -> ErrorBound:
        # The widest gap between codes, where the curve is steepest.
        return ErrorBound(absolute=2.0**-126, of_block_max=1 / 32)


@dataclass(frozen=True)
class ScaledHalves(ScaledBytes):
    """The same curve, with fractional codes in fp16. A byte's code, cast, keeps its meaning."""

    @property
    def _code_dtype(self) -> torch.dtype:
        return torch.float16

    def _neighbours(self, exact: Value) -> tuple[Value, Value]:
        below = exact.bits() & -_HALF_SPACING_BITS
        return below.as_float(), (below + _HALF_SPACING_BITS).as_float()

    def _pack(self, code: Value) -> Value:
        return to_half(code)

    def _unpack(self, stored: Value) -> tuple[Value, Value]:
        size = stored & 0x7FFF if self.signed else stored
        top = int.from_bytes(struct.pack("<e", self._top_code), "little")
        return from_half(stored), rarely(size.above_unsigned(top))

    @property
    def error_bound(self) -> ErrorBound:
        # Beside the gap between codes: fp16's subnormals, or the least code of a second moment.
        of_block_max = 2.0**-50 if self.signed else 2.0**-23
        return ErrorBound(2.0**-8, 2.0**-125, of_block_max)
