"""exp, log, pow and their kin for F32 and F64, made of the IR's exact operations.

Each device's own maths library rounds differently. These give the same bits on all of them. Each
brings its argument into a short interval, sums a Taylor series there, and undoes the reduction.
Special values follow C's library.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal

from hoststep._ir.value import F32, F64, Value, maximum, minimum, select

_LN2 = Decimal(2).ln(Context(prec=40))
_LOG2_E = 1 / math.log(2)
_BITS_OF_ROOT_HALF = 0x3F3504F3


@dataclass(frozen=True)
class _Precision:
    digits: int
    """The bits of the significand."""
    exp_range: float
    """Beyond this, to either side, exp is infinite or zero."""
    exp_terms: int
    log_terms: int
    atan_terms: int
    sin_terms: int

    @property
    def ln2(self) -> tuple[float, float]:
        """In two parts. The first is so short that its product with an exponent is exact."""
        scale = 2 ** (self.digits // 2)
        high = round(math.log(2) * scale) / scale
        return high, float(Context().subtract(_LN2, Decimal(high)))


_PRECISIONS = {F32: _Precision(24, 105.0, 6, 5, 8, 5), F64: _Precision(53, 750.0, 12, 11, 20, 10)}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = x.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _clamp(x: Value, limit: float) -> Value:
    return minimum(maximum(x, -limit), limit)


def _signed_as(x: Value, size: Value) -> Value:
    """For a function that is odd. A zero or a NaN stays as it is."""
    return select(x > 0.0, size, select(x < 0.0, -size, x))


def _has_sign_bit(x: Value) -> Value:
    return x.to(F32).bits() < 0


def _small_integer(x: Value) -> Value:
    """The integer nearest to a small x. A sum this large has no bits left for a fraction."""
    large = 1.5 * 2.0 ** (_PRECISIONS[x.type].digits - 1)
    return (x + large) - large


def _head(x: Value) -> Value:
    """The leading half of x's bits (Veltkamp's split). A product of two heads is exact."""
    spread = x * (2.0 ** -(-_PRECISIONS[x.type].digits // 2) + 1)
    return spread - (spread - x)


def nearest(x: Value) -> Value:
    """The nearest integer, ties to even."""
    size, whole_from = abs(x), 2.0 ** (_PRECISIONS[x.type].digits - 1)
    return _signed_as(x, select(size < whole_from, (size + whole_from) - whole_from, size))


def floor(x: Value) -> Value:
    whole = nearest(x)
    return select(whole > x, whole - 1.0, whole)


def _two_to_the(k: Value) -> Value:
    """For a whole k within half of the type's range of exponents."""
    if k.type is F32:  # The sum leaves the biased exponent in the lowest bits.
        return ((k + (2.0**23 + 127)).bits() << 23).as_float()
    eighth = _small_integer(k * 0.125)
    power, rest = (_two_to_the(part.to(F32)).to(F64) for part in (eighth, k - eighth * 8.0))
    for _ in range(3):
        power = power * power
    return power * rest


def _halves(k: Value) -> tuple[Value, Value]:
    """2^k itself may overflow or be subnormal, where the product that it goes into is not."""
    half = _small_integer(k * 0.5)
    return half, k - half


def _expm1_series(r: Value) -> Value:
    """For |r| up to ln(2) / 2."""
    terms = range(2, 2 + _PRECISIONS[r.type].exp_terms)
    return r + r * r * _polynomial(r, [1 / math.factorial(n) for n in terms])


def _reduced(x: Value, extra: Value | None = None) -> tuple[Value, Value]:
    """k and r such that x + extra = k ln(2) + r."""
    high, low = _PRECISIONS[x.type].ln2
    k = _small_integer((x if extra is None else x + extra) * _LOG2_E)
    correction = k * -low
    return k, (x - k * high) + (correction if extra is None else correction + extra)


def _scaled_exp(k: Value, r: Value) -> Value:
    """2^k exp(r)."""
    first, second = _halves(k)
    return (_expm1_series(r) + 1.0) * _two_to_the(first) * _two_to_the(second)


def exp(x: Value) -> Value:
    return _scaled_exp(*_reduced(_clamp(x, _PRECISIONS[x.type].exp_range)))


def exp2(x: Value) -> Value:
    x = _clamp(x, _PRECISIONS[x.type].exp_range * _LOG2_E)
    k = _small_integer(x)
    return _scaled_exp(k, (x - k) * math.log(2))


def expm1(x: Value) -> Value:
    k, r = _reduced(minimum(maximum(x, -40.0), _PRECISIONS[x.type].exp_range))
    first, second = _halves(k)
    scale = _two_to_the(first)
    result = (_expm1_series(r) * scale + (scale - _two_to_the(-second))) * _two_to_the(second)
    return select(x.equals(0.0), x, result)


def tanh(x: Value) -> Value:
    k, r = _reduced(minimum(abs(x), 20.0) * 2.0)
    scale = _two_to_the(k)
    grown = _expm1_series(r) * scale + (scale - 1.0)
    return _signed_as(x, grown / (grown + 2.0))


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return select(x < 0.0, small, 1.0) / (small + 1.0)


