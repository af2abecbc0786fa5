"""Turns the arithmetic of a graph into LLVM instructions, for every back end."""

import ctypes
import struct
from collections.abc import Callable

import torch

from hoststep._backends.llvm_text import Function
from hoststep._ir import BOOL, F32, F64, I32, TENSOR_REDUCTIONS, Buffer, Type, Value, half, walk

TYPES = {BOOL: "i1", I32: "i32", F32: "float", F64: "double"}

# Each operation's instruction for floats, and for integers.
_INSTRUCTIONS = {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "div": ("fdiv", None),
    "and": (None, "and"),
    "or": (None, "or"),
    "xor": (None, "xor"),
    "shift_left": (None, "shl"),
    "shift_right": (None, "lshr"),
    "shift_right_signed": (None, "ashr"),
    "less": ("fcmp olt", "icmp slt"),
    "less_equal": ("fcmp ole", "icmp sle"),
    "equal": ("fcmp oeq", "icmp eq"),
    "above_unsigned": (None, "icmp ugt"),
    "unordered": ("fcmp uno", None),
}
_CONVERSIONS = {
    (F32, F64): "fpext",
    (F64, F32): "fptrunc",
    (F32, I32): "fptosi",
    (I32, F32): "sitofp",
    (F64, I32): "fptosi",
    (I32, F64): "sitofp",
}
_INTRINSICS = {"sqrt": "llvm.sqrt", "abs": "llvm.fabs"}


def stored_type(buffer: Buffer) -> str:
    """The LLVM type of one element in memory."""
    value_type = buffer.load().type
    return f"i{8 * buffer.dtype.itemsize}" if value_type is I32 else TYPES[value_type]


def literal(number: float, type: Type) -> str:
    if type in (I32, BOOL):
        return str(int(number))
    if type is F32:
        number = ctypes.c_float(number).value
    return "0x" + struct.pack(">d", number).hex()


class Lanes:
    """Evaluates values for `width` neighbouring elements, each value once.

    `leaf` supplies what depends on the back end: loads, scalars, indices and reductions.
    """

    def __init__(
        self, code: Function, width: int, native_half: bool, leaf: Callable[["Lanes", Value], str]
    ) -> None:
        self.width = width
        self._code = code
        self._native_half = native_half
        self._leaf = leaf
        self._known: dict[Value, str] = {}

    def type(self, element: Type | str) -> str:
        name = TYPES[element] if isinstance(element, Type) else element
        return name if self.width == 1 else f"<{self.width} x {name}>"

    def splat(self, operand: str, type: Type) -> str:
        if self.width == 1:
            return operand
        vector = self.type(type)
        first = self._code.let(f"insertelement {vector} poison, {TYPES[type]} {operand}, i32 0")
        everywhere = f"{self.type(I32)} zeroinitializer"
        return self._code.let(f"shufflevector {vector} {first}, {vector} poison, {everywhere}")

    def from_double(self, operand: str, type: Type) -> str:
        """A scalar argument, in every lane."""
        if type is not F64:
            cast = "fptoui" if type is I32 else "fptrunc"
            operand = self._code.let(f"{cast} double {operand} to {TYPES[type]}")
        return self.splat(operand, type)

    def from_stored(self, operand: str, buffer: Buffer) -> str:
        if buffer.dtype.itemsize >= 4:
            return operand
        extend = "sext" if buffer.dtype in (torch.int8, torch.int16) else "zext"
        return self._cast(extend, operand, stored_type(buffer), I32)

    def to_stored(self, value: Value, buffer: Buffer) -> str:
        if buffer.dtype.itemsize >= 4:
            return self[value]
        return self._cast("trunc", self[value], I32, stored_type(buffer))

    def __getitem__(self, value: Value) -> str:
        for part in walk([value], self._is_at_hand):
            self._known[part] = self._lower(part)
        return self._known[value]

    def _is_at_hand(self, value: Value) -> bool:
        if value not in self._known and self._is_whole(value):
            self._known[value] = self._lower(value)
        return value in self._known

    def _is_whole(self, value: Value) -> bool:
        """Whether `value` comes without its arguments being worked out for these elements."""
        return value.op in ("block_max", *TENSOR_REDUCTIONS)

    def _cast(self, how: str, operand: str, source: Type | str, result: Type | str) -> str:
        return self._code.let(f"{how} {self.type(source)} {operand} to {self.type(result)}")

    def _lower(self, value: Value) -> str:
        op, args = value.op, value.args
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op][args[0].type in (I32, BOOL)]
            if instruction is None:
                raise TypeError(f"{op} does not apply to {args[0].type.value}")
            operands = f"{self[args[0]]}, {self[args[1]]}"
            return self._code.let(f"{instruction} {self.type(args[0].type)} {operands}")
        if op in _INTRINSICS:
            type = self.type(value.type)
            suffix = (f"v{self.width}" if self.width > 1 else "") + value.type.value
            return self._code.call(type, f"{_INTRINSICS[op]}.{suffix}", (type, self[args[0]]))
        match op:
            case "constant":
                return self.splat(literal(value.attr, value.type), value.type)
            case "negate":
                return self._code.let(f"fneg {self.type(value.type)} {self[args[0]]}")
            case "rarely":
                return self[args[0]]
            case "select":
                operands = ", ".join(f"{self.type(arg.type)} {self[arg]}" for arg in args)
                return self._code.let(f"select {operands}")
            case "convert":
                how = _CONVERSIONS[args[0].type, value.type]
                return self._cast(how, self[args[0]], args[0].type, value.type)
            case "reinterpret":
                return self._cast("bitcast", self[args[0]], args[0].type, value.type)
            case "to_half" if self._native_half:
                rounded = self._cast("fptrunc", self[args[0]], F32, "half")
                return self._cast("zext", self._cast("bitcast", rounded, "half", "i16"), "i16", I32)
            case "from_half" if self._native_half:
                bits = self._cast("trunc", self[args[0]], I32, "i16")
                return self._cast("fpext", self._cast("bitcast", bits, "i16", "half"), "half", F32)
            case "to_half":
                return self[half.narrow(args[0])]
            case "from_half":
                return self[half.widen(args[0])]
        return self._leaf(self, value)
