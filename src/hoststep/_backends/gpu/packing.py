"""Native code that sorts a launch's rows into batches, and writes each batch's table.

It reads every row at every launch, so no table can be out of date. It also notes which words
changed, so that only those are sent to the device.
"""

import ctypes
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.float_mode import ieee_mode
from hoststep._backends.cpu.targets import Target, choose_target
from hoststep._backends.gpu.layout import TILE, WORD, Column, Variant
from hoststep._backends.llvm_text import Function, module
from hoststep._backends.row import Record
from hoststep._backends.words import start_of, word_fields, words
from hoststep._ir import F32, F64, I32

MOST_SCRATCH = 2**20
"""In words. A batch that would need more is cut in two, unless it has a single row."""
_TYPES = F64, F32, I32
_SETS_REMEMBERED = 8
"""A row shares its scalars with an earlier row's if they are among this many latest sets."""
_BEYOND_ALL = 2**63 - 1


class GpuRecord(Record):
    _fields_ = word_fields("program", "geometry", "to_reduce", "to_finish", "scratch")


class Recipe(ctypes.Structure):
    """What the table of a variant takes from each row. Its address names a device's program."""

    _fields_ = word_fields(
        "geometry_count", "address_count", "scalar_count", "addresses", "scalars", "types"
    )

    @classmethod
    def of(cls, variant: Variant) -> "Recipe":
        kernel = variant.kernel
        lists = {
            "addresses": [kernel.buffers.index(buffer) for buffer in variant.addressed],
            "scalars": [kernel.scalars.index(source) for source, _ in variant.scalars],
            "types": [_TYPES.index(type) for _, type in variant.scalars],
        }
        arrays = {name: array("Q", items) for name, items in lists.items()}
        recipe = cls(
            geometry_count=len(variant.geometry),
            address_count=len(variant.addressed),
            scalar_count=len(variant.scalars),
            **{name: start_of(items) for name, items in arrays.items()},
        )
        recipe.kept_alive = arrays
        return recipe


class Batch(ctypes.Structure):
    """Rows of one program, which go in one launch of each entry point."""

    _fields_ = word_fields(
        "program",
        "members",  # Where the addresses of their records are listed.
        "rows",
        "resume",  # Where in the launch's list the program's next batch starts.
        "most_scratch",
        "scratch",
        # Packing fills in the rest: each entry point's groups, then the table's words.
        "reduce",
        "finish",
        "store",
        "used",
        "first_changed",
        "end_changed",
    )


