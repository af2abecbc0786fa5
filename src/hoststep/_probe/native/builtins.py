"""Calls so short that Python's checks of their tensors would be most of their time."""

import ctypes
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor
from torch.nn import Parameter

from hoststep._backends import Work
from hoststep._backends.cpu import builtin
from hoststep._backends.cpu.targets import choose_target
from hoststep._backends.llvm_text import Function
from hoststep._probe.native.objects import (
    FITS,
    Offsets,
    c_call,
    function,
    is_a,
    item_of,
    known,
    require,
    same,
)
from hoststep._probe.native.spans import overlap_verdict
from hoststep._probe.native.tensors import Shim
from hoststep._probe.records import (
    CallRecord,
    Role,
    SlotRecord,
    TableRecord,
    Verdict,
    WatchRecord,
    word_of,
)

Entries = Mapping[str, str]
"""Pointers to the functions of `source`."""


def _update_one(entries: Entries) -> Function:
    """Gives a verdict, and with zero has updated. The tuple keeps the tensors alive."""
    code = function("update_one", "ptr %call, ptr %tensors, ptr %numbers")
    table = code.get("%call", CallRecord.table, "ptr")
    slot = code.read("ptr", code.get(table, TableRecord.slots, "ptr"))
    spans = code.get(table, TableRecord.spans, "ptr")
    cursor = code.variable("ptr", spans)
    arguments = slot, known(None), "%tensors", "null", "null", cursor
    outcome = code.let(
        f"call i64 {entries['check_slot']}({', '.join(f'ptr {x}' for x in arguments)})"
    )
    require(code, code.integer("icmp eq", outcome, FITS), Verdict.DIFFERS)
    verdict = code.integer(
        "or",
        overlap_verdict(code, entries["check_overlap"], table, cursor),
        code.get(slot, SlotRecord.verdict),
    )
    code.give_back(code.integer("icmp ne", verdict, 0), f"i64 {verdict}")
    with code.loop(0, c_call(code, "i64", "PyTuple_Size", "%numbers")) as index:
        number = c_call(
            code, "double", "PyFloat_AsDouble", item_of(code, "Tuple", "%numbers", index)
        )
        limits = code.element("[2 x double]", code.get("%call", CallRecord.limits, "ptr"), index)
        low, high = code.read("double", limits), code.read("double", limits, 1)
        usual = code.both(
            code.let(f"fcmp ole double {low}, {number}"),
            code.let(f"fcmp olt double {number}, {high}"),
        )
        require(
            code,
            code.both(usual, same(code, c_call(code, "ptr", "PyErr_Occurred"), "null")),
            Verdict.SPECIAL,
        )
        code.write("double", number, code.get("%call", CallRecord.numbers, "ptr"), index)
    with code.loop(0, code.get(slot, SlotRecord.watch_count)) as index:
        watch = code.element(
            f"[{ctypes.sizeof(WatchRecord)} x i8]", code.get(slot, SlotRecord.watches, "ptr"), index
        )
        with code.when(code.integer("icmp eq", code.get(watch, WatchRecord.role), Role.WRITTEN)):
            code.let(f"call i64 {entries['bump']}(ptr {item_of(code, 'Tuple', '%tensors', index)})")
    launch, workshop = (
        code.get("%call", f, "ptr") for f in (CallRecord.launch, CallRecord.workshop)
    )
    rows, work = code.element("ptr", slot, word_of(SlotRecord.row)), Work.STEP | Work.IN_A_ROW
    job = f"ptr {workshop}, ptr {rows}, i64 1, i64 {work}, double 1.0"
    with builtin.releasing_gil(code):
        code.let(f"call i64 {launch}({job})")
    code.ending = "ret i64 0"
    return code


def update(entries: Entries) -> Callable[..., int]:
    code, (address, tensors, numbers) = builtin.start(3)
    call = c_call(code, "ptr", "PyLong_AsVoidPtr", address)
    verdict = code.let(f"call i64 @update_one(ptr {call}, ptr {tensors}, ptr {numbers})")
    code.give_back(
        code.let(f"icmp ne ptr {c_call(code, 'ptr', 'PyErr_Occurred')}, null"), "ptr null"
    )
    return builtin.finish(code, verdict, choose_target("generic"), _update_one(entries))


def _claim(entries: Entries, offsets: Offsets, plain_keys: Sequence[int]) -> Function:
    code = function("claim", "ptr %tensor, i64 %item_size, ptr %address")
    classes = (is_a(code, "%tensor", known(kind), offsets) for kind in (Tensor, Parameter))
    require(code, code.either(*classes))
    shim = Shim(code, "%tensor", offsets)
    require(code, code.either(*(code.integer("icmp eq", shim.keys, keys) for keys in plain_keys)))
    sizes, strides = shim.ask("sizes", "ptr"), shim.ask("strides", "ptr")
    dimensions, elements = shim.ask("dim"), code.variable("i64", 1)
    with code.loop(0, dimensions) as from_last:
        place = code.integer("sub", code.integer("sub", dimensions, 1), from_last)
        size, inner = code.read("i64", sizes, place), code.read("i64", elements)
        in_order = code.integer("icmp eq", code.read("i64", strides, place), inner)
        require(code, code.either(in_order, code.integer("icmp eq", size, 1)))
        code.write("i64", code.integer("mul", inner, size), elements)
    extent = code.integer("mul", code.read("i64", elements), "%item_size")
    code.write("i64", shim.backed_address(extent, "%item_size"), "%address")
    code.let(f"call i64 {entries['bump']}(ptr %tensor)")
    code.ending = f"ret i64 {FITS}"
    return code


def claim(entries: Entries, offsets: Offsets, plain_keys: Sequence[int]) -> Callable[..., int]:
    code, (tensor, size) = builtin.start(2)
    item_size, address = c_call(code, "i64", "PyLong_AsLongLong", size), code.variable("i64", 0)
    code.let(f"call i64 @claim(ptr {tensor}, i64 {item_size}, ptr {address})")
    checks = _claim(entries, offsets, plain_keys)
    return builtin.finish(code, code.read("i64", address), choose_target("generic"), checks)
