"""Runs a pass over buffers that are not plain arrays, through a thread's small scratch area."""

from array import array
from enum import auto
from functools import cache

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import CACHE_LINE, Target
from hoststep._backends.llvm_text import Fields, Function, module
from hoststep._backends.strides import Strides
from hoststep._backends.words import Words
from hoststep._ir import Kernel

AREA_ELEMENTS = 8192
"""The most that one transfer takes."""
_PICKS_AHEAD = 8
_BYTES_AHEAD = 512


class Head(Fields):
    """A description's first words. At least two sizes follow, then an entry for each buffer."""

    GATHER = auto()
    SCATTER = auto()
    DIMENSIONS = auto()
    BUFFERS = auto()


class _Entry(Fields):
    """The buffer's strides follow."""

    ITEM_SIZE = auto()
    """Zero for a plain array."""
    WRITTEN = auto()
    PICKS = auto()


def describe(kernel: Kernel, strides: Strides, target: Target) -> Words:
    transfers, padding = _compiled(target), (1,) * (len(strides.sizes) < 2)
    sizes = (*padding, *strides.sizes) if strides.picks else (*strides.sizes, *padding)
    words = [transfers["gather"], transfers["scatter"], len(sizes), len(kernel.buffers), *sizes]
    picks = strides.picks or [0] * len(kernel.buffers)
    for buffer, steps, pick in zip(kernel.buffers, strides.of_buffers, picks, strict=True):
        words += [buffer.dtype.itemsize if steps else 0, buffer in kernel.stores, pick]
        steps = steps or strides.sizes
        words += (*padding, *steps) if strides.picks else (*steps, *padding)
    return array("Q", words)


def scratch_bytes(buffers: int) -> int:
    """A thread's need: a line for each buffer's address, and an area of doubles for each."""
    return buffers * (CACHE_LINE + 8 * AREA_ELEMENTS)


def _move(code: Function, type: str, source: str, destination: str) -> None:
    moved = code.let(f"load {type}, ptr {source}, align 1")
    code.do(f"store {type} {moved}, ptr {destination}, align 1")


def _copy_run(code: Function, item_size: str, run: str, ends: list[tuple[str, str]]) -> None:
    """Copies `run` items. Each end, source first, is an address and a stride in items."""
    (source, source_stride), (destination, destination_stride) = ends
    in_lines = code.integer("and", code.integer("mul", run, item_size), -CACHE_LINE)
    adjacent = code.both(*(code.integer("icmp eq", stride, 1) for _, stride in ends))
    done = code.variable("i64", 0)
    with code.when(adjacent):
        with code.loop(0, in_lines, CACHE_LINE) as byte:
            _move(
                code, f"<{CACHE_LINE} x i8>", *(code.element("i8", base, byte) for base, _ in ends)
            )
        code.write("i64", in_lines, done)
    repeated = code.both(
        code.integer("icmp eq", source_stride, 0), code.integer("icmp eq", destination_stride, 1)
    )
    for size in (1, 2, 4, 8):
        type, line = f"i{8 * size}", f"<{CACHE_LINE // size} x i{8 * size}>"
        with code.when(code.integer("icmp eq", item_size, size)):
            with code.when(repeated):
                item = code.let(f"load {type}, ptr {source}, align 1")
                first = code.let(f"insertelement {line} poison, {type} {item}, i32 0")
                everywhere = f"<{CACHE_LINE // size} x i32> zeroinitializer"
                filled = code.let(f"shufflevector {line} {first}, {line} poison, {everywhere}")
                with code.loop(0, in_lines, CACHE_LINE) as byte:
                    place = code.element("i8", destination, byte)
                    code.do(f"store {line} {filled}, ptr {place}, align 1")
                code.write("i64", in_lines, done)
            with code.loop(code.integer("udiv", code.read("i64", done), size), run) as item:
                places = (code.element(type, b, code.integer("mul", item, s)) for b, s in ends)
                _move(code, type, *places)


