"""The native entry point: works out rows' scalars, and deals their chunks out to threads.

Each thread starts on its own share, so that it meets the same memory at every step, then helps
the others. A chunk's sums go to a fixed place, so no result depends on who ran it.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import auto
from functools import cache

from hoststep._backends.cpu import carrying, jit, strided
from hoststep._backends.cpu.float_mode import ieee_mode
from hoststep._backends.cpu.targets import CACHE_LINE, Target
from hoststep._backends.llvm_text import Fields, Function, module
from hoststep._ir import BLOCK

CHUNK = strided.AREA_ELEMENTS
"""Elements in a unit of work. Sums depend on it in their last bits."""

_WORTH_THREADS = 2 * CHUNK
"""Below this many elements, waking a thread costs more than it saves."""
_WORTH_AWAKE_THREADS = CHUNK // 2
_CACHED_ELEMENTS = 1 << 16
"""Small tensors take their two passes in runs of this many elements a thread, to stay in cache."""
CURSOR_WORDS = 16  # Threads' cursors are two cache lines apart.


class Work:
    """What a launch does, as bits, in this order. Plain ints, since a Flag is slow to combine."""

    SCALARS = 1
    SUMS = 2
    STORES = 4
    CELLS = 8
    PASSES = SUMS | STORES
    STEP = SCALARS | PASSES | CELLS
    IN_A_ROW = 16
    """A hint that launches follow each other closely, so that the threads are awake."""
    KEEP_SUMS = 32
    """A device sends its sums back to the rows even though it has used them itself."""


class Shop(Fields):
    THREADS = auto()
    FORK = auto()
    FORK_HELPER = auto()
    SCRATCH = auto()
    SCRATCH_PER_THREAD = auto()
    CARRY = auto()
    CURSORS = auto()


class RowField(Fields):
    SUMS_PASS = auto()
    STORES_PASS = auto()
    START = auto()
    STOP = auto()
    FIRST_CHUNK = auto()
    """In the current phase."""
    ADDRESSES = auto()
    SCALARS = auto()
    STRIDES = auto()
    ORDINAL = auto()
    FIRST_INDEX = auto()
    FORMULAS = auto()
    OPTIONS = auto()
    OWN = auto()
    CELLS = auto()
    CELL_COUNT = auto()
    NEW_CELLS = auto()
    SUMS = auto()
    SUM_COUNT = auto()
    PARTIAL_SUMS = auto()


class _Phase(Fields):
    """One pass over a run of rows."""

    SHOP = auto()
    ROWS = auto()
    ROW_COUNT = auto()
    CHUNKS = auto()
    CHUNK_LENGTH = auto()
    PASS = auto()
    """RowField.SUMS_PASS or STORES_PASS."""
    THREADS = auto()
    WARM = auto()
    """The first row, and then its _WARMED."""


_WARMED = (RowField.ADDRESSES, RowField.SCALARS)


def _function(name: str, parameters: str, result: str = "internal void") -> Function:
    return Function(jit.header(result, name, parameters))


def _length(code: Function, row: str) -> str:
    stop, start = code.read("i64", row, RowField.STOP), code.read("i64", row, RowField.START)
    return code.integer("sub", stop, start)


def _find_row(code: Function, chunk: str, current: str) -> str:
    """The last row that starts at or before `chunk`. `current` is not beyond it, and moves to it.

    It gallops, since the row is usually the same one or the next.
    """
    rows, count = (
        code.read("ptr", "%phase", _Phase.ROWS),
        code.read("i64", "%phase", _Phase.ROW_COUNT),
    )
    leap = code.variable("i64", 1)
    with code.forever() as found:
        here, distance = code.read("i64", current), code.read("i64", leap)
        there = code.smaller(code.integer("add", here, distance), code.integer("sub", count, 1))
        first = code.read("i64", code.read("ptr", rows, there), RowField.FIRST_CHUNK)
        reached = code.both(
            code.integer("icmp sle", first, chunk), code.integer("icmp sgt", there, here)
        )
        code.leave_unless(code.either(reached, code.integer("icmp sgt", distance, 1)), found)
        code.write("i64", code.choose(reached, there, here), current)
        code.write("i64", code.choose(reached, code.integer("shl", distance, 1), 1), leap)
    return code.read("ptr", rows, code.read("i64", current))


def _run_chunk(code: Function, row: str, chunk: str, scratch: str) -> None:
    def word(field: RowField, type: str = "ptr") -> str:
        return code.read(type, row, field)

    in_row = code.integer("sub", chunk, word(RowField.FIRST_CHUNK, "i64"))
    length = code.read("i64", "%phase", _Phase.CHUNK_LENGTH)
    start = code.integer("add", word(RowField.START, "i64"), code.integer("mul", in_row, length))
    stop = code.smaller(code.integer("add", start, length), word(RowField.STOP, "i64"))
    which = code.read("i64", "%phase", _Phase.PASS)
    storing = code.integer("icmp eq", which, RowField.STORES_PASS)
    offset = code.integer("mul", in_row, word(RowField.SUM_COUNT, "i64"))
    partial = code.element("double", word(RowField.PARTIAL_SUMS), offset)
    sums = code.choose(storing, word(RowField.SUMS), partial, "ptr")
    addresses, strides = word(RowField.ADDRESSES), word(RowField.STRIDES)
    staging = code.let(f"icmp ne ptr {strides}, null")
    transfer = f"(ptr {strides}, ptr {addresses}, ptr {scratch}, i64 {start}, i64 {stop})"
    with code.when(staging):
        code.do(f"call void {code.read('ptr', strides, strided.Head.GATHER)}{transfer}")
    arrays = code.choose(staging, scratch, addresses, "ptr")
    ordinal, first_index = (
        code.let(f"trunc i64 {word(field, 'i64')} to i32")
        for field in (RowField.ORDINAL, RowField.FIRST_INDEX)
    )
    carries = code.read("ptr", code.read("ptr", "%phase", _Phase.SHOP), Shop.CARRY)
    carry = code.element(f"[{CHUNK} x double]", carries, chunk)
    code.do(
        f"call void {code.read('ptr', row, which)}(ptr {arrays}, i64 {start}, i64 {stop}, "
        f"ptr {word(RowField.SCALARS)}, ptr {sums}, i32 {ordinal}, i32 {first_index}, ptr {carry})"
    )
    with code.when(code.both(staging, storing)):
        code.do(f"call void {code.read('ptr', strides, strided.Head.SCATTER)}{transfer}")


def _cursor(code: Function, thread: str) -> str:
    cursors = code.read("ptr", code.read("ptr", "%phase", _Phase.SHOP), Shop.CURSORS)
    return code.element(f"[{CURSOR_WORDS} x i64]", cursors, thread)


def _work(target: Target) -> Function:
    """One thread's part of a phase. It finishes the phase even if no other thread turns up."""
    code = _function("work", "ptr %phase, i64 %thread")
    # Another thread has just written all this. Asked for together, it comes in the time of one.
    for place in range(1 + len(_WARMED)):
        warm = code.read("ptr", "%phase", _Phase.WARM + place)
        for line in 0, CACHE_LINE:
            code.prefetch(code.element("i8", warm, line))
    shop = code.read("ptr", "%phase", _Phase.SHOP)
    threads, chunks = (code.read("i64", "%phase", f) for f in (_Phase.THREADS, _Phase.CHUNKS))
    offset = code.integer("mul", "%thread", code.read("i64", shop, Shop.SCRATCH_PER_THREAD))
    scratch = code.element("i8", code.read("ptr", shop, Shop.SCRATCH), offset)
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
            _run_chunk(code, _find_row(code, chunk, current), chunk, scratch)
    return code


