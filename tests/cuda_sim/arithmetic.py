"""What each PTX instruction computes, on numpy vectors with one element for each thread.

Every rounding is IEEE's. Approximate, flushing and contractible forms (`.approx`, `.ftz`,
`div.full`, a float `add` or `mul` without `.rn`) are unknown here, since ptxas decides their bits.
"""

import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.cuda_sim.errors import Unsupported

TYPES = {"pred": np.dtype(bool)} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in zip("busf", "uuif", strict=True)
    for size in (1, 2, 4, 8)
    if (letter, size) != ("f", 1)
}
PRED, U16, U32, U64, F16, F32, F64 = map(
    TYPES.get, ("pred", "u16", "u32", "u64", "f16", "f32", "f64")
)


def unsigned(dtype):
    return _UNSIGNED[dtype]


_UNSIGNED = {
    dtype: dtype if dtype is PRED else TYPES[f"u{8 * dtype.itemsize}"] for dtype in TYPES.values()
}


def cast(values, dtype):
    """The same bits as another type of the same width.

    Only arithmetic makes arrays of floats: moves and loads carry integers. So this is where a
    computed NaN becomes the GPU's, which below 64 bits has every bit set but the sign.
    """
    if values.dtype is dtype:
        return values
    if values.dtype is F32 or values.dtype is F16:
        is_nan = values != values
        if np.count_nonzero(is_nan):
            bits = values.view(unsigned(values.dtype))
            values = np.where(is_nan, np.iinfo(bits.dtype).max >> 1, bits)
    return values.view(dtype)


def resize(values, bits):
    """Chops, or extends as the type says: how ld, st and cvt meet a wider register."""
    if values.itemsize * 8 == bits:
        return values
    if values.dtype.kind == "f":
        values = cast(values, unsigned(values.dtype))
    return values.astype(TYPES[f"u{bits}"])


class Operation(NamedTuple):
    function: Callable
    result: np.dtype
    arguments: tuple[np.dtype, ...]


_FORMS = []
_NAMES = {"INT": "[su](?:16|32|64)", "BITS": "b(?:16|32|64)", "FLOAT": "f(?:32|64)"}


def _form(pattern):
    """Registers a function that makes an Operation from the pattern's groups."""
    for name, choices in _NAMES.items():
        pattern = pattern.replace(name, choices)
    return lambda make: _FORMS.append((re.compile(pattern.replace(".", r"\.")), make))


@cache
def operation(opcode):
    for pattern, make in _FORMS:
        if match := pattern.fullmatch(opcode):
            return make(*(TYPES.get(group, group) for group in match.groups()))
    raise Unsupported(f"unknown instruction {opcode}")


def _quotient(a, b):
    """Rounds toward zero."""
    return (a - np.fmod(a, b)) // b


_ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _quotient,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
}


@_form("(add|sub|div|rem|min|max).(INT)|(mul).lo.(INT)|(and|or|xor).(BITS|pred)")
def _(*groups):
    name, type = (group for group in groups if group is not None)
    return Operation(_ELEMENTWISE[name], type, (type, type))


@_form("(add|sub|mul|div).rn.(FLOAT)")
def _(name, type):
    return Operation(np.divide if name == "div" else _ELEMENTWISE[name], type, (type, type))


@_form("(not).(BITS|pred)|(neg|abs).(s16|s32|s64|FLOAT)|(sqrt|rcp).rn.(FLOAT)")
def _(*groups):
    name, type = (group for group in groups if group is not None)
    return Operation(_ELEMENTWISE[name], type, (type,))


@_form("(min|max).(FLOAT)")
def _(name, type):
    """A NaN loses to a number, and +0 is above -0."""
    pick, of_zeros = (np.fmin, np.bitwise_or) if name == "min" else (np.fmax, np.bitwise_and)

    def compute(a, b):
        tie = of_zeros(a.view(unsigned(type)), b.view(unsigned(type))).view(type)
        return np.where(a == b, tie, pick(a, b))

    return Operation(compute, type, (type, type))


@_form("copysign.(FLOAT)")
def _(type):
    return Operation(lambda sign, size: np.copysign(size, sign), type, (type, type))


def _exact_fma(a, b, c):
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma64(a, b, c):
    if all(np.array_equal(x, x.astype(F32), equal_nan=True) for x in (a, b)):
        return a * b + c  # The product is exact.
    return np.frompyfunc(_exact_fma, 3, 1)(a, b, c).astype(F64)


def _fma32(a, b, c):
    """Rounds to odd in double precision first, so that the second rounding is the right one."""
    product, c = a.astype(F64) * b, c.astype(F64)
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    moves = np.isfinite(total) & (error != 0) & (total.view(U64) & 1 == 0)
    return np.where(moves, np.nextafter(total, error * np.inf), total).astype(F32)


@_form("fma.rn.(FLOAT)")
def _(type):
    return Operation(_fma32 if type is F32 else _fma64, type, (type,) * 3)


def _doubled(type):
    return np.dtype(f"{type.kind}{2 * type.itemsize}")


def _high_half(a, b):
    bits = 8 * a.itemsize
    wide = object if bits == 64 else _doubled(a.dtype)
    return (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype)


@_form("mul.hi.(INT)")
def _(type):
    return Operation(_high_half, type, (type, type))


@_form("mad.lo.(INT)")
def _(type):
    return Operation(lambda a, b, c: a * b + c, type, (type,) * 3)


