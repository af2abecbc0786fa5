"""Writes LLVM IR as text. Variables are stack slots, which LLVM turns into registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from itertools import count
from typing import Any


class Fields(IntEnum):
    """The fields of a record of 64-bit words."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count

    def __format__(self, _: str) -> str:
        return str(self.value)


class Function:
    """One function under construction. Operands are strings, or integers for i64 literals."""

    def __init__(self, header: str) -> None:
        self._header = header
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._names = count()
        self.declarations: set[str] = set()
        self.ending = "ret void"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def let(self, expression: str) -> str:
        name = f"%v{next(self._names)}"
        self.do(f"{name} = {expression}")
        return name

    def call(self, result: str, name: str, *arguments: tuple[str, str | int]) -> str:
        """Calls an intrinsic or external function with (type, operand) pairs, and declares it."""
        self.declarations.add(f"declare {result} @{name}({', '.join(t for t, _ in arguments)})")
        call = f"call {result} @{name}({', '.join(f'{t} {x}' for t, x in arguments)})"
        if result != "void":
            return self.let(call)
        self.do(call)
        return ""

    def variable(self, type: str, initial: str | int | None = None) -> str:
        name = f"%v{next(self._names)}"
        self._slots.append(f"  {name} = alloca {type}")
        if initial is not None:
            self.do(f"store {type} {initial}, ptr {name}")
        return name

    def integer(self, op: str, left: str | int, right: str | int) -> str:
        """An i64 instruction, such as "add" or "icmp slt"."""
        return self.let(f"{op} i64 {left}, {right}")

    def smaller(self, left: str | int, right: str | int) -> str:
        return self.call("i64", "llvm.smin.i64", ("i64", left), ("i64", right))

    def divide_up(self, number: str, divisor: str | int) -> str:
        padded = self.integer("add", number, self.integer("sub", divisor, 1))
        return self.integer("udiv", padded, divisor)

    def prefetch(self, address: str) -> None:
        hints = ("i32", 0), ("i32", 3), ("i32", 1)  # Read, keep, data.
        self.call("void", "llvm.prefetch.p0", ("ptr", address), *hints)

    def element(self, type: str, base: str, index: str | int) -> str:
        """The address of `base[index]`."""
        if index == 0:
            return base
        return self.let(f"getelementptr {type}, ptr {base}, i64 {index}")

    def read(self, type: str, base: str, index: str | int = 0) -> str:
        return self.let(f"load {type}, ptr {self.element(type, base, index)}")

    def write(self, type: str, value: str | int, base: str, index: str | int = 0) -> None:
        self.do(f"store {type} {value}, ptr {self.element(type, base, index)}")

    def get(self, record: str, field: Any, type: str = "i64") -> str:
        """Reads a field of a ctypes.Structure of 64-bit words."""
        return self.read(type, record, field.offset // 8)

    def set(self, record: str, field: Any, value: str | int, type: str = "i64") -> None:
        self.write(type, value, record, field.offset // 8)

    def label(self) -> str:
        return f"b{next(self._names)}"

    def place(self, label: str) -> None:
        """Starts a basic block. The one before it must have ended."""
        self._lines.append(f"{label}:")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        then, after = self.label(), self.label()
        self.do(f"br i1 {condition}, label %{then}, label %{after}")
        self.place(then)
        yield
        self.do(f"br label %{after}")
        self.place(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """An endless loop. Yields the label to give to `leave_unless`."""
        head, after = self.label(), self.label()
        self.do(f"br label %{head}")
        self.place(head)
        yield after
        self.do(f"br label %{head}")
        self.place(after)

    def leave_unless(self, condition: str, exit_label: str) -> None:
        onward = self.label()
        self.do(f"br i1 {condition}, label %{onward}, label %{exit_label}")
        self.place(onward)

    @contextmanager
    def loop(self, start: str | int, stop: str | int, step: str | int = 1) -> Iterator[str]:
        """Python's `for index in range(start, stop, step)`."""
        counter = self.variable("i64", start)
        with self.forever() as done:
            index = self.read("i64", counter)
            self.leave_unless(self.integer("icmp slt", index, stop), done)
            yield index
            self.write("i64", self.integer("add", index, step), counter)

    def give_back(self, condition: str, result: str) -> None:
        """Returns `result`, a type and an operand, if `condition` holds."""
        with self.when(condition):
            self.do(f"ret {result}")
            self.place(self.label())

    def choose(self, condition: str, one: str | int, other: str | int, type: str = "i64") -> str:
        return self.let(f"select i1 {condition}, {type} {one}, {type} {other}")

    def both(self, one: str, other: str) -> str:
        return self.let(f"and i1 {one}, {other}")

    def either(self, one: str, other: str) -> str:
        return self.let(f"or i1 {one}, {other}")

    def increase(self, variable: str, amount: str | int = 1) -> str:
        """Adds to an i64 in memory. Gives what it was before."""
        before = self.read("i64", variable)
        self.write("i64", self.integer("add", before, amount), variable)
        return before

    def text(self) -> str:
        lines = [*self._slots, *self._lines, f"  {self.ending}"]
        return "\n".join([f"{self._header} {{", *lines, "}"])


def pointer(address: int) -> str:
    return f"inttoptr (i64 {address} to ptr)"


def module(*functions: Function) -> str:
    declarations = sorted({line for function in functions for line in function.declarations})
    return "\n".join([*(function.text() for function in functions), *declarations, ""])
