"""One thread's code in an entry point: what a dialect supplies, and how a thread finds its row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from hoststep._backends.gpu.layout import ENTRIES, WORD, Column, Key, Variant
from hoststep._backends.llvm_text import Function
from hoststep._backends.lowering import TYPES, Lanes, stored_type
from hoststep._ir import Value, reachable

PARAMETERS = "i64 %table, i64 %rows, i64 %scratch"

Operand = str | int


class Entry(Function, ABC):
    """Addresses stay integers until they are used, since SPIR-V's pointers have types."""

    native_half: bool
    group: str
    """The group's number in the launch, as an i64."""
    thread: str
    """The thread's number in its group, as an i64."""

    @abstractmethod
    def sync_warp(self) -> None:
        """Orders memory among each 32 neighbouring threads. The whole group must reach it."""

    @abstractmethod
    def largest_among(self, value: str, threads: int) -> str:
        """The unsigned maximum of an i32 over each `threads` neighbours, of a whole group."""

    def larger(self, one: str, other: str) -> str:
        return self.call("i32", "llvm.umax.i32", ("i32", one), ("i32", other))

    def offset(self, base: Operand, index: Operand, size: Operand = WORD) -> str:
        return self.integer("add", base, self.integer("mul", index, size))

    def divide(self, number: Operand, divisor: Operand) -> tuple[str, str]:
        """The quotient and the remainder."""
        quotient = self.integer("udiv", number, divisor)
        return quotient, self.integer("sub", number, self.integer("mul", quotient, divisor))

    def narrow(self, number: Operand) -> str:
        return self.let(f"trunc i64 {number} to i32")

    def _global(self, address: str) -> str:
        return f"ptr addrspace(1) {self.let(f'inttoptr i64 {address} to ptr addrspace(1)')}"

    def fetch(self, type: str, address: str, alignment: int = WORD) -> str:
        return self.let(f"load {type}, {self._global(address)}, align {alignment}")

    def put(self, type: str, value: str, address: str, alignment: int = WORD) -> None:
        self.do(f"store {type} {value}, {self._global(address)}, align {alignment}")

    def shared(self, type: str, length: int, index: Operand) -> str:
        """A typed pointer into the group's own array of that type and length."""
        name, array = f"@shared_{length}_{type}", f"[{length} x {type}]"
        self.declarations.add(f"{name} = internal addrspace(3) global {array} undef, align {WORD}")
        place = self.let(f"getelementptr {array}, ptr addrspace(3) {name}, i64 0, i64 {index}")
        return f"ptr addrspace(3) {place}"


Dialect = Callable[[str], Entry]


class OwnRow:
    """The row that a group works on, read from the table. The compiler drops what is not used."""

    def __init__(self, code: Entry, variant: Variant, entry: str) -> None:
        self.code, self.variant = code, variant
        first_groups = Column.FIRST_TO_REDUCE + ENTRIES.index(entry)
        row = self._find(first_groups)
        words = [self._word(column, row) for column in range(variant.columns)]
        self.group = code.integer("sub", code.group, words[first_groups])
        """The group's number within the row."""
        self.start, self.stop = words[Column.START], words[Column.STOP]
        self.scratch = code.offset("%scratch", words[Column.SCRATCH])
        self._ordinal = code.narrow(words[Column.ORDINAL])
        self._first_index = code.narrow(words[Column.FIRST_INDEX])
        rest = iter(words[len(Column) :])
        self.geometry: dict[Key, str] = {key: next(rest) for key in variant.geometry}
        self.bases = {buffer: next(rest) for buffer in variant.addressed}
        scalars = code.offset("%table", words[Column.SCALARS])
        self._scalars = {
            (source, type): code.fetch(TYPES[type], code.offset(scalars, slot))
            for slot, (source, type) in enumerate(variant.scalars)
        }
        self.known: dict[Value, str] = {}
        """What is the same for all of the row's elements."""
        for load in reachable(variant.roots, "load"):
            if (buffer := load.attr).uniform:
                stored = code.fetch(stored_type(buffer), self.bases[buffer], buffer.dtype.itemsize)
                self.known[load] = self.lanes().from_stored(stored, buffer)

    def _word(self, column: int, row: str) -> str:
        code = self.code
        return code.fetch("i64", code.offset("%table", code.offset(row, "%rows", column)))

    def _find(self, first_groups: int) -> str:
        """The last row that starts at or before the group, by bisection. Empty rows never are."""
        code = self.code
        low, high = code.variable("i64", 0), code.variable("i64", "%rows")
        with code.forever() as found:
            first, end = code.read("i64", low), code.read("i64", high)
            middle = code.integer("lshr", code.integer("add", first, end), 1)
            code.leave_unless(code.integer("icmp ne", middle, first), found)
            reached = code.integer("icmp sle", self._word(first_groups, middle), code.group)
            code.write("i64", code.choose(reached, middle, first), low)
            code.write("i64", code.choose(reached, end, middle), high)
        return code.read("i64", low)

    def lanes(self, index: str = "0", known: Mapping[Value, str] | None = None) -> Lanes:
        """Evaluates values for one element, given the low bits of its index, and its loads."""

        def leaf(_: Lanes, value: Value) -> str:
            match value.op:
                case "scalar":
                    return self._scalars[value.attr, value.type]
                case "ordinal":
                    return self._ordinal
                case "index":
                    return self.code.let(f"add i32 {self._first_index}, {index}")
            return known[value] if known and value in known else self.known[value]

        return Lanes(self.code, 1, self.code.native_half, leaf)
