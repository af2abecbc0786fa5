"""A thread's neighbouring elements: loads and stores of up to 128 bits, and a path for the rest.

The arithmetic exists once. Only the moves branch: a vector that is whole and aligned moves in wide
instructions, and any other element by element. Plain and strided buffers decide apart, so that a
broadcast over lines of an odd width does not slow the weights down.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import reduce

from hoststep._backends.gpu.entry import Operand, OwnRow
from hoststep._backends.gpu.layout import Spacing
from hoststep._backends.lowering import Lanes, stored_type
from hoststep._ir import BLOCK, Buffer, Value, reachable

WIDEST_MOVE = 16
"""In bytes."""
_REGISTER = 4


def _register_type(buffer: Buffer) -> str:
    return "i32" if buffer.dtype.itemsize < _REGISTER else stored_type(buffer)


def _per_register(buffer: Buffer) -> int:
    """Narrow elements stay packed until they are used, so that no load waits for another."""
    return max(_REGISTER // buffer.dtype.itemsize, 1)


class Vector:
    """`length` elements from `first`, of which only `remaining`, if any, are in the tensor."""

    def __init__(self, row: OwnRow, length: int, first: str, remaining: str, even: bool) -> None:
        """`even` promises that `first` is a multiple of `length`."""
        self._row, self._code = row, row.code
        self.length, self.first, self._remaining, self._even = length, first, remaining, even
        self._spacings = dict(row.variant.spacings)
        self._registers: dict[Buffer, list[str]] = {}
        self._position = self._split(first)

    def has(self, place: int) -> str:
        """Whether the tensor reaches to this place of the vector."""
        return self._code.integer("icmp sgt", self._remaining, place)

    def load(self, roots: Iterable[Value]) -> None:
        """Starts the loads that the roots need."""
        buffers = [load.attr for load in reachable(roots, "load") if not load.attr.uniform]
        for buffer in buffers:
            count = 1 if self._is_single(buffer) else self.length // _per_register(buffer)
            type = _register_type(buffer)
            self._registers[buffer] = [
                self._code.variable(type, "zeroinitializer") for _ in range(count)
            ]
        self._either_way(buffers, self._load_whole, self._load_each)

    def elements(self, known: dict[Value, str] | None = None) -> list[Lanes]:
        """An evaluator for each element. Values that are added to `known` later reach them too."""
        code, low_bits = self._code, self._code.narrow(self.first)
        widen, shared = self._row.lanes().from_stored, {} if known is None else known
        evaluators = []
        for place in range(self.length):
            own = {b.load(): widen(self._unpack(b, place), b) for b in self._registers}
            index = code.let(f"add i32 {low_bits}, {place}")
            evaluators.append(self._row.lanes(index, ChainMap(own, shared)))
        return evaluators

    def store(self, stored: dict[Buffer, list[str]]) -> None:
        """Takes each buffer's elements, in their stored type."""

        def whole(buffer: Buffer) -> None:
            if self._spacings.get(buffer, Spacing.ADJACENT) is Spacing.ADJACENT:
                self._store_wide(buffer, self._pack(buffer, stored[buffer]))
            else:
                for value, address in zip(stored[buffer], self._along_line(buffer), strict=True):
                    self._code.put(stored_type(buffer), value, address, buffer.dtype.itemsize)

        def each(buffers: Sequence[Buffer]) -> None:
            for place, buffer, address in self._each_element(buffers):
                value, size = stored[buffer][place], buffer.dtype.itemsize
                self._code.put(stored_type(buffer), value, address, size)

        self._either_way(list(stored), whole, each)

    def address(self, buffer: Buffer) -> str:
        """Of the first element."""
        return self._address(buffer, self.first, self._position)

    # Where elements lie

    def _split(self, index: str) -> list[str]:
        """The position in each dimension, the fastest first."""
        position = []
        for dim in range(self._row.variant.dimensions - 1):
            index, within = self._code.divide(index, self._row.geometry["size", dim])
            position.append(within)
        return [*position, index]

    def _advance(self, position: list[str]) -> list[str]:
        """The next element's position. Carrying is cheaper than dividing again."""
        code, moved, step = self._code, [], "1"
        for dim, within in enumerate(position[:-1]):
            onward = code.integer("add", within, step)
            wraps = code.integer("icmp eq", onward, self._row.geometry["size", dim])
            moved.append(code.choose(wraps, 0, onward))
            step = code.choose(wraps, 1, 0)
        return [*moved, code.integer("add", position[-1], step)]

    def _address(self, buffer: Buffer, index: str, position: list[str]) -> str:
        code, geometry = self._code, self._row.geometry
        if buffer.per_block:
            index = code.integer("udiv", index, BLOCK)
        elif buffer in self._spacings:
            if buffer in self._row.variant.picked:
                pick = code.fetch("i64", code.offset(geometry["picks", buffer], position[-1]))
                position = [*position[:-1], pick]
            index = code.integer("mul", position[0], self._fastest_stride(buffer))
            for dim, within in enumerate(position[1:], 1):
                index = code.offset(index, within, geometry["stride", buffer, dim])
        return code.offset(self._row.bases[buffer], index, buffer.dtype.itemsize)

    def _fastest_stride(self, buffer: Buffer) -> Operand:
        known = {Spacing.REPEATED: 0, Spacing.ADJACENT: 1}
        return known.get(self._spacings[buffer], self._row.geometry["stride", buffer, 0])

    def _along_line(self, buffer: Buffer) -> list[str]:
        """The addresses of a strided buffer's elements, if they are all on one line."""
        code, first = self._code, self.address(buffer)
        step = code.integer("mul", self._fastest_stride(buffer), buffer.dtype.itemsize)
        return [code.offset(first, step, place) for place in range(self.length)]

    def _each_element(self, buffers: Sequence[Buffer]) -> Iterator[tuple[int, Buffer, str]]:
        """Places, buffers and addresses. Code written for each runs if the tensor reaches there."""
        code, position = self._code, self._position
        with ExitStack() as reached:
            for place in range(self.length):
                reached.enter_context(code.when(self.has(place)))
                index = code.integer("add", self.first, place)
                for buffer in buffers:
                    yield place, buffer, self._address(buffer, index, position)
                position = self._advance(position)

    # The choice between the two paths

    def _is_single(self, buffer: Buffer) -> bool:
        """Whether one load serves the vector on both paths."""
        return buffer.per_block and self._even

    def _move_size(self, buffer: Buffer) -> int:
        return min(self.length * buffer.dtype.itemsize, WIDEST_MOVE)

    def _can_move_whole(self, buffers: Sequence[Buffer], strided: bool) -> str:
        code = self._code
        possible, stray_bits = self.has(self.length - 1), []
        if strided:
            end = code.integer("add", self._position[0], self.length)
            on_one_line = code.integer("icmp sle", end, self._row.geometry["size", 0])
            possible = code.both(possible, on_one_line)
            wide = [buffer for buffer in buffers if self._spacings[buffer] is Spacing.ADJACENT]
        else:
            wide = [buffer for buffer in buffers if not buffer.per_block]
            if not self._even:
                stray_bits.append(code.integer("and", self.first, self.length - 1))
        verdict = code.variable("i1", "false")
        with code.when(possible):  # An address may need a pick, which only the tensor's rows have.
            for buffer in wide:
                start = self.address(buffer) if strided else self._row.bases[buffer]
                stray_bits.append(code.integer("and", start, self._move_size(buffer) - 1))
            stray = reduce(lambda one, other: code.integer("or", one, other), stray_bits, "0")
            code.write("i1", code.integer("icmp eq", stray, 0), verdict)
        return code.read("i1", verdict)

    def _either_way(
        self,
        buffers: Sequence[Buffer],
        whole: Callable[[Buffer], None],
        each: Callable[[Sequence[Buffer]], None],
    ) -> None:
        code = self._code
        for strided in False, True:
            if alike := [buffer for buffer in buffers if (buffer in self._spacings) == strided]:
                at_once, one_by_one, after = code.label(), code.label(), code.label()
                condition = self._can_move_whole(alike, strided)
                code.do(f"br i1 {condition}, label %{at_once}, label %{one_by_one}")
                code.place(at_once)
                for buffer in alike:
                    whole(buffer)
                code.do(f"br label %{after}")
                code.place(one_by_one)
                each(alike)
                code.do(f"br label %{after}")
                code.place(after)

    # Moves

    def _wide_moves(self, buffer: Buffer) -> Iterable[tuple[str, int, str]]:
        """For each instruction: its type, how many registers it moves, and its address."""
        size, first = self._move_size(buffer), self.address(buffer)
        count = size // max(buffer.dtype.itemsize, _REGISTER)
        type = f"<{count} x {_register_type(buffer)}>" if count > 1 else _register_type(buffer)
        for byte in range(0, self.length * buffer.dtype.itemsize, size):
            yield type, count, self._code.integer("add", first, byte)

    def _fetch_one(self, buffer: Buffer, address: str) -> str:
        return self._code.fetch(stored_type(buffer), address, buffer.dtype.itemsize)

    def _load_whole(self, buffer: Buffer) -> None:
        code, spacing = self._code, self._spacings.get(buffer, Spacing.ADJACENT)
        if buffer.per_block or spacing is Spacing.REPEATED:
            self._keep(buffer, [self._fetch_one(buffer, self.address(buffer))] * self.length)
        elif spacing is Spacing.APART:
            self._keep(buffer, [self._fetch_one(buffer, at) for at in self._along_line(buffer)])
        else:
            registers = iter(self._registers[buffer])
            for type, count, address in self._wide_moves(buffer):
                moved = code.fetch(type, address, self._move_size(buffer))
                for part in range(count):
                    take = f"extractelement {type} {moved}, i32 {part}"
                    value = code.let(take) if count > 1 else moved
                    code.write(_register_type(buffer), value, next(registers))

    def _load_each(self, buffers: Sequence[Buffer]) -> None:
        code = self._code
        variables = {
            buffer: [
                code.variable(stored_type(buffer), "zeroinitializer") for _ in range(self.length)
            ]
            for buffer in buffers
        }
        for place, buffer, address in self._each_element(buffers):
            if not (place and self._is_single(buffer)):
                value = self._fetch_one(buffer, address)
                code.write(stored_type(buffer), value, variables[buffer][place])
        for buffer, own in variables.items():
            self._keep(buffer, [code.read(stored_type(buffer), variable) for variable in own])

    def _store_wide(self, buffer: Buffer, registers: list[str]) -> None:
        left = iter(registers)
        for type, count, address in self._wide_moves(buffer):
            moved = "undef" if count > 1 else next(left)
            for part in range(count if count > 1 else 0):
                value = f"{_register_type(buffer)} {next(left)}"
                moved = self._code.let(f"insertelement {type} {moved}, {value}, i32 {part}")
            self._code.put(type, moved, address, self._move_size(buffer))

    # Registers

    def _keep(self, buffer: Buffer, values: list[str]) -> None:
        for variable, packed in zip(
            self._registers[buffer], self._pack(buffer, values), strict=False
        ):
            self._code.write(_register_type(buffer), packed, variable)

    def _pack(self, buffer: Buffer, values: list[str]) -> list[str]:
        code, count, bits = self._code, _per_register(buffer), 8 * buffer.dtype.itemsize
        if count == 1:
            return values
        registers = ["0"] * (len(values) // count)
        for place, value in enumerate(values):
            register, part = divmod(place, count)
            shifted = code.let(f"shl i32 {code.let(f'zext i{bits} {value} to i32')}, {part * bits}")
            registers[register] = code.let(f"or i32 {registers[register]}, {shifted}")
        return registers

    def _unpack(self, buffer: Buffer, place: int) -> str:
        code, count, bits = self._code, _per_register(buffer), 8 * buffer.dtype.itemsize
        register, part = divmod(0 if self._is_single(buffer) else place, count)
        packed = code.read(_register_type(buffer), self._registers[buffer][register])
        if count == 1:
            return packed
        return code.let(f"trunc i32 {code.let(f'lshr i32 {packed}, {part * bits}')} to i{bits}")
