"""The native entry point: works out rows' scalars, and deals their chunks out to threads.

Each thread starts on its own share, so that it meets the same memory at every step, then helps
the others. A chunk's sums go to a fixed place, so no result depends on who ran it.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from hoststep._backends.cpu import carrying, jit, strided
from hoststep._backends.cpu.float_mode import ieee_mode
from hoststep._backends.cpu.records import CpuRecord, LinesRecord, Route, Shop
from hoststep._backends.cpu.targets import CACHE_LINE, Target
from hoststep._backends.llvm_text import Function, module
from hoststep._backends.row import Record, Work
from hoststep._backends.words import word_fields
from hoststep._ir import BLOCK, CHUNK

PASS_OVER_OTHERS = 2 * Work.IN_A_ROW
"""A bit of `work`: the rows of other back ends have been seen to."""
CURSOR_WORDS = 16  # Threads' cursors are two cache lines apart.

_WORTH_THREADS = 2 * CHUNK
"""Below this many elements, waking a thread costs more than it saves."""
_WORTH_AWAKE_THREADS = CHUNK // 2
_CACHED_ELEMENTS = 1 << 16
"""Small tensors take their two sweeps in runs of this many elements a thread, to stay in cache."""


class _Phase(ctypes.Structure):
    """One sweep over those of some rows that take certain routes."""

    _fields_ = word_fields(
        "shop",
        "rows",
        "row_count",
        "chunks",
        "chunk_length",
        "is_second",
        "threads",
        "worth_threads",
        "first_row",  # This and the next two are only prefetched.
        "first_addresses",
        "first_scalars",
    )


def _function(name: str, parameters: str, result: str = "internal void") -> Function:
    return Function(jit.header(result, name, parameters))


def _length(code: Function, row: str) -> str:
    return code.integer("sub", code.get(row, Record.stop), code.get(row, Record.start))


def _has(code: Function, record: str, field: Any) -> str:
    return code.integer("icmp ne", code.get(record, field), 0)


def _any_of(code: Function, bits: str, wanted: str | int) -> str:
    return code.integer("icmp ne", code.integer("and", bits, wanted), 0)


def _takes(code: Function, row: str, routes: str | int) -> str:
    return _any_of(code, code.get(row, Record.route), routes)


@contextmanager
def _each_row(code: Function) -> Iterator[tuple[str, str]]:
    with code.loop(0, "%count") as index:
        yield index, code.read("ptr", "%rows", index)


def _find_row(code: Function, chunk: str, current: str) -> str:
    """The last row that starts at or before `chunk`. `current` is not beyond it, and moves to it.

    It gallops, since the row is usually the same one or the next.
    """
    rows, count = code.get("%phase", _Phase.rows, "ptr"), code.get("%phase", _Phase.row_count)
    leap = code.variable("i64", 1)
    with code.forever() as found:
        here, distance = code.read("i64", current), code.read("i64", leap)
        there = code.smaller(code.integer("add", here, distance), code.integer("sub", count, 1))
        first = code.get(code.read("ptr", rows, there), Record.first_chunk)
        reached = code.both(
            code.integer("icmp sle", first, chunk), code.integer("icmp sgt", there, here)
        )
        code.leave_unless(code.either(reached, code.integer("icmp sgt", distance, 1)), found)
        code.write("i64", code.choose(reached, there, here), current)
        code.write("i64", code.choose(reached, code.integer("shl", distance, 1), 1), leap)
    return code.read("ptr", rows, code.read("i64", current))


def _run_chunk(code: Function, row: str, chunk: str, in_row: str, scratch: str) -> None:
    def pointer(field: Any) -> str:
        return code.get(row, field, "ptr")

    length = code.get("%phase", _Phase.chunk_length)
    start = code.integer("add", code.get(row, Record.start), code.integer("mul", in_row, length))
    stop = code.smaller(code.integer("add", start, length), code.get(row, Record.stop))
    offset = code.integer("mul", in_row, code.get(row, CpuRecord.partials_each))
    sweep = code.variable("ptr", pointer(CpuRecord.first_sweep))
    sums = code.variable("ptr", code.element("double", pointer(CpuRecord.partials), offset))
    with code.when(is_second := _has(code, "%phase", _Phase.is_second)):
        code.write("ptr", pointer(CpuRecord.second_sweep), sweep)
        code.write("ptr", pointer(CpuRecord.totals), sums)
    carries = code.get(code.get("%phase", _Phase.shop, "ptr"), Shop.carry, "ptr")
    carry = code.element(f"[{CHUNK} x double]", carries, chunk)
    stores = code.either(is_second, _has(code, row, CpuRecord.first_stores))
    sweep, sums = code.read("ptr", sweep), code.read("ptr", sums)
    strided.call_sweep(code, sweep, row, (start, stop), sums, scratch, carry, stores)


def _cursor(code: Function, thread: str) -> str:
    cursors = code.get(code.get("%phase", _Phase.shop, "ptr"), Shop.cursors, "ptr")
    return code.element(f"[{CURSOR_WORDS} x i64]", cursors, thread)


def _work(target: Target) -> Function:
    """One thread's part of a phase. It finishes the phase even if no other thread turns up."""
    code = _function("work", "ptr %phase, i64 %thread")
    # Another thread has just written all this. Asked for together, it comes in the time of one.
    for field, lines in (
        (_Phase.first_row, 3),
        (_Phase.first_addresses, 2),
        (_Phase.first_scalars, 2),
    ):
        warm = code.get("%phase", field, "ptr")
        for line in range(lines):
            code.prefetch(code.element("i8", warm, line * CACHE_LINE))
    shop = code.get("%phase", _Phase.shop, "ptr")
    threads, chunks = code.get("%phase", _Phase.threads), code.get("%phase", _Phase.chunks)
    offset = code.integer("mul", "%thread", code.get(shop, Shop.scratch_per_thread))
    scratch = code.element("i8", code.get(shop, Shop.scratch, "ptr"), offset)
    with ieee_mode(code, target), code.loop(0, threads) as turn:
        owner = code.integer("urem", code.integer("add", "%thread", turn), threads)
        low, high = (
            code.integer("udiv", code.integer("mul", chunks, n), threads)
            for n in (owner, code.integer("add", owner, 1))
        )
        current = code.variable("i64", 0)
        with code.forever() as exhausted:
            taken = code.let(f"atomicrmw add ptr {_cursor(code, owner)}, i64 1 monotonic")
            chunk = code.integer("add", low, taken)
            code.leave_unless(code.integer("icmp slt", chunk, high), exhausted)
            row = _find_row(code, chunk, current)
            in_row = code.integer("sub", chunk, code.get(row, Record.first_chunk))
            with code.when(by_line := _takes(code, row, Route.BY_LINE)):
                tile = code.get(row, CpuRecord.first_sweep, "ptr")
                code.do(f"call void {tile}(ptr {row}, i64 {in_row}, ptr {scratch})")
            with code.when(code.let(f"xor i1 {by_line}, true")):
                _run_chunk(code, row, chunk, in_row, scratch)
    return code


