"""Reductions by line: every result of a kernel comes from one read of its tensor.

Threads take tiles. A tile is one band of a tall plane, or several whole small planes, and at most
CHUNK columns wide. The first tile to reach a result writes it. Any later one writes a partial,
and @finish joins those to the result in order.
"""

import ctypes
from collections.abc import Callable

from hoststep._backends.cpu import jit, reductions, strided
from hoststep._backends.cpu.records import CpuRecord, LinesRecord
from hoststep._backends.cpu.reductions import Running, doubles, of_nothing
from hoststep._backends.cpu.sweep import Elements, Steps, Sweep
from hoststep._backends.cpu.targets import Target
from hoststep._backends.llvm_text import Function
from hoststep._backends.row import Record, Row
from hoststep._backends.words import word_fields
from hoststep._ir import BAND, CHUNK, SUM_LANES, Kernel, Value

PARTIAL_ROOM = 1 << 19
"""In doubles, for all rows of a launch."""


class _Progress(ctypes.Structure):
    """Where a tile's sweeps have got to. An address for each result follows."""

    _fields_ = word_fields("columns", "width", "height", "line")


_PROGRESS_WORDS = len(_Progress._fields_)


def _goes_down(reduction: Value) -> bool:
    return bool(reduction.attr == "height")


def record_for(row: Row) -> LinesRecord:
    """Cuts the row into tiles."""
    height, width = row.plane
    record = LinesRecord(planes=row.planes, height=height, width=width)
    if not row.elements:
        return record
    down = sum(map(_goes_down, row.kernel.results.values()))
    lines, columns = row.planes * height, min(width, CHUNK)
    if down and height > BAND:
        record.stretch, record.tile_lines = height, BAND
        record.partials_each = down * columns
    else:
        together = height if down else 1
        record.stretch, record.tile_lines = lines, together * max(1, CHUNK // (together * width))
    record.tiles_across = -(-width // CHUNK)
    record.tiles_down = -(-record.stretch // record.tile_lines)
    record.tiles = lines // record.stretch * record.tiles_down * record.tiles_across
    if record.tiles_across > 1:
        record.partials_each += (len(row.kernel.results) - down) * record.tile_lines
    return record


def _each_double(code: Function, start: str, count: str, visit: Callable[[str, int], str]) -> None:
    """Writes `count` doubles from `start`. `visit` gives them, from an index and a width."""
    in_vectors = code.integer("and", count, -4)
    for first, stop, width in (0, in_vectors, 4), (in_vectors, count, 1):
        with code.loop(first, stop, width) as index:
            new = visit(index, width)
            code.do(
                f"store {doubles(width)} {new}, ptr {code.element('double', start, index)}, align 8"
            )


def _clear(code: Function, reduction: Value, start: str, count: str) -> None:
    _each_double(code, start, count, lambda _, width: of_nothing(reduction, width))


def _join_all(code: Function, reduction: Value, result: str, partial: str, count: str) -> None:
    def joined(index: str, width: int) -> str:
        so_far, term = (
            code.let(f"load {doubles(width)}, ptr {code.element('double', base, index)}, align 8")
            for base in (result, partial)
        )
        return reductions.join(code, reduction, so_far, term, width)

    _each_double(code, result, count, joined)


class _Tile:
    """Where a tile of %row lies. `number` counts from the row's `first_tile`."""

    def __init__(self, code: Function, kernel: Kernel, number: str) -> None:
        self.height, self.width, across, down, lines, stretch = (
            code.get("%row", getattr(LinesRecord, name))
            for name in ("height", "width", "tiles_across", "tiles_down", "tile_lines", "stretch")
        )
        tile = code.integer("add", code.get("%row", LinesRecord.first_tile), number)
        self.column = code.integer("mul", code.integer("urem", tile, across), CHUNK)
        self.columns = code.smaller(code.integer("sub", self.width, self.column), CHUNK)
        strip = code.integer("udiv", tile, across)
        in_stretch = code.integer("mul", code.integer("urem", strip, down), lines)
        stretch_start = code.integer("mul", code.integer("udiv", strip, down), stretch)
        self.line = code.integer("add", stretch_start, in_stretch)
        self.lines = code.smaller(code.integer("sub", stretch, in_stretch), lines)
        plane_start = code.integer("mul", code.integer("udiv", self.line, self.height), self.width)

        self.outputs: list[tuple[Value, str, str, str, str]] = []
        """For each result: its reduction, the tile's part of it, that part's length, the tile's
        partial, and whether the tile needs that."""
        offset = code.integer("mul", number, code.get("%row", CpuRecord.partials_each))
        partial = code.element("double", code.get("%row", CpuRecord.partials, "ptr"), offset)
        for buffer, reduction in kernel.results.items():
            if _goes_down(reduction):
                first, length = code.integer("add", plane_start, self.column), self.columns
                is_later = code.integer("icmp ne", code.integer("urem", self.line, self.height), 0)
            else:
                first, length = self.line, self.lines
                is_later = code.integer("icmp ne", self.column, 0)
            part = code.element("double", _result(code, kernel.buffers.index(buffer)), first)
            self.outputs.append((reduction, part, length, partial, is_later))
            partial = code.element("double", partial, code.choose(is_later, length, 0))


def _result(code: Function, place: int) -> str:
    return code.read("ptr", code.get("%row", Record.addresses, "ptr"), place)


def _sweep(kernel: Kernel, target: Target, steps: Steps) -> Function:
    """Takes the tile's part of each line that starts from %start to %stop. %sums is a _Progress."""
    sweep = Sweep("sweep", kernel, target, steps, kernel.reductions)
    code = sweep.code
    columns, width, height = (
        code.get("%sums", field) for field in (_Progress.columns, _Progress.width, _Progress.height)
    )
    down: list[tuple[Value, str]] = []
    across: list[tuple[Value, str]] = []
    for place, reduction in enumerate(kernel.results.values(), _PROGRESS_WORDS):
        slot = code.element("ptr", "%sums", place)
        (down if _goes_down(reduction) else across).append((reduction, slot))

    def advance(slot: str, count: str | int) -> None:
        code.write("ptr", code.element("double", code.read("ptr", slot), count), slot)

    with sweep.each_run() as (first, stop), code.loop(first, stop, width) as start:
        line = code.get("%sums", _Progress.line)
        tops = [(reduction, code.read("ptr", slot)) for reduction, slot in down]
        with code.when(code.integer("icmp eq", line, 0)):
            for reduction, top in tops:
                _clear(code, reduction, top, columns)
        running = [Running(code, reduction) for reduction, _ in across]

        def visit(lanes: Elements) -> None:
            for each in running:
                each.take(lanes)
            column = code.integer("sub", lanes.index, start)
            for reduction, top in tops:
                reductions.take(code, reduction, code.element("double", top, column), lanes)

        sweep.span(start, code.integer("add", start, columns), SUM_LANES, visit)
        has_lanes = code.integer("icmp sge", columns, SUM_LANES)
        for each, (_, slot) in zip(running, across, strict=True):
            code.write("double", each.total(has_lanes), code.read("ptr", slot))
            advance(slot, 1)
        following = code.integer("add", line, 1)
        ends_plane = code.integer("icmp eq", following, height)
        code.set("%sums", _Progress.line, code.choose(ends_plane, 0, following))
        for _, slot in down:
            advance(slot, code.choose(ends_plane, width, 0))
    return code


def _run_tile(kernel: Kernel) -> Function:
    code = Function(jit.header("void", "tile", "ptr %row, i64 %number, ptr %scratch"))
    tile = _Tile(code, kernel, "%number")
    progress = code.variable(f"[{_PROGRESS_WORDS + len(kernel.results)} x i64]")
    code.set(progress, _Progress.columns, tile.columns)
    code.set(progress, _Progress.width, tile.width)
    code.set(progress, _Progress.height, tile.height)
    code.set(progress, _Progress.line, 0)
    for place, (_, part, _, partial, is_later) in enumerate(tile.outputs, _PROGRESS_WORDS):
        code.write("ptr", code.choose(is_later, partial, part, "ptr"), progress, place)
    at_once = code.integer("udiv", CHUNK, code.smaller(tile.width, CHUNK))  # All can be gathered.
    end = code.integer("add", tile.line, tile.lines)
    with code.loop(tile.line, end, at_once) as line:
        last = code.integer("sub", code.smaller(code.integer("add", line, at_once), end), 1)
        start, last_start = (
            code.integer("add", code.integer("mul", each, tile.width), tile.column)
            for each in (line, last)
        )
        span = start, code.integer("add", last_start, tile.columns)
        strided.call_sweep(code, "@sweep", "%row", span, progress, "%scratch")
    return code


def _finish(kernel: Kernel) -> Function:
    code = Function(jit.header("void", "finish", "ptr %row"))
    with code.when(code.integer("icmp eq", code.get("%row", LinesRecord.tiles), 0)):
        for buffer, reduction in kernel.results.items():
            kept = LinesRecord.width if _goes_down(reduction) else LinesRecord.height
            count = code.integer(
                "mul", code.get("%row", LinesRecord.planes), code.get("%row", kept)
            )
            _clear(code, reduction, _result(code, kernel.buffers.index(buffer)), count)
    first, end = code.get("%row", LinesRecord.first_tile), code.get("%row", LinesRecord.end_tile)
    with (
        code.when(code.integer("icmp ne", code.get("%row", CpuRecord.partials_each), 0)),
        code.loop(0, code.integer("sub", end, first)) as number,
    ):
        for reduction, part, length, partial, is_later in _Tile(code, kernel, number).outputs:
            with code.when(is_later):
                _join_all(code, reduction, part, partial, length)
    return code


def functions(kernel: Kernel, target: Target, steps: Steps) -> list[Function]:
    return [_sweep(kernel, target, steps), _run_tile(kernel), _finish(kernel)]