class _Code(Function):
    def add_to(self, record: str, field: Any, amount: str | int) -> str:
        """Gives what the field was before."""
        return self.increase(self.element("i64", record, field.offset // WORD), amount)


@contextmanager
def _own_rows(code: _Code, start: str | int) -> Iterator[tuple[str, str]]:
    with code.loop(start, "%count") as index:
        row = code.read("ptr", "%listed", index)
        with code.when(code.integer("icmp eq", code.get(row, Record.backend), "%backend")):
            yield index, row


def _choose() -> Function:
    """Turns %batch, which names the program and the place to resume from, into the next batch."""
    code = _Code(jit.header("void", "choose", "ptr %listed, i64 %count, i64 %backend, ptr %batch"))
    with code.when(code.integer("icmp eq", code.get("%batch", Batch.resume), "%count")):
        last, following = code.get("%batch", Batch.program), code.variable("i64", _BEYOND_ALL)
        with _own_rows(code, 0) as (_, row):
            program = code.get(row, GpuRecord.program)
            with code.when(code.integer("icmp sgt", program, last)):
                code.write("i64", code.smaller(program, code.read("i64", following)), following)
        code.set("%batch", Batch.program, code.read("i64", following))
        code.set("%batch", Batch.resume, 0)
    start, wanted = code.get("%batch", Batch.resume), code.get("%batch", Batch.program)
    code.set("%batch", Batch.resume, "%count")
    with (
        _own_rows(code, start) as (index, row),
        code.when(code.integer("icmp eq", code.get(row, GpuRecord.program), wanted)),
    ):
        rows = code.get("%batch", Batch.rows)
        needed = (code.get("%batch", Batch.scratch), code.get(row, GpuRecord.scratch))
        scratch = code.integer("add", *needed)
        too_much = code.integer("icmp sgt", scratch, code.get("%batch", Batch.most_scratch))
        is_full = code.both(too_much, code.integer("icmp sgt", rows, 0))
        code.set("%batch", Batch.resume, code.choose(is_full, index, "%count"))
        code.give_back(is_full, "void")
        code.write("ptr", row, code.get("%batch", Batch.members, "ptr"), rows)
        code.add_to("%batch", Batch.rows, 1)
        code.set("%batch", Batch.scratch, scratch)
    return code


class _Packer(_Code):
    def __init__(self) -> None:
        super().__init__(jit.header("void", "pack", "ptr %batch, ptr %table"))
        self.recipe, self.rows = (
            self.get("%batch", Batch.program, "ptr"),
            self.get("%batch", Batch.rows),
        )
        self.scalar_count = self.get(self.recipe, Recipe.scalar_count)
        self.first_address = self.integer(
            "add", len(Column), self.get(self.recipe, Recipe.geometry_count)
        )
        columns = self.integer(
            "add", self.first_address, self.get(self.recipe, Recipe.address_count)
        )
        self.first_scalar = self.integer("mul", columns, self.rows)
        self.set("%batch", Batch.used, self.first_scalar)

    def update(self, place: str, word: str) -> None:
        with self.when(self.integer("icmp ne", self.read("i64", "%table", place), word)):
            self.write("i64", word, "%table", place)
            first = self.smaller(self.get("%batch", Batch.first_changed), place)
            self.set("%batch", Batch.first_changed, first)
            with self.when(self.integer("icmp sge", place, self.get("%batch", Batch.end_changed))):
                self.set("%batch", Batch.end_changed, self.integer("add", place, 1))

    def update_column(self, column: str | int, index: str, word: str) -> None:
        self.update(self.integer("add", self.integer("mul", column, self.rows), index), word)

    def listed(self, field: Any, index: str) -> str:
        return self.read("i64", self.get(self.recipe, field, "ptr"), index)

    def scalar(self, row: str, slot: str) -> str:
        """As a word, whose low half holds a narrow type."""
        scalars = self.get(row, Record.scalars, "ptr")
        number = self.read("double", scalars, self.listed(Recipe.scalars, slot))
        single = self.let(f"bitcast float {self.let(f'fptrunc double {number} to float')} to i32")
        narrow = {F32: single, I32: self.let(f"fptoui double {number} to i32")}
        word = self.let(f"bitcast double {number} to i64")
        for type, bits in narrow.items():
            is_it = self.integer("icmp eq", self.listed(Recipe.types, slot), _TYPES.index(type))
            word = self.choose(is_it, self.let(f"zext i32 {bits} to i64"), word)
        return word

    def place_scalars(self, row: str) -> str:
        """Gives where they are: in an earlier row's set if one is equal, or else in a new one."""
        used, count = self.get("%batch", Batch.used), self.scalar_count
        found, earlier = self.variable("i64", used), self.variable("i64", used)
        with self.loop(0, _SETS_REMEMBERED):
            start = self.integer("sub", self.read("i64", earlier), count)
            self.write("i64", start, earlier)
            exists = self.integer("icmp sge", start, self.first_scalar)
            with self.when(
                self.both(exists, self.integer("icmp eq", self.read("i64", found), used))
            ):
                self.write("i64", start, found)
                with self.loop(0, count) as slot:
                    theirs = self.read("i64", "%table", self.integer("add", start, slot))
                    with self.when(self.integer("icmp ne", theirs, self.scalar(row, slot))):
                        self.write("i64", used, found)
        with self.when(self.integer("icmp eq", self.read("i64", found), used)):
            with self.loop(0, count) as slot:
                self.update(self.integer("add", used, slot), self.scalar(row, slot))
            self.add_to("%batch", Batch.used, count)
        return self.read("i64", found)


def _pack(target: Target) -> Function:
    code = _Packer()
    scratch = code.variable("i64", 0)
    code.set("%batch", Batch.first_changed, _BEYOND_ALL)
    with ieee_mode(code, target), code.loop(0, code.rows) as index:
        row = code.read("ptr", code.get("%batch", Batch.members, "ptr"), index)
        start, stop = code.get(row, Record.start), code.get(row, Record.stop)
        tiles = code.divide_up(code.integer("sub", stop, start), TILE)
        to_reduce, to_finish = (
            code.get(row, f) for f in (GpuRecord.to_reduce, GpuRecord.to_finish)
        )
        own = {
            Column.FIRST_TO_REDUCE: code.add_to("%batch", Batch.reduce, to_reduce),
            Column.FIRST_TO_FINISH: code.add_to("%batch", Batch.finish, to_finish),
            Column.FIRST_TO_STORE: code.add_to("%batch", Batch.store, tiles),
            Column.SCRATCH: code.increase(scratch, code.get(row, GpuRecord.scratch)),
            Column.START: start,
            Column.STOP: stop,
            Column.ORDINAL: code.get(row, Record.ordinal),
            Column.FIRST_INDEX: code.get(row, Record.first_index),
            Column.SCALARS: code.place_scalars(row),
        }
        for column, word in own.items():
            code.update_column(column.value, index, word)
        with code.loop(0, code.get(code.recipe, Recipe.geometry_count)) as place:
            word = code.read("i64", code.get(row, GpuRecord.geometry, "ptr"), place)
            code.update_column(code.integer("add", place, len(Column)), index, word)
        with code.loop(0, code.get(code.recipe, Recipe.address_count)) as place:
            addresses = code.get(row, Record.addresses, "ptr")
            word = code.read("i64", addresses, code.listed(Recipe.addresses, place))
            code.update_column(code.integer("add", place, code.first_address), index, word)
    return code


class _Native(NamedTuple):
    choose: Callable[[int, int, int, Batch], None]
    pack: Callable[[Batch, int], None]


@cache
def native() -> _Native:
    target = choose_target("generic")
    found = jit.load(module(_choose(), _pack(target)), target, jit.Effort.SOME)
    word, batch = ctypes.c_int64, ctypes.POINTER(Batch)
    # These are too short for releasing the GIL to pay.
    return _Native(
        ctypes.PYFUNCTYPE(None, word, word, word, batch)(found["choose"]),
        ctypes.PYFUNCTYPE(None, batch, word)(found["pack"]),
    )


def batches(listed: int, count: int, backend: int) -> Iterator[Batch]:
    """Of the rows that have this back end's bit."""
    members, choose = words(count), native().choose
    program, resume, place = 0, count, start_of(members)
    while True:
        batch = Batch(program=program, resume=resume, members=place, most_scratch=MOST_SCRATCH)
        choose(listed, count, backend, batch)
        if not batch.rows:
            return
        batch.kept_alive = members
        program, resume, place = batch.program, batch.resume, place + WORD * batch.rows
        yield batch