def _fork_gomp(code: Function, fork: str, helper: str, threads: str) -> Function:
    """GOMP_parallel, with omp_get_thread_num as the helper."""
    code.do(f"call void {fork}(ptr @team_member, ptr %phase, i32 {threads}, i32 0)")
    member = _function("team_member", "ptr %phase")
    shop = member.read("ptr", "%phase", _Phase.SHOP)
    number = member.let(f"call i32 {member.read('ptr', shop, Shop.FORK_HELPER)}()")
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


def _run_phase(route: str) -> list[Function]:
    code = _function("run_phase", "ptr %phase, i64 %pass")
    code.write("i64", "%pass", "%phase", _Phase.PASS)
    shop, threads = (
        code.read("ptr", "%phase", _Phase.SHOP),
        code.read("i64", "%phase", _Phase.THREADS),
    )
    with code.loop(0, threads) as thread:
        code.write("i64", 0, _cursor(code, thread))
    with code.when(code.integer("icmp sgt", threads, 1)):
        fork, helper = (code.read("ptr", shop, field) for field in (Shop.FORK, Shop.FORK_HELPER))
        member = _FORKS[route](code, fork, helper, code.let(f"trunc i64 {threads} to i32"))
    with code.when(code.integer("icmp sle", threads, 1)):
        code.do("call void @work(ptr %phase, i64 0)")
    return [code, member]