def _fork_gomp(code: Function, fork: str, helper: str, threads: str) -> Function:
    """GOMP_parallel, with omp_get_thread_num as the helper."""
    code.do(f"call void {fork}(ptr @team_member, ptr %phase, i32 {threads}, i32 0)")
    member = _function("team_member", "ptr %phase")
    shop = member.get("%phase", _Phase.shop, "ptr")
    number = member.let(f"call i32 {member.get(shop, Shop.fork_helper, 'ptr')}()")
    member.do(f"call void @work(ptr %phase, i64 {member.let(f'zext i32 {number} to i64')})")
    return member


def _fork_kmp(code: Function, fork: str, helper: str, threads: str) -> Function:
    """__kmpc_fork_call. The helper is a pair: __kmpc_global_thread_num, __kmpc_push_num_threads."""
    code.declarations |= {
        '@unknown = private constant [23 x i8] c";unknown;unknown;0;0;;\\00"',
        "@site = private constant {i32, i32, i32, i32, ptr} "
        "{i32 0, i32 2, i32 0, i32 22, ptr @unknown}",
    }
    caller = code.let(f"call i32 {code.read('ptr', helper)}(ptr @site)")
    code.do(f"call void {code.read('ptr', helper, 1)}(ptr @site, i32 {caller}, i32 {threads})")
    arguments = "ptr @site, i32 1, ptr @team_member, ptr %phase"
    code.do(f"call void (ptr, i32, ptr, ...) {fork}({arguments})")
    member = _function("team_member", "ptr %global_number, ptr %number, ptr %phase")
    number = member.let(f"zext i32 {member.read('i32', '%number')} to i64")
    member.do(f"call void @work(ptr %phase, i64 {number})")
    return member


