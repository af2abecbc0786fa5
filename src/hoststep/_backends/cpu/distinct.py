"""Finds the distinct numbers in a list, in one pass through a hash table. Sorting takes longer."""

import ctypes
from collections.abc import Callable
from functools import cache

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import choose_target
from hoststep._backends.llvm_text import Function, module

_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


def _source() -> str:
    parameters = "ptr %numbers, i64 %count, ptr %table, i64 %bits, ptr %firsts, ptr %owners"
    code = Function(f"define i64 @distinct({parameters}) {jit.ATTRIBUTES}")
    found, last = code.variable("i64", 0), code.integer("sub", code.integer("shl", 1, "%bits"), 1)
    with code.loop(0, "%count") as place:
        number = code.read("i64", "%numbers", place)
        mixed = code.integer("mul", number, _GOLDEN_RATIO)
        bucket = code.variable("i64", code.integer("lshr", mixed, code.integer("sub", 64, "%bits")))
        with code.forever() as settled:
            entry = code.element("i64", "%table", code.integer("and", code.increase(bucket), last))
            with code.when(code.integer("icmp eq", code.read("i64", entry), 0)):
                code.write("i64", place, "%firsts", code.increase(found))
                code.write("i64", code.read("i64", found), entry)
            owner = code.integer("sub", code.read("i64", entry), 1)
            code.write("i64", owner, "%owners", place)
            there = code.read("i64", "%numbers", code.read("i64", "%firsts", owner))
            code.leave_unless(code.integer("icmp ne", there, number), settled)
    code.ending = f"ret i64 {code.read('i64', found)}"
    return module(code)


@cache
def entry_point() -> Callable[[int, int, int, int, int, int], int]:
    """Takes int64s, their count, a zeroed table of 2**bits words that is longer, and `bits`.

    Gives how many are distinct. It writes where each of those first comes, and then for each
    number which of them it is.
    """
    address = jit.load(_source(), choose_target("generic"))["distinct"]
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 6)(address)
