"""The native probe's entry points. They run with the GIL."""

from typing import Any

from hoststep._backends.llvm_text import Function, module
from hoststep._probe.native.groups import check_groups
from hoststep._probe.native.hints import prefetch_slots
from hoststep._probe.native.objects import (
    ABSENT,
    DIFFERS,
    FAILED,
    Offsets,
    c_call,
    function,
    item_of,
    known,
)
from hoststep._probe.native.spans import check_overlap, overlap_verdict
from hoststep._probe.native.tensors import check_slot, check_tensor
from hoststep._probe.records import (
    SlotRecord,
    TableRecord,
    Verdict,
    word_of,
)


def _probe(offsets: Offsets) -> Function:
    code = function(
        "probe",
        "ptr %table, ptr %groups, ptr %states, ptr %given, ptr %held, ptr %written",
    )

    def append(array: Any, index: str, value: str) -> None:
        code.write("i64", value, code.get("%table", array, "ptr"), index)

    with code.when(code.let(f"icmp ne ptr %groups, {known(None)}")):
        outcome = code.let("call i64 @check_groups(ptr %table, ptr %groups)")
        code.give_back(code.integer("icmp ne", outcome, 0), f"i64 {outcome}")
    spans = code.get("%table", TableRecord.spans, "ptr")
    cursor, verdict = code.variable("ptr", spans), code.variable("i64", 0)
    active, differing = (
        code.element("i64", "%table", word_of(f))
        for f in (TableRecord.active_count, TableRecord.differing_count)
    )
    code.write("i64", 0, active)
    code.write("i64", 0, differing)
    slots, total = (
        code.get("%table", TableRecord.slots, "ptr"),
        code.get("%table", TableRecord.slot_count),
    )
    with code.loop(0, total) as index:
        slot = code.read("ptr", slots, index)
        prefetch_slots(code, slots, index, total, offsets)
        given = code.variable("ptr", "%given")
        with code.when(code.let(f"icmp ne ptr %given, {known(None)}")):
            code.write("ptr", item_of(code, "List", "%given", index), given)
        arguments = slot, "%states", code.read("ptr", given), "%held", "%written", cursor
        outcome = code.let(f"call i64 @check_slot({', '.join(f'ptr {x}' for x in arguments)})")
        code.give_back(code.integer("icmp eq", outcome, FAILED), f"i64 {FAILED}")
        with code.when(code.integer("icmp ne", outcome, ABSENT)):
            place = code.increase(active)
            append(TableRecord.active, place, index)
            append(TableRecord.rows, place, code.get(slot, SlotRecord.row))
            own = code.get(slot, SlotRecord.verdict)
            code.write("i64", code.integer("or", code.read("i64", verdict), own), verdict)
        with code.when(code.integer("icmp eq", outcome, DIFFERS)):
            append(TableRecord.differing, code.increase(differing), index)
    code.give_back(
        code.integer("icmp ne", code.read("i64", differing), 0), f"i64 {Verdict.DIFFERS}"
    )
    tangled = overlap_verdict(code, "@check_overlap", "%table", cursor)
    code.ending = f"ret i64 {code.integer('or', code.read('i64', verdict), tangled)}"
    return code


def _bump(offsets: Offsets) -> Function:
    """For a tensor that has been probed. An inference tensor has no version."""
    code = function("bump", "ptr %tensor")
    counter = code.read(
        "ptr", code.read("ptr", "%tensor", offsets.handle_in_tensor), offsets.counter_in_handle
    )
    with code.when(code.let(f"icmp ne ptr {counter}, null")):
        version = code.element("i32", counter, offsets.version_in_counter)
        code.let(f"atomicrmw add ptr {version}, i32 1 monotonic")
    code.ending = "ret i64 0"
    return code


def _bump_all() -> Function:
    code = function("bump_all", "ptr %written")
    with code.loop(0, c_call(code, "i64", "PyList_Size", "%written")) as index:
        code.let(f"call i64 @bump(ptr {item_of(code, 'List', '%written', index)})")
    code.ending = "ret i64 0"
    return code


def source(offsets: Offsets) -> str:
    """@probe and @bump_all are for ctypes, and the rest for `builtins` too."""
    checks = check_groups(offsets), check_slot(offsets), check_tensor(offsets), check_overlap()
    return module(_probe(offsets), _bump_all(), _bump(offsets), *checks)