@contextmanager
def _each_row(code: Function, first: str | int, end: str) -> Iterator[tuple[str, str]]:
    with code.loop(first, end) as index:
        yield index, code.read("ptr", "%rows", index)


def _wanted(code: Function, work: int) -> str:
    return code.integer("icmp ne", code.integer("and", "%work", work), 0)


def _has(code: Function, row: str, field: RowField) -> str:
    return code.integer("icmp ne", code.read("i64", row, field), 0)


def _work_out_scalars(code: Function, faulty: str) -> None:
    factors = code.variable("[2 x double]")
    for place, factor in enumerate(("%grad_factor", "%clip_factor")):
        code.write("double", factor, factors, place)
    with (
        _each_row(code, 0, "%count") as (index, row),
        code.when(_has(code, row, RowField.FORMULAS)),
    ):
        formulas, options, own, cells, results = (
            code.read("ptr", row, RowField[name])
            for name in ("FORMULAS", "OPTIONS", "OWN", "CELLS", "SCALARS")
        )
        arguments = ", ".join(f"ptr {x}" for x in (options, own, cells, factors, results))
        fault = code.let(f"call double {formulas}({arguments})")
        is_first = code.integer("icmp eq", code.read("i64", faulty), 0)
        with code.when(code.both(code.let(f"fcmp une double {fault}, 0.0"), is_first)):
            code.write("i64", code.integer("add", index, 1), faulty)


def _write_cells(code: Function) -> None:
    with (
        _each_row(code, 0, "%count") as (_, row),
        code.loop(0, code.read("i64", row, RowField.CELL_COUNT)) as cell,
    ):
        new = code.read("double", code.read("ptr", row, RowField.NEW_CELLS), cell)
        address = code.read("ptr", code.read("ptr", row, RowField.CELLS), cell)
        code.do(f"store float {code.let(f'fptrunc double {new} to float')}, ptr {address}, align 1")


def _add_up(code: Function, row: str) -> None:
    """Adds the row's partial sums, in chunk order."""
    count = code.read("i64", row, RowField.SUM_COUNT)
    terms = code.integer("mul", count, code.divide_up(_length(code, row), CHUNK))
    with code.loop(0, count) as which:
        total = code.variable("double", "0.0")
        with code.loop(which, terms, count) as place:
            term = code.read("double", code.read("ptr", row, RowField.PARTIAL_SUMS), place)
            code.write(
                "double", code.let(f"fadd double {code.read('double', total)}, {term}"), total
            )
        code.write(
            "double", code.read("double", total), code.read("ptr", row, RowField.SUMS), which
        )


def _take_run(code: Function, first: str, threads: str) -> tuple[str, str, str, str]:
    """The rows from `first` that go through their passes together.

    Gives their end, their elements, and whether they have sums and stores.
    """
    leader = code.read("ptr", "%rows", first)
    sums, stores = (_has(code, leader, f) for f in (RowField.SUMS_PASS, RowField.STORES_PASS))
    end, elements, chunks = (code.variable("i64", start) for start in (first, 0, 0))
    with code.forever() as done:
        index = code.read("i64", end)
        code.leave_unless(code.integer("icmp slt", index, "%count"), done)
        row = code.read("ptr", "%rows", index)
        length = _length(code, row)
        with_it = code.integer("add", code.read("i64", elements), length)
        code.increase(chunks, code.divide_up(length, CHUNK))
        fits = code.both(
            code.integer("icmp sle", with_it, code.integer("mul", threads, _CACHED_ELEMENTS)),
            code.integer("icmp sle", code.read("i64", chunks), carrying.MOST_CHUNKS),
        )
        alike = code.both(
            code.let(f"icmp eq i1 {sums}, {_has(code, row, RowField.SUMS_PASS)}"),
            code.let(f"icmp eq i1 {stores}, {_has(code, row, RowField.STORES_PASS)}"),
        )
        joins = code.both(alike, code.choose(code.both(sums, stores), fits, "true", "i1"))
        code.leave_unless(code.either(joins, code.integer("icmp eq", index, first)), done)
        code.write("i64", with_it, elements)
        code.increase(end)
    return code.read("i64", end), code.read("i64", elements), sums, stores


