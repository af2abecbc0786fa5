"""Walks buffers that are not plain arrays.

Where their lines are contiguous or constant, a sweep goes through them in place, line by line.
Any others are gathered into a thread's small scratch area, and scattered back.
"""

import ctypes
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.records import CpuRecord
from hoststep._backends.cpu.targets import CACHE_LINE, Target
from hoststep._backends.llvm_text import Function, module
from hoststep._backends.row import Record
from hoststep._backends.strides import Strides
from hoststep._backends.words import Words, word_fields
from hoststep._ir import CHUNK, Kernel

_PICKS_AHEAD = 16
_BYTES_AHEAD = 512
_PIECE_BYTES = 32


class _Head(ctypes.Structure):
    """A description's first words. At least two sizes follow, then an entry for each buffer."""

    _fields_ = word_fields("gather", "scatter", "dimensions", "buffers")


class _Entry(ctypes.Structure):
    """The buffer's strides follow. A plain array's item size is given as zero."""

    _fields_ = word_fields("item_size", "written", "picks")


_HEAD_WORDS, _ENTRY_WORDS = len(_Head._fields_), len(_Entry._fields_)


def padded(strides: Strides, numbers: Sequence[int]) -> tuple[int, ...]:
    """Sizes or strides, of at least two dimensions. The one that is picked from stays last."""
    padding = (1,) * (len(strides.sizes) < 2)
    return (*padding, *numbers) if strides.picks else (*numbers, *padding)


def describe(kernel: Kernel, strides: Strides, target: Target | None) -> Words:
    """With a `target`, for gathering and scattering."""
    sizes = padded(strides, strides.sizes)
    transfers = _compiled(target) if target else {}
    words = array(
        "Q", bytes(_Head(dimensions=len(sizes), buffers=len(kernel.buffers), **transfers))
    )
    words.extend(sizes)
    picks = strides.picks or [0] * len(kernel.buffers)
    for buffer, steps, pick in zip(kernel.buffers, strides.of_buffers, picks, strict=True):
        item_size = buffer.dtype.itemsize if steps and buffer in kernel.walked else 0
        entry = _Entry(item_size=item_size, written=buffer in kernel.stores, picks=pick)
        words.frombytes(bytes(entry))
        words.extend(padded(strides, steps or strides.sizes))
    return words


def scratch_bytes(buffers: int) -> int:
    """A thread's need: a line for each buffer's address, and an area of doubles for each."""
    return buffers * (CACHE_LINE + 8 * CHUNK)


def call_sweep(
    code: Function,
    sweep: str,
    row: str,
    span: tuple[str, str],
    sums: str,
    scratch: str,
    carry: str = "null",
    stores: str = "false",
) -> None:
    """Calls `sweep` on a `span` of at most CHUNK elements, gathering and scattering if need be."""
    addresses, scalars, strides = (
        code.get(row, field, "ptr")
        for field in (Record.addresses, Record.scalars, CpuRecord.strides)
    )
    limits = f"i64 {span[0]}, i64 {span[1]}"
    transfer = f"(ptr {strides}, ptr {addresses}, ptr {scratch}, {limits})"
    with code.when(gathers := code.integer("icmp ne", code.get(row, CpuRecord.gathers), 0)):
        code.do(f"call void {code.get(strides, _Head.gather, 'ptr')}{transfer}")
    ordinal, first_index = (
        code.let(f"trunc i64 {code.get(row, field)} to i32")
        for field in (Record.ordinal, Record.first_index)
    )
    code.do(
        f"call void {sweep}(ptr {code.choose(gathers, scratch, addresses, 'ptr')}, {limits}, "
        f"ptr {scalars}, ptr {sums}, i32 {ordinal}, i32 {first_index}, ptr {carry}, ptr {strides})"
    )
    with code.when(code.both(gathers, stores)):
        code.do(f"call void {code.get(strides, _Head.scatter, 'ptr')}{transfer}")


