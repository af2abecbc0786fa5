"""The native probe's check of the param groups: their parameters, and their options."""

from hoststep._backends.llvm_text import Function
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
    GroupField,
    OptionField,
    SlotField,
    TableField,
    Verdict,
)

_PARAMS = "params"


def _check_options(code: Function, group: str, record: str, offsets: Offsets) -> None:
    with code.loop(0, code.read("i64", record, GroupField.OPTION_COUNT)) as index:
        options = code.read("ptr", record, GroupField.OPTIONS)
        option = code.element(f"[{len(OptionField)} x i64]", options, index)
        value = c_call(
            code, "ptr", "PyDict_GetItem", group, code.read("ptr", option, OptionField.KEY)
        )
        as_expected = same(code, value, code.read("ptr", option, OptionField.EXPECTED))
        understood = code.variable("i1", as_expected)
        place = code.read("ptr", option, OptionField.NUMBER)
        with code.when(code.let(f"icmp ne ptr {place}, null")):
            number = code.variable(
                "double", code.read("double", option, OptionField.EXPECTED_NUMBER)
            )
            other = code.let(f"xor i1 {code.either(as_expected, same(code, value, 'null'))}, true")
            with code.when(other), code.when(is_a(code, value, known(float), offsets)):
                new = c_call(code, "double", "PyFloat_AsDouble", value)
                low, high = (
                    code.read("double", option, f) for f in (OptionField.LOW, OptionField.HIGH)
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
            code.write("i64", Verdict.REREAD, record, GroupField.CHANGED)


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
        code.read("i64", "%table", TableField.GROUP_COUNT),
        code.variable("i64", 0),
        code.variable("i64", 0),
    )
    require_list("%groups", count)
    with code.loop(0, count) as index:
        pair = code.element("[2 x i64]", code.read("ptr", "%table", TableField.GROUPS), index)
        group, record, members = (
            item_of(code, "List", "%groups", index),
            code.read("ptr", pair),
            code.read("i64", pair, 1),
        )
        params = c_call(code, "ptr", "PyDict_GetItem", group, known(_PARAMS))
        require_list(params, members)
        slots = code.element(
            "ptr", code.read("ptr", "%table", TableField.SLOTS), code.increase(first, members)
        )
        with code.loop(0, members) as position:
            weight = code.read("ptr", code.read("ptr", slots, position), SlotField.WEIGHT)
            require(
                code, same(code, item_of(code, "List", params, position), weight), Verdict.REGROUP
            )
        _check_options(code, group, record, offsets)
        changed = code.read("i64", record, GroupField.CHANGED)
        code.write("i64", code.integer("or", code.read("i64", verdict), changed), verdict)
    code.ending = f"ret i64 {code.read('i64', verdict)}"
    return code