def _run_passes(code: Function, phase: str, all_threads: str) -> None:
    start = code.variable("i64", 0)
    with code.forever() as done:
        first = code.read("i64", start)
        code.leave_unless(code.integer("icmp slt", first, "%count"), done)
        end, elements, sums, stores = _take_run(code, first, all_threads)
        least = code.choose(_wanted(code, Work.IN_A_ROW), _WORTH_AWAKE_THREADS, _WORTH_THREADS)
        threads = code.choose(code.integer("icmp sge", elements, least), all_threads, 1)
        # With no sum to keep the same, a short run is cut finer, so that every thread has a part.
        blocks = code.divide_up(
            code.integer("add", elements, 1), code.integer("mul", threads, BLOCK)
        )
        length = code.choose(sums, CHUNK, code.smaller(code.integer("mul", blocks, BLOCK), CHUNK))
        chunks = code.variable("i64", 0)
        with _each_row(code, first, end) as (_, row):
            before = code.increase(chunks, code.divide_up(_length(code, row), length))
            code.write("i64", before, row, RowField.FIRST_CHUNK)
        code.write("ptr", code.element("ptr", "%rows", first), phase, _Phase.ROWS)
        code.write("i64", code.integer("sub", end, first), phase, _Phase.ROW_COUNT)
        code.write("i64", code.read("i64", chunks), phase, _Phase.CHUNKS)
        code.write("i64", length, phase, _Phase.CHUNK_LENGTH)
        code.write("i64", threads, phase, _Phase.THREADS)
        leader = code.read("ptr", "%rows", first)
        for place, warm in enumerate((leader, *(code.read("ptr", leader, f) for f in _WARMED))):
            code.write("ptr", warm, phase, _Phase.WARM + place)
        with code.when(code.both(sums, _wanted(code, Work.SUMS))):
            code.do(f"call void @run_phase(ptr {phase}, i64 {RowField.SUMS_PASS})")
            with _each_row(code, first, end) as (_, row):
                _add_up(code, row)
        with code.when(code.both(stores, _wanted(code, Work.STORES))):
            code.do(f"call void @run_phase(ptr {phase}, i64 {RowField.STORES_PASS})")
        code.write("i64", end, start)


def source(target: Target, route: str) -> str:
    """LLVM IR with @launch, which forks by the OpenMP interface `route`."""
    parameters = (
        "ptr %shop, ptr %rows, i64 %count, i64 %work, double %grad_factor, double %clip_factor"
    )
    code = _function("launch", parameters, "i64")
    threads = code.read("i64", "%shop", Shop.THREADS)
    phase, faulty = code.variable(f"[{len(_Phase) + len(_WARMED)} x i64]"), code.variable("i64", 0)
    code.write("ptr", "%shop", phase, _Phase.SHOP)
    with ieee_mode(code, target):
        with code.when(_wanted(code, Work.SCALARS)):
            _work_out_scalars(code, faulty)
        with code.when(code.integer("icmp eq", code.read("i64", faulty), 0)):
            with code.when(_wanted(code, Work.PASSES)):
                _run_passes(code, phase, threads)
            with code.when(_wanted(code, Work.CELLS)):
                _write_cells(code)
    code.ending = f"ret i64 {code.read('i64', faulty)}"
    return module(code, *_run_phase(route), _work(target))


@cache
def entry_point(target: Target, route: str) -> Callable[[int, int, int, int, float, float], int]:
    """ctypes releases the GIL for the call."""
    word, double = ctypes.c_void_p, ctypes.c_double
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, word, word, word, word, double, double)
    return signature(jit.load(source(target, route), target, jit.Effort.LEAST)["launch"])