class Walker:
    """Finds the elements of one buffer of the description %strides, which starts at `base`."""

    def __init__(self, code: Function, place: str | int, base: str) -> None:
        self._code, self._base = code, base
        self._dimensions = code.get("%strides", _Head.dimensions)
        entries = code.element(
            "i64", "%strides", code.integer("add", self._dimensions, _HEAD_WORDS)
        )
        entry_words = code.integer("add", self._dimensions, _ENTRY_WORDS)
        self.entry = code.element("i64", entries, code.integer("mul", place, entry_words))
        self.item_size = code.get(self.entry, _Entry.item_size)
        self._picks = code.get(self.entry, _Entry.picks, "ptr")
        self._strides = code.element("i64", self.entry, _ENTRY_WORDS)
        self.stride = code.read("i64", self._strides)
        self._steps = {dimension: self._step(dimension) for dimension in (0, 1)}
        self._plane = code.variable("ptr")

    def _step(self, dimension: str | int) -> str:
        code = self._code
        return code.integer("mul", code.read("i64", self._strides, dimension), self.item_size)

    def _is_picked(self, dimension: str | int) -> str:
        code = self._code
        slowest = code.integer("icmp eq", code.integer("add", dimension, 1), self._dimensions)
        return code.both(slowest, code.let(f"icmp ne ptr {self._picks}, null"))

    def _advance(self, address: str, dimension: str | int, index: str) -> str:
        code = self._code
        if dimension != 0:
            looked_up = code.variable("i64", index)
            with code.when(self._is_picked(dimension)):
                code.write("i64", code.read("i64", self._picks, index), looked_up)
            index = code.read("i64", looked_up)
        step = self._steps[dimension] if isinstance(dimension, int) else self._step(dimension)
        return code.element("i8", address, code.integer("mul", index, step))

    def rewind(self) -> None:
        self._code.write("ptr", self._base, self._plane)

    def move_plane(self, dimension: str, index: str) -> None:
        code = self._code
        code.write(
            "ptr", self._advance(code.read("ptr", self._plane), dimension, index), self._plane
        )

    def address(self, line: str, column: str) -> str:
        start = self._advance(self._code.read("ptr", self._plane), 1, line)
        return self._advance(start, 0, column)

    def look_ahead(self, line: str, height: str, width: str) -> None:
        """Picked lines lie anywhere, so the hardware cannot foresee them."""
        code = self._code
        with code.when(self._is_picked(1)):
            last = code.integer("sub", height, 1)
            later = code.smaller(code.integer("add", line, _PICKS_AHEAD), last)
            ahead = self._advance(code.read("ptr", self._plane), 1, later)
            length = code.smaller(code.integer("mul", width, self.item_size), _BYTES_AHEAD)
            with code.loop(0, length, CACHE_LINE) as byte:
                code.prefetch(code.element("i8", ahead, byte))


@contextmanager
def each_run(
    code: Function, walkers: Sequence[Walker], looks_ahead: bool = True
) -> Iterator[tuple[str, str, list[str]]]:
    """Loops over %start to %stop, cut where a line of the fastest dimension ends.

    Yields a run's first element, its length, and where that element is in each buffer.
    """
    sizes = code.element("i64", "%strides", _HEAD_WORDS)
    width, height = code.read("i64", sizes), code.read("i64", sizes, 1)
    cursor = code.variable("i64", "%start")
    with code.forever() as done:  # A turn for each plane of the two fastest dimensions.
        position = code.read("i64", cursor)
        code.leave_unless(code.integer("icmp slt", position, "%stop"), done)
        column = code.variable("i64", code.integer("urem", position, width))
        lines = code.integer("udiv", position, width)
        rest = code.variable("i64", code.integer("udiv", lines, height))
        for walker in walkers:
            walker.rewind()
        with code.loop(2, code.get("%strides", _Head.dimensions)) as dimension:
            size, undivided = code.read("i64", sizes, dimension), code.read("i64", rest)
            index = code.integer("urem", undivided, size)
            code.write("i64", code.integer("udiv", undivided, size), rest)
            for walker in walkers:
                walker.move_plane(dimension, index)
        with code.loop(code.integer("urem", lines, height), height) as line:
            position, first = code.read("i64", cursor), code.read("i64", column)
            code.leave_unless(code.integer("icmp slt", position, "%stop"), done)
            for walker in walkers if looks_ahead else ():
                walker.look_ahead(line, height, width)
            run = code.smaller(
                code.integer("sub", width, first), code.integer("sub", "%stop", position)
            )
            yield position, run, [walker.address(line, first) for walker in walkers]
            code.increase(cursor, run)
            code.write("i64", 0, column)