@_form("(mul|mad).wide.([su]16|[su]32)")
def _(name, type):
    wide = _doubled(type)
    if name == "mul":
        return Operation(lambda a, b: a.astype(wide) * b, wide, (type, type))
    return Operation(lambda a, b, c: a.astype(wide) * b + c, wide, (type, type, wide))


@_form("(shl).(BITS)|(shr).(BITS|INT)")
def _(*groups):
    """numpy, like PTX, shifts everything out when the count is the width or more."""
    name, type = (group for group in groups if group is not None)
    shift = np.left_shift if name == "shl" else np.right_shift
    return Operation(lambda a, n: shift(a, np.minimum(n, 64).astype(type)), type, (type, U32))


@_form("shf.(l|r).(wrap|clamp).b32")
def _(direction, mode):
    def compute(low, high, count):
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        both = high.astype(U64) << 32 | low
        return (both << count >> 32 if direction == "l" else both >> count).astype(U32)

    return Operation(compute, U32, (U32,) * 3)


def _ones(count, type):
    return ~(np.full(1, np.iinfo(type).max, type) << count.astype(type))


@_form("bfe.([su]32|[su]64)")
def _(type):
    def compute(a, start, length):
        start, length = start & 255, length & 255
        kept = _ones(length, unsigned(type)).view(type)
        field = a >> start.astype(type) & kept
        if type.kind == "u":
            return field
        negative = (a >> (start + length - 1).astype(type) & 1 == 1) & (length > 0)
        return np.where(negative, field | ~kept, field)

    return Operation(compute, type, (type, U32, U32))


@_form("bfi.(b32|b64)")
def _(type):
    def compute(field, into, start, length):
        start = (start & 255).astype(type)
        replaced = _ones(length & 255, type) << start
        return into & ~replaced | field << start & replaced

    return Operation(compute, type, (type, type, U32, U32))


@_form("prmt.b32")
def _():
    def compute(low, high, selectors):
        both, result = high.astype(U64) << 32 | low, 0
        for place in range(4):
            selector = selectors >> 4 * place
            byte = both >> (selector & 7) * 8 & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
        return result.astype(U32)

    return Operation(compute, U32, (U32,) * 3)


@_form("lop3.b32")
def _():
    def compute(a, b, c, table):
        result = np.zeros(1, U32)
        for row in range(8):
            if table[0] >> row & 1:
                x, y, z = (v if row & bit else ~v for v, bit in ((a, 4), (b, 2), (c, 1)))
                result = result | x & y & z
        return result

    return Operation(compute, U32, (U32,) * 4)


@_form("(popc|clz).(b32|b64)")
def _(name, type):
    count = int.bit_count if name == "popc" else lambda x: 8 * type.itemsize - x.bit_length()
    return Operation(lambda a: np.array([count(x) for x in a.tolist()], U32), U32, (type,))


@_form("mov.(BITS|INT|FLOAT|pred)")
def _(type):
    return Operation(lambda a: a, unsigned(type), (unsigned(type),))


@_form("selp.(BITS|INT|FLOAT)")
def _(type):
    type = unsigned(type)
    return Operation(lambda a, b, first: np.where(first, a, b), type, (type, type, PRED))


_ORDERED = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
}
_OPPOSITES = {
    "equ": "ne",
    "neu": "eq",
    "ltu": "ge",
    "leu": "gt",
    "gtu": "le",
    "geu": "lt",
    "nan": "num",
}


@_form("setp.(eq|ne|lt|le|gt|ge).(INT)|setp.(eq|ne).(BITS)")
def _(*groups):
    name, type = (group for group in groups if group is not None)
    return Operation(getattr(operator, name), PRED, (type, type))


@_form(f"setp.({'|'.join(_ORDERED | _OPPOSITES)}).(FLOAT|f16)")
def _(name, type):
    compare = _ORDERED.get(name) or (lambda a, b: ~_ORDERED[_OPPOSITES[name]](a, b))
    return Operation(compare, PRED, (type, type))


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@_form(
    "cvt.(INT|[su]8).(INT|[su]8)|cvt.rn.(FLOAT).(INT|[su]8)"
    "|cvt.(f64).(f32|f16)|cvt.(f32).(f16)|cvt.rn.(f32|f16).(f64)|cvt.rn.(f16).(f32)"
)
def _(*groups):
    result, source = (group for group in groups if group is not None)
    return Operation(lambda a: a.astype(result), result, (source,))


@_form(r"cvt.(r[nzmp]i).(FLOAT).\2")
def _(rounding, type):
    return Operation(_TO_WHOLE[rounding], type, (type,))


@_form("cvt.(r[nzmp]i).(INT).(FLOAT|f16)")
def _(rounding, result, source):
    """Saturates. A NaN gives 0, or only the top bit if either type has 64 bits."""
    limits = np.iinfo(result)
    top_bit = np.full(1, 1 << limits.bits - 1, unsigned(result)).view(result)
    of_nan = top_bit if 8 in (result.itemsize, source.itemsize) else 0

    def compute(a):
        whole = np.maximum(_TO_WHOLE[rounding](a.astype(F64)), limits.min)
        inside = np.where(whole >= limits.max, limits.max, whole.astype(result))
        return np.where(a != a, of_nan, inside)

    return Operation(compute, result, (source,))
