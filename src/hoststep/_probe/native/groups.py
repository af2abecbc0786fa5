"""The native probe's check of the param groups: their parameters, and their options."""

import ctypes

from hoststep._backends.llvm_text import Function, pointer
from hoststep._probe.native.objects import (
    Offsets,
    c_call,
    function,
    is_a,
    item_of,
    known,
    require,
    same,
)
from hoststep._probe.records import (
    ANYTHING,
    GroupRecord,
    OptionRecord,
    SlotRecord,
    TableRecord,
    Verdict,
)

_PARAMS = "params"


def _check_options(code: Function, group: str, record: str, offsets: Offsets) -> None:
    count = code.get(record, GroupRecord.option_count)
    has_as_many = code.integer("icmp eq", c_call(code, "i64", "PyDict_Size", group), count)
    with code.when(code.let(f"xor i1 {has_as_many}, true")):
        code.set(record, GroupRecord.changed, Verdict.REREAD)
    position, item = code.variable("i64", 0), (code.variable("ptr"), code.variable("ptr"))
    with code.loop(0, code.choose(has_as_many, count, 0)) as index:
        options = code.get(record, GroupRecord.options, "ptr")
        option = code.element(f"[{ctypes.sizeof(OptionRecord)} x i8]", options, index)
        c_call(code, "i32", "PyDict_Next", group, position, *item)
        key, value = (code.read("ptr", found) for found in item)
        is_there = same(code, key, code.get(option, OptionRecord.key, "ptr"))
        expected = code.get(option, OptionRecord.expected, "ptr")
        as_expected = code.either(
            same(code, value, expected), same(code, expected, pointer(ANYTHING))
        )
        understood = code.variable("i1", code.both(is_there, as_expected))
        place = code.get(option, OptionRecord.number, "ptr")
        with code.when(code.both(is_there, code.let(f"icmp ne ptr {place}, null"))):
            number = code.variable(
                "double", code.get(option, OptionRecord.expected_number, "double")
            )
            other = code.let(f"xor i1 {as_expected}, true")
            with code.when(other), code.when(is_a(code, value, known(float), offsets)):
                new = c_call(code, "double", "PyFloat_AsDouble", value)
                low, high = (
                    code.get(option, f, "double") for f in (OptionRecord.low, OptionRecord.high)
                )
                inside = code.both(
                    code.let(f"fcmp ole double {low}, {new}"),
                    code.let(f"fcmp olt double {new}, {high}"),
                )
                code.write("i1", inside, understood)
                code.write("double", new, number)
            with code.when(code.read("i1", understood)):
                code.write("double", code.read("double", number), place)
        with code.when(code.let(f"xor i1 {code.read('i1', understood)}, true")):
            code.set(record, GroupRecord.changed, Verdict.REREAD)


def check_groups(offsets: Offsets) -> Function:
    code = function("check_groups", "ptr %table, ptr %groups")

    def require_list(thing: str, length: str) -> None:
        code.give_back(same(code, thing, "null"), f"i64 {Verdict.REGROUP}")
        require(code, is_a(code, thing, known(list), offsets), Verdict.REGROUP)
        require(
            code,
            code.integer("icmp eq", c_call(code, "i64", "PyList_Size", thing), length),
            Verdict.REGROUP,
        )

    count, verdict, first = (
        code.get("%table", TableRecord.group_count),
        code.variable("i64", 0),
        code.variable("i64", 0),
    )
    require_list("%groups", count)
    with code.loop(0, count) as index:
        pair = code.element("[2 x i64]", code.get("%table", TableRecord.groups, "ptr"), index)
        group, record, members = (
            item_of(code, "List", "%groups", index),
            code.read("ptr", pair),
            code.read("i64", pair, 1),
        )
        params = c_call(code, "ptr", "PyDict_GetItem", group, known(_PARAMS))
        require_list(params, members)
        slots = code.element(
            "ptr", code.get("%table", TableRecord.slots, "ptr"), code.increase(first, members)
        )
        with code.loop(0, members) as position:
            weight = code.get(code.read("ptr", slots, position), SlotRecord.weight, "ptr")
            require(
                code, same(code, item_of(code, "List", params, position), weight), Verdict.REGROUP
            )
        _check_options(code, group, record, offsets)
        changed = code.get(record, GroupRecord.changed)
        code.write("i64", code.integer("or", code.read("i64", verdict), changed), verdict)
    code.ending = f"ret i64 {code.read('i64', verdict)}"
    return code