def _move(code: Function, type: str, source: str, destination: str) -> None:
    moved = code.let(f"load {type}, ptr {source}, align 1")
    code.do(f"store {type} {moved}, ptr {destination}, align 1")


def _copy_run(code: Function, item_size: str, run: str, ends: list[tuple[str, str]]) -> None:
    """Copies `run` items. Each end, source first, is an address and a stride in items."""
    (source, source_stride), (destination, destination_stride) = ends
    in_pieces = code.integer("and", code.integer("mul", run, item_size), -_PIECE_BYTES)
    adjacent = code.both(*(code.integer("icmp eq", stride, 1) for _, stride in ends))
    done = code.variable("i64", 0)
    with code.when(adjacent):
        with code.loop(0, in_pieces, _PIECE_BYTES) as byte:
            _move(
                code,
                f"<{_PIECE_BYTES} x i8>",
                *(code.element("i8", base, byte) for base, _ in ends),
            )
        code.write("i64", in_pieces, done)
    repeated = code.both(
        code.integer("icmp eq", source_stride, 0), code.integer("icmp eq", destination_stride, 1)
    )
    for size in (1, 2, 4, 8):
        type, line = f"i{8 * size}", f"<{_PIECE_BYTES // size} x i{8 * size}>"
        with code.when(code.integer("icmp eq", item_size, size)):
            with code.when(repeated):
                item = code.let(f"load {type}, ptr {source}, align 1")
                first = code.let(f"insertelement {line} poison, {type} {item}, i32 0")
                everywhere = f"<{_PIECE_BYTES // size} x i32> zeroinitializer"
                filled = code.let(f"shufflevector {line} {first}, {line} poison, {everywhere}")
                with code.loop(0, in_pieces, _PIECE_BYTES) as byte:
                    place = code.element("i8", destination, byte)
                    code.do(f"store {line} {filled}, ptr {place}, align 1")
                code.write("i64", in_pieces, done)
            with code.loop(code.integer("udiv", code.read("i64", done), size), run) as item:
                places = (code.element(type, b, code.integer("mul", item, s)) for b, s in ends)
                _move(code, type, *places)


def _transfer_function(gather: bool) -> Function:
    name = "gather" if gather else "scatter"
    parameters = "ptr %strides, ptr %addresses, ptr %scratch, i64 %start, i64 %stop"
    code = Function(jit.header("void", name, parameters))
    buffers = code.get("%strides", _Head.buffers)
    areas = code.element(f"[{CACHE_LINE} x i8]", "%scratch", buffers)
    with code.loop(0, buffers) as buffer:
        tensor = code.read("ptr", "%addresses", buffer)
        walker = Walker(code, buffer, tensor)
        item_size = walker.item_size
        wanted = code.integer("icmp ne", item_size, 0)
        if gather:
            code.write("ptr", tensor, "%scratch", buffer)
        else:
            written = code.integer("icmp ne", code.get(walker.entry, _Entry.written), 0)
            wanted = code.both(wanted, written)
        with code.when(wanted):
            # Biased, so that the sweep finds element `start` at the beginning of the area.
            bias = code.integer("sub", 0, code.integer("mul", "%start", item_size))
            staged = code.element("i8", code.element(f"[{CHUNK} x double]", areas, buffer), bias)
            code.write("ptr", staged, "%scratch", buffer)
            with each_run(code, [walker], looks_ahead=gather) as (position, run, (in_tensor,)):
                in_scratch = code.element("i8", staged, code.integer("mul", position, item_size))
                ends = [(in_tensor, walker.stride), (in_scratch, "1")]
                _copy_run(code, item_size, run, ends if gather else ends[::-1])
    return code


def source() -> str:
    """@gather fills the scratch area, which starts with the addresses to give to the sweep.

    @scatter copies the written buffers back.
    """
    return module(*map(_transfer_function, (True, False)))


@cache
def _compiled(target: Target) -> dict[str, int]:
    return jit.load(source(), target)
