"""The native probe's entry points. They run with the GIL."""

from hoststep._backends import Work
from hoststep._backends.cpu import jit
from hoststep._backends.llvm_text import Function, module
from hoststep._step.probe.native.groups import check_groups
from hoststep._step.probe.native.hints import prefetch_slots
from hoststep._step.probe.native.objects import (
    ABSENT,
    DIFFERS,
    FAILED,
    FITS,
    Offsets,
    c_call,
    function,
    item_of,
    known,
    require,
    same,
)
from hoststep._step.probe.native.spans import check_overlap, overlap_verdict
from hoststep._step.probe.native.tensors import check_slot, check_tensor
from hoststep._step.probe.records import (
    CallField,
    Role,
    SlotField,
    TableField,
    Verdict,
    WatchField,
)


def _probe(offsets: Offsets) -> Function:
    code = function(
        "probe",
        "ptr %table, ptr %groups, ptr %states, ptr %given, ptr %held, ptr %written",
        "external",
    )

    def append(array: TableField, index: str, value: str) -> None:
        code.write("i64", value, code.read("ptr", "%table", array), index)

    with code.when(code.let(f"icmp ne ptr %groups, {known(None)}")):
        outcome = code.let("call i64 @check_groups(ptr %table, ptr %groups)")
        code.give_back(code.integer("icmp ne", outcome, 0), f"i64 {outcome}")
    spans = code.read("ptr", "%table", TableField.SPANS)
    cursor, verdict = code.variable("ptr", spans), code.variable("i64", 0)
    active, differing = (
        code.element("i64", "%table", f)
        for f in (TableField.ACTIVE_COUNT, TableField.DIFFERING_COUNT)
    )
    code.write("i64", 0, active)
    code.write("i64", 0, differing)
    slots, total = (
        code.read("ptr", "%table", TableField.SLOTS),
        code.read("i64", "%table", TableField.SLOT_COUNT),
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
            append(TableField.ACTIVE, place, index)
            append(TableField.ROWS, place, code.read("i64", slot, SlotField.ROW))
            own = code.read("i64", slot, SlotField.VERDICT)
            code.write("i64", code.integer("or", code.read("i64", verdict), own), verdict)
        with code.when(code.integer("icmp eq", outcome, DIFFERS)):
            append(TableField.DIFFERING, code.increase(differing), index)
    code.give_back(
        code.integer("icmp ne", code.read("i64", differing), 0), f"i64 {Verdict.DIFFERS}"
    )
    tangled = overlap_verdict(code, "%table", cursor)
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
    code = function("bump_all", "ptr %written", "external")
    with code.loop(0, c_call(code, "i64", "PyList_Size", "%written")) as index:
        code.let(f"call i64 @bump(ptr {item_of(code, 'List', '%written', index)})")
    code.ending = "ret i64 0"
    return code


def _update_one() -> Function:
    """Gives a verdict, and with zero has updated. The tuple keeps the tensors alive."""
    code = function("update_one", "ptr %call, ptr %tensors, ptr %numbers")
    table = code.read("ptr", "%call", CallField.TABLE)
    slot = code.read("ptr", code.read("ptr", table, TableField.SLOTS))
    spans = code.read("ptr", table, TableField.SPANS)
    cursor = code.variable("ptr", spans)
    arguments = slot, known(None), "%tensors", "null", "null", cursor
    outcome = code.let(f"call i64 @check_slot({', '.join(f'ptr {x}' for x in arguments)})")
    require(code, code.integer("icmp eq", outcome, FITS), Verdict.DIFFERS)
    verdict = code.integer(
        "or", overlap_verdict(code, table, cursor), code.read("i64", slot, SlotField.VERDICT)
    )
    code.give_back(code.integer("icmp ne", verdict, 0), f"i64 {verdict}")
    with code.loop(0, c_call(code, "i64", "PyTuple_Size", "%numbers")) as index:
        number = c_call(
            code, "double", "PyFloat_AsDouble", item_of(code, "Tuple", "%numbers", index)
        )
        limits = code.element("[2 x double]", code.read("ptr", "%call", CallField.LIMITS), index)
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
        code.write("double", number, code.read("ptr", "%call", CallField.NUMBERS), index)
    with code.loop(0, code.read("i64", slot, SlotField.WATCH_COUNT)) as index:
        watch = code.element(
            f"[{len(WatchField)} x i64]", code.read("ptr", slot, SlotField.WATCHES), index
        )
        with code.when(
            code.integer("icmp eq", code.read("i64", watch, WatchField.ROLE), Role.WRITTEN)
        ):
            code.let(f"call i64 @bump(ptr {item_of(code, 'Tuple', '%tensors', index)})")
    launch, workshop = (
        code.read("ptr", "%call", f) for f in (CallField.LAUNCH, CallField.WORKSHOP)
    )
    rows, work = code.element("ptr", slot, SlotField.ROW), Work.STEP | Work.IN_A_ROW
    thread = c_call(code, "ptr", "PyEval_SaveThread")
    job = f"ptr {workshop}, ptr {rows}, i64 1, i64 {work}, double 1.0, double 1.0"
    code.let(f"call i64 {launch}({job})")
    c_call(code, "void", "PyEval_RestoreThread", thread)
    code.ending = "ret i64 0"
    return code


def _update_builtin() -> Function:
    code = Function(jit.header("ptr", "update", "ptr %self, ptr %arguments, i64 %count"))
    address, tensors, numbers = (code.read("ptr", "%arguments", index) for index in range(3))
    call = c_call(code, "ptr", "PyLong_AsVoidPtr", address)
    verdict = code.let(f"call i64 @update_one(ptr {call}, ptr {tensors}, ptr {numbers})")
    code.give_back(
        code.let(f"icmp ne ptr {c_call(code, 'ptr', 'PyErr_Occurred')}, null"), "ptr null"
    )
    code.ending = f"ret ptr {code.call('ptr', 'PyLong_FromLongLong', ('i64', verdict))}"
    return code


def source(offsets: Offsets) -> str:
    """@probe and @bump_all for ctypes, and @update for a builtin."""
    checks = check_groups(offsets), check_slot(offsets), check_tensor(offsets), check_overlap()
    return module(
        _probe(offsets), _bump_all(), _update_builtin(), _update_one(), _bump(offsets), *checks
    )
