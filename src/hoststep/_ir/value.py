"""The symbolic value that rules and formats compute with. `interpreter.py` defines its meaning."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary, ref


class Type(Enum):
    BOOL = "bool"
    I32 = "i32"
    F32 = "f32"
    F64 = "f64"


BOOL, I32, F32, F64 = Type

TENSOR_REDUCTIONS = "tensor_sum", "tensor_max"
LINE_REDUCTIONS = "line_sum", "line_max"

_MADE: WeakValueDictionary[tuple[Any, ...], Value] = WeakValueDictionary()
"""Weak, because a torch call's value holds a user's function, and so perhaps a whole model."""
_MAKING = threading.RLock()


@dataclass(frozen=True, eq=False, init=False)
class Value:
    """One number for each element of a tensor.

    Float operations are IEEE 754, each rounded once. Integers are signed, and wrap. Two values
    that are built alike are one object.
    """

    op: str
    type: Type
    args: tuple[Value, ...] = ()
    attr: Any = None

    def __new__(cls, op: str, type: Type, args: tuple[Value, ...] = (), attr: Any = None) -> Value:
        exact = attr.hex() if isinstance(attr, float) else attr  # Tells -0.0 from 0.0.
        # A key that held a user's function would keep its owner, and so this value, alive.
        key = op, type, tuple(map(id, args)), ref(attr) if op == "torch_call" else exact
        if (value := _MADE.get(key)) is not None:
            return value
        value = super().__new__(cls)
        vars(value).update(op=op, type=type, args=args, attr=attr)
        with _MAKING:
            return _MADE.setdefault(key, value)

    def __repr__(self) -> str:  # The dataclass's own takes exponential time on a shared graph.
        return f"<{self.type.value} {self.op}{'' if self.attr is None else f' {self.attr!r}'}>"

    def lift(self, other: Value | float) -> Value:
        """`other` as a value of this one's type."""
        if not isinstance(other, Value):
            return constant(other, self.type)
        if other.type is not self.type:
            raise TypeError(f"cannot combine {self.type.value} with {other.type.value}")
        return other

    def _combine(self, op: str, other: Value | float) -> Value:
        return Value(op, self.type, (self, self.lift(other)))

    def _compare(self, op: str, other: Value | float) -> Value:
        return Value(op, BOOL, (self, self.lift(other)))

    def __add__(self, other: Value | float) -> Value:
        return self._combine("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._combine("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.lift(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self._combine("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._combine("div", other)

    def __and__(self, other: Value | int) -> Value:
        return self._combine("and", other)

    def __or__(self, other: Value | int) -> Value:
        return self._combine("or", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._combine("xor", other)

    def __lshift__(self, places: int) -> Value:
        return self._combine("shift_left", places)

    def __rshift__(self, places: int) -> Value:
        """Shifts zeros in."""
        return self._combine("shift_right", places)

    def shift_right_signed(self, places: int) -> Value:
        return self._combine("shift_right_signed", places)

    def __lt__(self, other: Value | float) -> Value:
        return self._compare("less", other)

    def __le__(self, other: Value | float) -> Value:
        return self._compare("less_equal", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.lift(other) < self

    def __ge__(self, other: Value | float) -> Value:
        return self.lift(other) <= self

    def above_unsigned(self, other: Value | int) -> Value:
        return self._compare("above_unsigned", other)

    def is_nan(self) -> Value:
        return self._compare("unordered", self)

    def equals(self, other: Value | float) -> Value:
        return self._compare("equal", other)

    def __neg__(self) -> Value:
        return Value("negate", self.type, (self,))

    def __abs__(self) -> Value:
        return Value("abs", self.type, (self,))

    def __bool__(self) -> bool:
        raise TypeError("a symbolic value has no truth value; use select()")

    def to(self, type: Type) -> Value:
        """Floats round to nearest. A float that becomes an integer is truncated, and must fit."""
        return self if type is self.type else Value("convert", type, (self,))

    def bits(self) -> Value:
        """The bits of an F32."""
        return Value("reinterpret", I32, (self,))

    def as_float(self) -> Value:
        """The F32 with these bits."""
        return Value("reinterpret", F32, (self,))


def constant(number: float, type: Type) -> Value:
    if type is I32:
        return Value("constant", type, attr=(int(number) + 2**31) % 2**32 - 2**31)
    return Value("constant", type, attr=float(number))


def scalar(source: str | Value, type: Type) -> Value:
    """A run-time argument, passed as a double. An I32 is passed as its unsigned value.

    `source` is a name, or a formula: an F64 made of named scalars, worked out before the kernel.
    """
    return Value("scalar", type, attr=source)


def libm(function: str, *arguments: Value) -> Value:
    """A function of C's maths library. Only a formula may call one."""
    return Value("libm", F64, arguments, function)


def element_index() -> Value:
    """The low 32 bits of the element's index in the whole tensor."""
    return Value("index", I32)


def tensor_ordinal() -> Value:
    return Value("ordinal", I32)


def sqrt(value: Value) -> Value:
    return Value("sqrt", value.type, (value,))


def select(condition: Value, if_true: Value, if_false: Value | float) -> Value:
    return Value("select", if_true.type, (condition, if_true, if_true.lift(if_false)))


def maximum(value: Value, other: Value | float) -> Value:
    """Keeps a NaN in `value`."""
    return select(value < other, value.lift(other), value)


def minimum(value: Value, other: Value | float) -> Value:
    """Keeps a NaN in `value`."""
    return select(value > other, value.lift(other), value)


def rarely(condition: Value) -> Value:
    """`condition`, which needs no block_max. A back end may bet that it is false in a block."""
    return Value("rarely", BOOL, (condition,))


def to_half(value: Value) -> Value:
    """The bits of the fp16 nearest to an F32, ties to even."""
    return Value("to_half", I32, (value,))


def from_half(bits: Value) -> Value:
    return Value("from_half", F32, (bits,))


def tensor_sum(value: Value) -> Value:
    """The F64 sum over the whole tensor. No reduction depends on another, or on a block_max."""
    return Value("tensor_sum", F64, (value.to(F64),))


def tensor_max(value: Value) -> Value:
    """An F64. It keeps NaN, puts +0 above -0, and is -inf of no elements."""
    return Value("tensor_max", F64, (value.to(F64),))


def line_sum(value: Value, along: str) -> Value:
    """In each plane, an F64 for each line (along "width") or each column (along "height")."""
    return Value("line_sum", F64, (value.to(F64),), _checked_direction(along))


def line_max(value: Value, along: str) -> Value:
    """As `line_sum`, with the maximum of `tensor_max`."""
    return Value("line_max", F64, (value.to(F64),), _checked_direction(along))


def _checked_direction(along: str) -> str:
    if along not in ("width", "height"):
        raise ValueError(f'a line reduction goes along "width" or "height", not {along!r}')
    return along


def block_max(value: Value) -> Value:
    """The maximum of a non-negative I32 over the element's block. Maxima do not nest."""
    return Value("block_max", I32, (value,))


def walk(
    roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False
) -> Iterator[Value]:
    """Each value that the roots depend on, once, after its arguments.

    It leaves out those for which `stop` is true, and what only they need. A long loop in a rule
    makes a deep graph, so this does not recurse.
    """
    seen: set[Value] = set()
    left = [(root, False) for root in reversed(list(roots))]
    while left:
        value, has_arguments = left.pop()
        if has_arguments:
            yield value
        elif value not in seen:
            seen.add(value)
            if not stop(value):
                left += [(value, True), *((argument, False) for argument in reversed(value.args))]


def reachable(roots: Iterable[Value], *ops: str) -> tuple[Value, ...]:
    """The values of these operations that the roots depend on, each once, in a fixed order."""
    return tuple(value for value in walk(roots) if value.op in ops)


def rewriter(replacement: Callable[[Value], Value | None]) -> Callable[[Value], Value]:
    """Rebuilds graphs from the top, stopping at each value for which there is a replacement."""
    done: dict[Value, Value] = {}

    def is_done(value: Value) -> bool:
        if value not in done and (replaced := replacement(value)) is not None:
            done[value] = replaced
        return value in done

    def rewrite(root: Value) -> Value:
        for value in walk([root], is_done):
            arguments = tuple(done[argument] for argument in value.args)
            done[value] = Value(value.op, value.type, arguments, value.attr)
        return done[root]

    return rewrite