_FORKS = {"gomp": _fork_gomp, "kmp": _fork_kmp}


def _deal_chunks(code: Function, threads: str) -> None:
    # With no sum to keep the same, a short phase is cut finer, so that every thread has a part.
    blocks = code.divide_up(
        code.integer("add", "%elements", 1), code.integer("mul", threads, BLOCK)
    )
    finer = code.smaller(code.integer("mul", blocks, BLOCK), CHUNK)
    length = code.choose(code.integer("icmp eq", "%routes", Route.STORING), finer, CHUNK)
    chunks = code.variable("i64", 0)
    with _each_row(code) as (_, row):
        code.set(row, Record.first_chunk, code.read("i64", chunks))
        with code.when(_takes(code, row, code.integer("and", "%routes", ~Route.BY_LINE))):
            code.increase(chunks, code.divide_up(_length(code, row), length))
        with code.when(_takes(code, row, code.integer("and", "%routes", Route.BY_LINE))):
            end, first = code.get(row, LinesRecord.end_tile), code.get(row, LinesRecord.first_tile)
            code.increase(chunks, code.integer("sub", end, first))
    code.set("%phase", _Phase.chunks, code.read("i64", chunks))
    code.set("%phase", _Phase.chunk_length, length)


def _run_phase(route: str) -> list[Function]:
    """Sweeps those of `rows`, at least one, that take `routes`, and finishes their reductions."""
    parameters = "ptr %phase, ptr %rows, i64 %count, i64 %routes, i64 %elements, i64 %is_second"
    code = _function("run_phase", parameters)
    shop, leader = code.get("%phase", _Phase.shop, "ptr"), code.read("ptr", "%rows")
    worth = code.integer("icmp sge", "%elements", code.get("%phase", _Phase.worth_threads))
    threads = code.choose(worth, code.get(shop, Shop.threads), 1)
    code.set("%phase", _Phase.rows, "%rows", "ptr")
    code.set("%phase", _Phase.row_count, "%count")
    code.set("%phase", _Phase.is_second, "%is_second")
    code.set("%phase", _Phase.threads, threads)
    code.set("%phase", _Phase.first_row, leader, "ptr")
    code.set("%phase", _Phase.first_addresses, code.get(leader, Record.addresses))
    code.set("%phase", _Phase.first_scalars, code.get(leader, Record.scalars))
    _deal_chunks(code, threads)
    with code.loop(0, threads) as thread:
        code.write("i64", 0, _cursor(code, thread))
    with code.when(code.integer("icmp sgt", threads, 1)):
        fork, helper = code.get(shop, Shop.fork, "ptr"), code.get(shop, Shop.fork_helper, "ptr")
        member = _FORKS[route](code, fork, helper, code.let(f"trunc i64 {threads} to i32"))
    with code.when(code.integer("icmp sle", threads, 1)):
        code.do("call void @work(ptr %phase, i64 0)")
    is_first = code.integer("icmp eq", "%is_second", 0)
    reducing = code.choose(is_first, code.integer("and", "%routes", ~Route.STORING), 0)
    with (
        code.when(code.integer("icmp ne", reducing, 0)),
        _each_row(code) as (_, row),
        code.when(_takes(code, row, reducing)),
    ):
        code.do(f"call void {code.get(row, CpuRecord.finish, 'ptr')}(ptr {row})")
    return [code, member]