def _transfer(code: Function, entry: str, tensor: str, staged: str, gather: bool) -> None:
    dimensions = code.read("i64", "%description", Head.DIMENSIONS)
    sizes, strides = (
        code.element("i64", "%description", len(Head)),
        code.element("i64", entry, len(_Entry)),
    )
    item_size, picks = (
        code.read("i64", entry, _Entry.ITEM_SIZE),
        code.read("ptr", entry, _Entry.PICKS),
    )

    def picked(dimension: str | int) -> str:
        slowest = code.integer("icmp eq", code.integer("add", dimension, 1), dimensions)
        return code.both(slowest, code.let(f"icmp ne ptr {picks}, null"))

    def advance(base: str, dimension: str | int, index: str) -> str:
        looked_up = code.variable("i64", index)
        with code.when(picked(dimension)):
            code.write("i64", code.read("i64", picks, index), looked_up)
        step = code.integer("mul", code.read("i64", strides, dimension), item_size)
        return code.element("i8", base, code.integer("mul", code.read("i64", looked_up), step))

    width, height = code.read("i64", sizes), code.read("i64", sizes, 1)
    cursor = code.variable("i64", "%start")
    with code.forever() as done:  # A turn for each plane of the two fastest dimensions.
        position = code.read("i64", cursor)
        code.leave_unless(code.integer("icmp slt", position, "%stop"), done)
        column = code.variable("i64", code.integer("urem", position, width))
        lines = code.integer("udiv", position, width)
        rest = code.variable("i64", code.integer("udiv", lines, height))
        plane = code.variable("ptr", tensor)
        with code.loop(2, dimensions) as dimension:
            size, undivided = code.read("i64", sizes, dimension), code.read("i64", rest)
            index = code.integer("urem", undivided, size)
            code.write("ptr", advance(code.read("ptr", plane), dimension, index), plane)
            code.write("i64", code.integer("udiv", undivided, size), rest)
        with code.loop(code.integer("urem", lines, height), height) as line:
            position, first = code.read("i64", cursor), code.read("i64", column)
            code.leave_unless(code.integer("icmp slt", position, "%stop"), done)
            if gather:  # Picked lines lie anywhere, so the hardware cannot foresee them.
                with code.when(picked(1)):
                    later = code.smaller(
                        code.integer("add", line, _PICKS_AHEAD), code.integer("sub", height, 1)
                    )
                    ahead = advance(code.read("ptr", plane), 1, later)
                    length = code.smaller(code.integer("mul", width, item_size), _BYTES_AHEAD)
                    with code.loop(0, length, CACHE_LINE) as byte:
                        code.prefetch(code.element("i8", ahead, byte))
            run = code.smaller(
                code.integer("sub", width, first), code.integer("sub", "%stop", position)
            )
            in_tensor = advance(advance(code.read("ptr", plane), 1, line), 0, first)
            in_scratch = code.element("i8", staged, code.integer("mul", position, item_size))
            ends = [(in_tensor, code.read("i64", strides)), (in_scratch, "1")]
            _copy_run(code, item_size, run, ends if gather else ends[::-1])
            code.increase(cursor, run)
            code.write("i64", 0, column)


def _transfer_function(gather: bool) -> Function:
    name = "gather" if gather else "scatter"
    parameters = "ptr %description, ptr %addresses, ptr %scratch, i64 %start, i64 %stop"
    code = Function(jit.header("void", name, parameters))
    dimensions, buffers = (
        code.read("i64", "%description", f) for f in (Head.DIMENSIONS, Head.BUFFERS)
    )
    entries = code.element("i64", "%description", code.integer("add", dimensions, len(Head)))
    entry_words = code.integer("add", dimensions, len(_Entry))
    areas = code.element(f"[{CACHE_LINE} x i8]", "%scratch", buffers)
    with code.loop(0, buffers) as buffer:
        entry = code.element("i64", entries, code.integer("mul", buffer, entry_words))
        item_size, tensor = code.read("i64", entry), code.read("ptr", "%addresses", buffer)
        wanted = code.integer("icmp ne", item_size, 0)
        if gather:
            code.write("ptr", tensor, "%scratch", buffer)
        else:
            wanted = code.both(
                wanted, code.integer("icmp ne", code.read("i64", entry, _Entry.WRITTEN), 0)
            )
        with code.when(wanted):
            # Biased, so that the pass finds element `start` at the beginning of the area.
            bias = code.integer("sub", 0, code.integer("mul", "%start", item_size))
            area = code.element(f"[{AREA_ELEMENTS} x double]", areas, buffer)
            staged = code.element("i8", area, bias)
            code.write("ptr", staged, "%scratch", buffer)
            _transfer(code, entry, tensor, staged, gather)
    return code


def source() -> str:
    """@gather fills the scratch area, which starts with the addresses to give to the pass.

    @scatter copies the written buffers back.
    """
    return module(*map(_transfer_function, (True, False)))


@cache
def _compiled(target: Target) -> dict[str, int]:
    return jit.load(source(), target)
