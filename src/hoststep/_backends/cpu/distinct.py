"""Finds the distinct numbers in a list, in one pass through a hash table. Sorting takes longer."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from torch import Tensor

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import choose_target
from hoststep._backends.llvm_text import Function, module

_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


class Distinct(NamedTuple):
    numbers: Tensor
    """Each once, in the order in which they first come."""
    firsts: Tensor
    """Where that is."""
    repeats: Tensor
    """Where every other one is, in order."""
    owners: Tensor
    """For each of those, its place in `numbers`."""


def _source() -> str:
    """Gives how many are distinct, or -1 for one that is not below `limit`."""
    parameters = "ptr %list, i64 %count, i64 %limit, ptr %table, i64 %bits, ptr %found"
    code = Function(jit.header("i64", "distinct", parameters))
    numbers, firsts, repeats, owners = (
        code.element("i64", "%found", code.integer("mul", "%count", field))
        for field in range(len(Distinct._fields))
    )
    distinct, repeated = code.variable("i64", 0), code.variable("i64", 0)
    last = code.integer("sub", code.integer("shl", 1, "%bits"), 1)
    with code.loop(0, "%count") as place:
        number = code.read("i64", "%list", place)
        code.give_back(code.integer("icmp uge", number, "%limit"), "i64 -1")
        mixed = code.integer("mul", number, _GOLDEN_RATIO)
        bucket = code.variable("i64", code.integer("lshr", mixed, code.integer("sub", 64, "%bits")))
        with code.forever() as settled:
            entry = code.element("i64", "%table", code.integer("and", code.increase(bucket), last))
            owner = code.integer("sub", code.read("i64", entry), 1)
            with code.when(code.integer("icmp slt", owner, 0)):
                new = code.increase(distinct)
                code.write("i64", number, numbers, new)
                code.write("i64", place, firsts, new)
                code.write("i64", code.read("i64", distinct), entry)
            code.leave_unless(code.integer("icmp sge", owner, 0), settled)
            seen = code.integer("icmp eq", code.read("i64", numbers, owner), number)
            with code.when(seen):
                again = code.increase(repeated)
                code.write("i64", place, repeats, again)
                code.write("i64", owner, owners, again)
            code.leave_unless(code.let(f"xor i1 {seen}, true"), settled)
    code.ending = f"ret i64 {code.read('i64', distinct)}"
    return module(code)


@cache
def _entry_point() -> Callable[..., int]:
    address = jit.load(_source(), choose_target("generic"))["distinct"]
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 6)(address)


def distinct(numbers: Tensor, limit: int) -> Distinct | None:
    """For checked int64s on the CPU. None if one is negative, or not below `limit`."""
    numbers, count = numbers.contiguous(), len(numbers)
    bits = max(1, (2 * count - 1).bit_length())
    table, found = numbers.new_zeros(1 << bits), numbers.new_empty(len(Distinct._fields), count)
    room = table.data_ptr(), bits, found.data_ptr()
    unique = _entry_point()(numbers.data_ptr(), count, limit, *room)
    return Distinct(*found[:2, :unique], *found[2:, : count - unique]) if unique >= 0 else None