def _call_phase(
    code: Function,
    phase: str,
    rows: tuple[str | int, str],
    routes: str | int,
    elements: str,
    is_second: bool = False,
) -> None:
    first, end = rows
    listed, count = code.element("ptr", "%rows", first), code.integer("sub", end, first)
    code.do(
        f"call void @run_phase(ptr {phase}, ptr {listed}, i64 {count}, i64 {routes}, "
        f"i64 {code.read('i64', elements)}, i64 {is_second:d})"
    )


def _sweep_twice(code: Function, phase: str) -> None:
    """Takes as many rows at a time as stay in the cache between their sweeps."""
    cached = code.integer("mul", code.get("%shop", Shop.threads), _CACHED_ELEMENTS)
    end = code.variable("i64", 0)
    with code.forever() as all_done:
        first = code.read("i64", end)
        code.leave_unless(code.integer("icmp slt", first, "%count"), all_done)
        elements, chunks = code.variable("i64", 0), code.variable("i64", 0)
        with code.forever() as full:
            index = code.read("i64", end)
            code.leave_unless(code.integer("icmp slt", index, "%count"), full)
            row = code.read("ptr", "%rows", index)
            with code.when(_takes(code, row, Route.TWICE)):
                length, so_far = _length(code, row), code.read("i64", elements)
                code.increase(chunks, code.divide_up(length, CHUNK))
                fits = code.both(
                    code.integer("icmp sle", code.integer("add", so_far, length), cached),
                    code.integer("icmp sle", code.read("i64", chunks), carrying.MOST_CHUNKS),
                )
                code.leave_unless(code.either(fits, code.integer("icmp eq", so_far, 0)), full)
                code.increase(elements, length)
            code.increase(end)
        for is_second in False, True:
            rows = first, code.read("i64", end)
            _call_phase(code, phase, rows, Route.TWICE, elements, is_second)


def _sweep_lines(code: Function, phase: str) -> None:
    """Takes as many tiles at a time as there is room for partials, be it part of a row."""
    next_row, next_tile = code.variable("i64", 0), code.variable("i64", 0)
    with code.forever() as all_done:
        first = code.read("i64", next_row)
        code.leave_unless(code.integer("icmp slt", first, "%count"), all_done)
        end, elements, used = (code.variable("i64", start) for start in (first, 0, 0))
        with code.forever() as full:
            code.leave_unless(code.integer("icmp slt", code.read("i64", end), "%count"), full)
            row = code.read("ptr", "%rows", code.increase(end))
            with code.when(_takes(code, row, Route.BY_LINE)):
                each, tiles = (
                    code.get(row, CpuRecord.partials_each),
                    code.get(row, LinesRecord.tiles),
                )
                first_tile, end_tile = code.read("i64", next_tile), code.variable("i64", tiles)
                with code.when(code.integer("icmp ne", each, 0)):
                    free = code.integer(
                        "sub", code.get("%shop", Shop.partial_room), code.read("i64", used)
                    )
                    most = code.integer("add", first_tile, code.integer("udiv", free, each))
                    code.write("i64", code.smaller(most, tiles), end_tile)
                end_tile = code.read("i64", end_tile)
                size = code.integer("mul", code.integer("sub", end_tile, first_tile), each)
                room = code.get("%shop", Shop.partials, "ptr")
                place = code.element("double", room, code.increase(used, size))
                code.set(row, CpuRecord.partials, place, "ptr")
                code.set(row, LinesRecord.first_tile, first_tile)
                code.set(row, LinesRecord.end_tile, end_tile)
                code.increase(elements, _length(code, row))
                is_whole = code.integer("icmp eq", end_tile, tiles)
                code.write("i64", code.choose(is_whole, 0, end_tile), next_tile)
                code.leave_unless(is_whole, full)
            code.increase(next_row)
        _call_phase(code, phase, (first, code.read("i64", end)), Route.BY_LINE, elements)