def _decomposed(x: Value) -> tuple[Value, Value]:
    """e and f such that a positive x = 2^e (1 + f), with 1 + f from sqrt(1/2) to sqrt(2)."""
    if x.type is F32:
        subnormal = x < 2.0**-126
        bits = select(subnormal, minimum(x, 1.0) * 2.0**24, x).bits()
        e = (bits - _BITS_OF_ROOT_HALF).shift_right_signed(23)
        return select(subnormal, e - 24, e).to(F32), (bits - (e << 23)).as_float() - 1.0
    e = x.lift(0.0)
    for shift in (512, 256, 128, 64):  # Into the range of F32, whose bits can be read.
        large, small = x > 2.0**shift, x < 2.0**-shift
        x = x * select(large, x.lift(2.0**-shift), select(small, x.lift(2.0**shift), 1.0))
        e = select(large, e + shift, select(small, e - shift, e))
    rest, _ = _decomposed(x.to(F32))
    return e + rest.to(F64), x * _two_to_the(-rest).to(F64) - 1.0


def _log_series(f: Value) -> tuple[Value, Value]:
    """s and a tail such that log(1 + f) = 2 atanh(s) = 2 s + tail."""
    s = f / (f + 2.0)
    terms = range(1, 1 + _PRECISIONS[f.type].log_terms)
    return s, s * (s * s) * _polynomial(s * s, [2 / (2 * n + 1) for n in terms])


def _is_positive_and_finite(x: Value) -> Value:
    return (x > 0.0) & (x < math.inf)


def _with_special_logs(x: Value, usual: Value) -> Value:
    special = select(x.equals(0.0), x.lift(-math.inf), select(x < 0.0, x.lift(math.nan), x))
    return select(_is_positive_and_finite(x), usual, special)


def log(x: Value) -> Value:
    (e, f), (high, low) = _decomposed(x), _PRECISIONS[x.type].ln2
    s, tail = _log_series(f)
    return _with_special_logs(x, e * high + ((s + s) + (tail + e * low)))


def log2(x: Value) -> Value:
    e, f = _decomposed(x)
    s, tail = _log_series(f)
    return _with_special_logs(x, e + ((s + s) + tail) * _LOG2_E)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    lost = select(_is_positive_and_finite(rounded), (x - (rounded - 1.0)) / rounded, 0.0)
    return select(x.equals(0.0), x, log(rounded) + lost)


def _long_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a head and a remainder. A power multiplies its error by up to `exp_range`."""
    (e, f), (high, low) = _decomposed(x), _PRECISIONS[x.type].ln2
    s, tail = _log_series(f)
    s_head, f_head = _head(s), _head(f)
    s_rest = (((f - s_head * 2.0) - s_head * f_head) - s_head * (f - f_head)) / (f + 2.0)
    small = tail + (s_rest * 2.0 + e * low)
    head = _head(e * high + (s_head * 2.0 + small))
    return head, ((e * high - head) + s_head * 2.0) + small


def power(x: Value, y: Value, y_rest: Value | None = None) -> Value:
    """`y_rest` is what rounding to this type has taken from the exponent."""
    precision, size = _PRECISIONS[x.type], abs(x)
    huge = 2.0 ** (precision.digits + 16)  # From here on, only a base of 1 has a finite power.
    bounded, is_whole = _clamp(y, huge), nearest(y).equals(y)
    y_head, (log_head, log_rest) = _head(bounded), _long_log(size)
    y_tail = bounded - y_head
    if y_rest is not None:
        y_rest = select(abs(y) < huge, y_rest, 0.0)
        y_tail, is_whole = y_tail + y_rest, is_whole & y_rest.equals(0.0)
    product, rest = y_head * log_head, y_tail * log_head + bounded * log_rest
    rest = select(abs(product) < precision.exp_range, rest, 0.0)
    result = _scaled_exp(*_reduced(_clamp(product, precision.exp_range), rest))
    vanishes = (size < 1.0) ^ (y < 0.0)
    special = select(x.is_nan() | y.is_nan(), x + y, select(vanishes, x.lift(0.0), math.inf))
    result = select(_is_positive_and_finite(size), result, special)
    is_odd = is_whole & abs(y * 0.5 - nearest(y * 0.5)).equals(0.5)
    result = select(_has_sign_bit(x) & is_odd, -result, result)
    result = select(is_whole, result, select(_is_positive_and_finite(-x), x.lift(math.nan), result))
    return select(y.equals(0.0) | x.equals(1.0), x.lift(1.0), result)


def atan2(y: Value, x: Value) -> Value:
    steep = abs(y) > abs(x)
    near, far = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    # Two zeros make an angle of 0, and two infinities one of 45 degrees.
    slope = select(near.equals(far), select(far > 0.0, x.lift(1.0), 0.0), near / far)
    turned = slope > math.tan(math.pi / 8)
    t = select(turned, (slope - 1.0) / (slope + 1.0), slope)
    terms = range(1, _PRECISIONS[x.type].atan_terms)
    angle = t + t * (t * t) * _polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in terms])
    angle = select(turned, angle + math.pi / 4, angle)
    angle = select(steep, math.pi / 2 - angle, angle)
    angle = select(_has_sign_bit(x), math.pi - angle, angle)
    return select(_has_sign_bit(y), -angle, angle)


def short_sin(x: Value) -> Value:
    """For |x| up to pi / 2."""
    terms = range(1, 1 + _PRECISIONS[x.type].sin_terms)
    coefficients = [(-1) ** n / math.factorial(2 * n + 1) for n in terms]
    return x + x * (x * x) * _polynomial(x * x, coefficients)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": log,
    "log2": log2,
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "log1p": log1p,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "pow": power,
    "atan": lambda x: atan2(x, x.lift(1.0)),
    "atan2": atan2,
    "round": nearest,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": lambda x: _signed_as(x, floor(abs(x))),
}
"""By torch's names."""
