"""rand_like and randn_like: a hash of the seed, step, tensor, call and element.

Nothing is drawn in sequence, so threads, devices and resumed runs all get the same numbers.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

from hoststep._ir import (
    F32,
    F64,
    I32,
    Type,
    Value,
    constant,
    element_index,
    scalar,
    sqrt,
    tensor_ordinal,
)
from hoststep._ir.functions import log, short_sin
from hoststep._kernels.noise import mix, noise_key
from hoststep._kernels.tracing.traced import OPERATIONS, RuleError, Traced

_WORDS_A_CALL = 4


def _words(call: Value, index: Value) -> Iterator[Value]:
    """Independent 32-bit values for each element."""
    for place in count():
        stream = mix(call * _WORDS_A_CALL + (place + 1))
        # Two keys that are made apart: with 32 bits alone, some tensors of a long run would repeat.
        first = mix(noise_key() ^ stream)
        second = mix(mix(scalar("noise.step", I32) + stream) + tensor_ordinal())
        inner = mix(index + first)
        yield mix(inner ^ second) + inner


def _uniform(words: Iterator[Value], type: Type) -> Value:
    """From 0 up to, but not including, 1."""
    coarse = (next(words) >> 8).to(F32) * 2.0**-24
    if type is F32:
        return coarse
    return coarse.to(F64) + _uniform(words, F32).to(F64) * 2.0**-24


def _normal(words: Iterator[Value], type: Type) -> Value:
    """Box and Muller's method. The radius takes 31 bits, so the tails reach 6.6."""
    above_zero = ((next(words) >> 1).to(F32).to(type) + 0.5) * 2.0**-31
    angle = (_uniform(words, type) - 0.5 + 2.0 ** (-25 if type is F32 else -49)) * math.pi
    return sqrt(log(above_zero) * -2.0) * short_sin(angle)


_DISTRIBUTIONS: dict[str, Callable[[Iterator[Value], Type], Value]] = {
    "rand_like": _uniform,
    "randn_like": _normal,
}


def drawn(value: Value) -> Value:
    """A "random" value, in the IR's own operations."""
    return _DISTRIBUTIONS[value.attr](_words(*value.args), value.type)


def _draw(
    name: str, input: Traced, *, dtype: Any = None, device: Any = None, memory_format: Any = None
) -> Traced:
    input.assume_shape()
    run, dims = input.run, input.to(dtype).counted_dims()
    if dims and dims != run.all_dims:
        raise RuleError(f"{name} takes a tensor of the weight's shape, or one with no dimensions")
    arguments = constant(next(run.draws), I32), element_index() if dims else constant(0, I32)
    return Traced(run, Value("random", run.type if dims else F64, arguments, name), dims)


OPERATIONS |= {name: partial(_draw, name) for name in _DISTRIBUTIONS}