def _run_kernels(code: Function, status: str) -> None:
    """Runs none while another back end has rows to queue, but sets `status` to say which."""
    once = Route.STORING | Route.REDUCING
    backends, routes, elements = (code.variable("i64", 0) for _ in range(3))
    with _each_row(code) as (_, row):
        for bits, field in (backends, Record.backend), (routes, Record.route):
            code.write(
                "i64", code.integer("or", code.read("i64", bits), code.get(row, field)), bits
            )
        with code.when(_takes(code, row, once)):
            code.increase(elements, _length(code, row))
    backends, routes = code.read("i64", backends), code.read("i64", routes)
    ready = code.either(
        code.integer("icmp ule", backends, 1), _any_of(code, "%work", PASS_OVER_OTHERS)
    )
    code.write("i64", code.choose(ready, 0, code.integer("sub", 0, backends)), status)
    with code.when(ready):
        phase = code.variable(f"[{ctypes.sizeof(_Phase) // 8} x i64]")
        code.set(phase, _Phase.shop, "%shop", "ptr")
        awake = _any_of(code, "%work", Work.IN_A_ROW)
        worth = code.choose(awake, _WORTH_AWAKE_THREADS, _WORTH_THREADS)
        code.set(phase, _Phase.worth_threads, worth)
        with code.when(_any_of(code, routes, once)):
            _call_phase(code, phase, (0, "%count"), code.integer("and", routes, once), elements)
        with code.when(_any_of(code, routes, Route.TWICE)):
            _sweep_twice(code, phase)
        with code.when(_any_of(code, routes, Route.BY_LINE)):
            _sweep_lines(code, phase)


def _work_out_scalars(code: Function, status: str) -> None:
    with _each_row(code) as (index, row), code.when(_has(code, row, Record.formulas)):
        formulas, options, own, cells, results = (
            code.get(row, field, "ptr")
            for field in (Record.formulas, Record.options, Record.own, Record.cells, Record.scalars)
        )
        arguments = f"ptr {options}, ptr {own}, ptr {cells}, double %grad_factor, ptr {results}"
        fault = code.let(f"call double {formulas}({arguments})")
        is_first = code.integer("icmp eq", code.read("i64", status), 0)
        with code.when(code.both(code.let(f"fcmp une double {fault}, 0.0"), is_first)):
            code.write("i64", code.integer("add", index, 1), status)


def _write_cells(code: Function, _: str) -> None:
    with _each_row(code) as (_, row), code.when(_has(code, row, Record.write_cells)):
        write, cells, results = (
            code.get(row, field, "ptr")
            for field in (Record.write_cells, Record.cells, Record.scalars)
        )
        code.do(f"call void {write}(ptr {cells}, ptr {results})")


def source(target: Target, route: str) -> str:
    """LLVM IR with @launch, which forks by the OpenMP interface `route`.

    It returns zero, a faulty row's index plus one, or the negated bits of the rows' back ends.
    """
    parameters = "ptr %shop, ptr %rows, i64 %count, i64 %work, double %grad_factor"
    code = _function("launch", parameters, "i64")
    status = code.variable("i64", 0)
    parts = {Work.SCALARS: _work_out_scalars, Work.KERNELS: _run_kernels, Work.CELLS: _write_cells}
    with ieee_mode(code, target):
        for work, write_part in parts.items():
            is_well = code.integer("icmp eq", code.read("i64", status), 0)
            with code.when(code.both(is_well, _any_of(code, "%work", work))):
                write_part(code, status)
    code.ending = f"ret i64 {code.read('i64', status)}"
    return module(code, *_run_phase(route), _work(target))


@cache
def entry_point(target: Target, route: str) -> Callable[[int, int, int, int, float], int]:
    """ctypes releases the GIL for the call."""
    word = ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, word, word, word, word, ctypes.c_double)
    return signature(jit.load(source(target, route), target, jit.Effort.LEAST)["launch"])
