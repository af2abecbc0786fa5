"""The native probe. It runs with the GIL, and reads tensors through torch's C shim.

It trusts nothing from the step before: each object is found afresh, and compared with its watch.
"""

from typing import NamedTuple

from hoststep._backends import Work
from hoststep._backends.cpu import jit
from hoststep._backends.llvm_text import Function, module
from hoststep._step.probe.records import (
    HINTED_WATCHES,
    HINTS_EACH,
    SLOT_WORDS,
    CallField,
    GroupField,
    OptionField,
    Role,
    SlotField,
    TableField,
    Verdict,
    WatchField,
)

PYTHON_FUNCTIONS = (
    "PyDict_GetItem",
    "PyDict_Size",
    "PyErr_Occurred",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyFloat_AsDouble",
    "PyList_Append",
    "PyList_GetItem",
    "PyList_Size",
    "PyLong_AsVoidPtr",
    "PyLong_FromLongLong",
    "PyObject_GetAttr",
    "PyTuple_GetItem",
    "PyTuple_Size",
    "Py_DecRef",
    "_PyDict_GetItem_KnownHash",
)
_SHIM = (
    "data_ptr",
    "device_index",
    "dim",
    "dtype",
    "sizes",
    "storage_offset",
    "storage_size",
    "strides",
)
TORCH_FUNCTIONS = tuple(f"aoti_torch_get_{name}" for name in _SHIM)
_GRAD, _PARAMS = "grad", "params"
_LINE = 64
_SLOTS_AHEAD = 2
_STORAGE_IN_HANDLE, _KEYS_IN_DICT = 2, 4  # Only for prefetching, so it does no harm if they move.
_FITS, _DIFFERS, _ABSENT, _FAILED = 0, 1, 2, -1


class Offsets(NamedTuple):
    """In words."""

    type_in_object: int
    handle_in_tensor: int
    keys_in_handle: int
    counter_in_handle: int
    version_in_counter: int
    """In 32-bit words."""


def _function(name: str, parameters: str, linkage: str = "internal") -> Function:
    return Function(f"define {linkage} i64 @{name}({parameters}) {jit.ATTRIBUTES}")


def _object(thing: object) -> str:
    return f"inttoptr (i64 {id(thing)} to ptr)"


def _python(code: Function, result: str, name: str, *pointers: str) -> str:
    return code.call(result, name, *(("ptr", pointer) for pointer in pointers))


def _item(code: Function, kind: str, sequence: str, index: str) -> str:
    """An index out of range gives null, and sets Python's error."""
    item = code.call("ptr", f"Py{kind}_GetItem", ("ptr", sequence), ("i64", index))
    code.give_back(_same(code, item, "null"), f"i64 {_FAILED}")
    return item


def _same(code: Function, one: str, other: str) -> str:
    return code.let(f"icmp eq ptr {one}, {other}")


def _is_a(code: Function, thing: str, kind: str, offsets: Offsets) -> str:
    return _same(code, code.read("ptr", thing, offsets.type_in_object), kind)


def _require(code: Function, condition: str, otherwise: int = _DIFFERS) -> None:
    code.give_back(code.let(f"xor i1 {condition}, true"), f"i64 {otherwise}")


def _check_tensor(offsets: Offsets) -> Function:
    """Writes the tensor's address if it fits its watch."""
    code = _function("check_tensor", "ptr %watch, ptr %tensor, ptr %address")
    answer = code.variable("i64")

    def expect(found: str, field: WatchField, type: str = "i64") -> None:
        wanted = code.read("i64", "%watch", field)
        found = found if type == "i64" else code.let(f"sext {type} {found} to i64")
        _require(code, code.integer("icmp eq", found, wanted))

    def ask(name: str, type: str = "i64") -> str:
        failed = _python(code, "i32", f"aoti_torch_get_{name}", handle, answer)
        _require(code, code.let(f"icmp eq i32 {failed}, 0"))
        return code.read(type, answer)

    def expect_words(found: str, wanted: str, length: str) -> None:
        with code.loop(0, length) as index:
            pair = (code.read("i64", words, index) for words in (found, wanted))
            _require(code, code.integer("icmp eq", *pair))

    code.give_back(_same(code, "%tensor", "null"), f"i64 {_DIFFERS}")
    expect(code.read("i64", "%tensor", offsets.type_in_object), WatchField.CLASS)
    handle = code.element("ptr", "%tensor", offsets.handle_in_tensor)
    # The keys tell the kind of device, the layout, and every lazy or storage-less kind of tensor.
    keys = code.read("i64", code.read("ptr", handle), offsets.keys_in_handle)
    expect(keys, WatchField.DISPATCH_KEYS)
    expect(ask("dtype", "i32"), WatchField.DTYPE, "i32")
    with code.when(
        code.integer("icmp sge", code.read("i64", "%watch", WatchField.DEVICE_INDEX), 0)
    ):
        expect(ask("device_index", "i32"), WatchField.DEVICE_INDEX, "i32")
    dimensions, shape = ask("dim"), code.read("ptr", "%watch", WatchField.SHAPE)
    expect(dimensions, WatchField.DIMENSIONS)
    strides = code.element("i64", shape, dimensions)
    expect_words(ask("sizes", "ptr"), shape, dimensions)
    expect_words(ask("strides", "ptr"), strides, dimensions)
    extent = code.read("i64", "%watch", WatchField.EXTENT)
    code.write("i64", 0, "%address")
    with code.when(code.integer("icmp ne", extent, 0)):
        # An address alone proves nothing: a storage that has shrunk can lie where a larger one did.
        item_size = code.read("i64", "%watch", WatchField.ITEM_SIZE)
        start = code.integer("mul", ask("storage_offset"), item_size)
        _require(
            code, code.integer("icmp sle", code.integer("add", start, extent), ask("storage_size"))
        )
        address = ask("data_ptr")
        _require(code, code.integer("icmp ugt", address, start))
        code.write("i64", address, "%address")
        content, length = (
            code.element("i64", strides, dimensions),
            code.read("i64", "%watch", WatchField.CONTENT_LENGTH),
        )
        expect_words(code.read("ptr", "%address"), content, length)
    code.ending = f"ret i64 {_FITS}"
    return code


def _keep(code: Function, keeper: str, thing: str) -> str:
    """Whether that failed."""
    failed = code.variable("i32", 0)
    with code.when(code.let(f"icmp ne ptr {keeper}, null")):
        code.write("i32", _python(code, "i32", "PyList_Append", keeper, thing), failed)
    return code.let(f"icmp ne i32 {code.read('i32', failed)}, 0")


def _hints(code: Function, slot: str, index: str | int) -> str:
    """The first are for the state dict, and the next for each watch."""
    return code.element(f"[{HINTS_EACH} x ptr]", code.element("ptr", slot, SlotField.HINTS), index)


def _leave_hints(code: Function, index: str, tensor: str, offsets: Offsets) -> None:
    with code.when(code.integer("icmp slt", index, HINTED_WATCHES)):
        hints = _hints(code, "%slot", code.integer("add", index, 1))
        handle = code.read("ptr", tensor, offsets.handle_in_tensor)
        inside = (
            code.read("ptr", handle, i) for i in (_STORAGE_IN_HANDLE, offsets.counter_in_handle)
        )
        for place, hint in enumerate((tensor, handle, *inside)):
            code.write("ptr", hint, hints, place)


def _prefetch(code: Function, address: str, size: int = 1) -> None:
    for offset in range(0, size, _LINE):
        line, manner = code.element("i8", address, offset), (("i32", 0), ("i32", 3), ("i32", 1))
        code.call("void", "llvm.prefetch.p0", ("ptr", line), *manner)


def _prefetch_slots(code: Function, slots: str, index: str, count: str, offsets: Offsets) -> None:
    """After a pass over the weights, a slot's objects are some forty lines out of the cache."""
    near, far = (
        code.read(
            "ptr", slots, code.smaller(code.integer("add", index, n), code.integer("sub", count, 1))
        )
        for n in (_SLOTS_AHEAD, 2 * _SLOTS_AHEAD)
    )
    _prefetch(code, far, 8 * SLOT_WORDS + _LINE)
    for field, size in (SlotField.ROW, 3 * _LINE), (SlotField.ADDRESSES, 2 * _LINE):
        _prefetch(code, code.read("ptr", near, field), size)
    for place, size in enumerate((_LINE, 3 * _LINE)):
        _prefetch(code, code.read("ptr", _hints(code, near, 0), place), size)
    watches = code.smaller(code.read("i64", near, SlotField.WATCH_COUNT), HINTED_WATCHES)
    with code.loop(0, watches) as watch:
        hints = _hints(code, near, code.integer("add", watch, 1))
        for place, size in enumerate((1, 8 * offsets.keys_in_handle + _LINE, 2 * _LINE, 1)):
            _prefetch(code, code.read("ptr", hints, place), size)


def _check_slot(offsets: Offsets) -> Function:
    """Appends each tensor's first and last byte, doubled and marked if written, at `cursor`."""
    code = _function(
        "check_slot", "ptr %slot, ptr %states, ptr %given, ptr %held, ptr %written, ptr %cursor"
    )
    weight, count = (
        code.read("ptr", "%slot", SlotField.WEIGHT),
        code.read("i64", "%slot", SlotField.WATCH_COUNT),
    )
    grad, state = code.variable("ptr", "null"), code.variable("ptr", "null")
    searching = _same(code, "%given", _object(None))
    length = code.read("i64", "%slot", SlotField.STATE_LENGTH)
    with code.when(searching):
        code.give_back(_same(code, "%states", _object(None)), f"i64 {_ABSENT}")
        found = _python(code, "ptr", "PyObject_GetAttr", weight, _object(_GRAD))
        code.give_back(_same(code, found, "null"), f"i64 {_FAILED}")
        failed = _keep(code, "%held", found)
        _python(code, "void", "Py_DecRef", found)
        code.give_back(failed, f"i64 {_FAILED}")
        code.give_back(_same(code, found, _object(None)), f"i64 {_ABSENT}")
        code.write("ptr", found, grad)
        _require(code, code.integer("icmp ne", length, 0))
        # A tensor's hash is its id, but asking for it would run Python code.
        known_hash = ("i64", code.read("i64", "%slot", SlotField.WEIGHT))
        found = code.call(
            "ptr", "_PyDict_GetItem_KnownHash", ("ptr", "%states"), ("ptr", weight), known_hash
        )
        code.give_back(_same(code, found, "null"), f"i64 {_DIFFERS}")
        code.write("ptr", found, state)
    watches = code.read("ptr", "%slot", SlotField.WATCHES)
    code.give_back(_same(code, watches, "null"), f"i64 {_DIFFERS}")
    with code.when(code.let(f"xor i1 {searching}, true")):
        _require(
            code, code.integer("icmp eq", _python(code, "i64", "PyTuple_Size", "%given"), count)
        )
    with code.loop(0, count) as index:
        watch = code.element(f"[{len(WatchField)} x i64]", watches, index)
        is_grad = code.integer("icmp eq", index, 1)
        tensor = code.variable("ptr", code.choose(is_grad, code.read("ptr", grad), weight, "ptr"))
        with code.when(code.both(searching, code.integer("icmp sgt", index, 1))):
            key = code.read("ptr", watch, WatchField.KEY)
            code.write(
                "ptr", _python(code, "ptr", "PyDict_GetItem", code.read("ptr", state), key), tensor
            )
        with code.when(code.let(f"xor i1 {searching}, true")):
            code.write("ptr", _item(code, "Tuple", "%given", index), tensor)
        found, role = code.read("ptr", tensor), code.read("i64", watch, WatchField.ROLE)
        addresses = code.read("ptr", "%slot", SlotField.ADDRESSES)
        place = code.element("i64", addresses, code.read("i64", watch, WatchField.PLACE))
        outcome = code.let(f"call i64 @check_tensor(ptr {watch}, ptr {found}, ptr {place})")
        _require(code, code.integer("icmp eq", outcome, _FITS))
        _leave_hints(code, index, found, offsets)
        keeper = code.choose(
            code.integer("icmp eq", role, Role.WRITTEN), "%written", "%held", "ptr"
        )
        code.give_back(_keep(code, keeper, found), f"i64 {_FAILED}")
        address, second = code.read("i64", place), code.read("ptr", "%slot", SlotField.NORM_ADDRESS)
        with code.when(code.both(is_grad, code.let(f"icmp ne ptr {second}, null"))):
            code.write("i64", address, second)
        extent = code.read("i64", watch, WatchField.EXTENT)
        with code.when(code.integer("icmp ne", extent, 0)):
            span, end = code.read("ptr", "%cursor"), code.integer("add", address, extent)
            mark = code.choose(code.integer("icmp eq", role, Role.READ), 0, 1)
            code.write("i64", address, span)
            code.write("i64", code.integer("or", code.integer("shl", end, 1), mark), span, 1)
            code.write("ptr", code.element("i64", span, 2), "%cursor")
    with code.when(searching):  # A key that has been added may hold a moment in another format.
        _require(
            code,
            code.integer(
                "icmp eq", _python(code, "i64", "PyDict_Size", code.read("ptr", state)), length
            ),
        )
        for which, hint in enumerate(
            (found := code.read("ptr", state), code.read("ptr", found, _KEYS_IN_DICT))
        ):
            code.write("ptr", hint, _hints(code, "%slot", 0), which)
    code.ending = f"ret i64 {_FITS}"
    return code


def _check_options(code: Function, group: str, record: str, offsets: Offsets) -> None:
    with code.loop(0, code.read("i64", record, GroupField.OPTION_COUNT)) as index:
        options = code.read("ptr", record, GroupField.OPTIONS)
        option = code.element(f"[{len(OptionField)} x i64]", options, index)
        value = _python(
            code, "ptr", "PyDict_GetItem", group, code.read("ptr", option, OptionField.KEY)
        )
        as_expected = _same(code, value, code.read("ptr", option, OptionField.EXPECTED))
        understood = code.variable("i1", as_expected)
        place = code.read("ptr", option, OptionField.NUMBER)
        with code.when(code.let(f"icmp ne ptr {place}, null")):
            number = code.variable(
                "double", code.read("double", option, OptionField.EXPECTED_NUMBER)
            )
            other = code.let(f"xor i1 {code.either(as_expected, _same(code, value, 'null'))}, true")
            with code.when(other), code.when(_is_a(code, value, _object(float), offsets)):
                new = _python(code, "double", "PyFloat_AsDouble", value)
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


def _check_groups(offsets: Offsets) -> Function:
    code = _function("check_groups", "ptr %table, ptr %groups")

    def require_list(thing: str, length: str) -> None:
        code.give_back(_same(code, thing, "null"), f"i64 {Verdict.REGROUP}")
        _require(code, _is_a(code, thing, _object(list), offsets), Verdict.REGROUP)
        _require(
            code,
            code.integer("icmp eq", _python(code, "i64", "PyList_Size", thing), length),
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
            _item(code, "List", "%groups", index),
            code.read("ptr", pair),
            code.read("i64", pair, 1),
        )
        params = _python(code, "ptr", "PyDict_GetItem", group, _object(_PARAMS))
        require_list(params, members)
        slots = code.element(
            "ptr", code.read("ptr", "%table", TableField.SLOTS), code.increase(first, members)
        )
        with code.loop(0, members) as position:
            weight = code.read("ptr", code.read("ptr", slots, position), SlotField.WEIGHT)
            _require(
                code, _same(code, _item(code, "List", params, position), weight), Verdict.REGROUP
            )
        _check_options(code, group, record, offsets)
        changed = code.read("i64", record, GroupField.CHANGED)
        code.write("i64", code.integer("or", code.read("i64", verdict), changed), verdict)
    code.ending = f"ret i64 {code.read('i64', verdict)}"
    return code


def _sorted_spans(code: Function) -> str:
    """A merge sort by first byte, with no branch that depends on an address."""
    pair = "<2 x i64>"
    source, merged = (
        code.variable("ptr", "%spans"),
        code.variable("ptr", code.element(pair, "%spans", "%count")),
    )
    width = code.variable("i64", 1)
    with code.forever() as done:
        half, old, new = code.read("i64", width), code.read("ptr", source), code.read("ptr", merged)
        code.leave_unless(code.integer("icmp slt", half, "%count"), done)
        whole = code.integer("shl", half, 1)
        with code.loop(0, "%count", whole) as first:
            middle, end = (
                code.smaller(code.integer("add", first, n), "%count") for n in (half, whole)
            )
            left, right = code.variable("i64", first), code.variable("i64", middle)
            with code.loop(first, end) as place:
                one, other = code.read("i64", left), code.read("i64", right)
                # Reading one pair past the end stays inside the room, and its value is not used.
                starts = (
                    code.read("i64", code.element(pair, old, index)) for index in (one, other)
                )
                in_order = code.either(
                    code.integer("icmp ule", *starts), code.integer("icmp eq", other, end)
                )
                from_left = code.let(
                    f"zext i1 {code.both(code.integer('icmp slt', one, middle), in_order)} to i64"
                )
                from_right = code.integer("xor", from_left, 1)
                taken = code.integer(
                    "add",
                    code.integer("mul", one, from_left),
                    code.integer("mul", other, from_right),
                )
                span = code.let(f"load {pair}, ptr {code.element(pair, old, taken)}, align 8")
                code.do(f"store {pair} {span}, ptr {code.element(pair, new, place)}, align 8")
                code.increase(left, from_left)
                code.increase(right, from_right)
        code.write("ptr", new, source)
        code.write("ptr", old, merged)
        code.write("i64", whole, width)
    return code.read("ptr", source)


def _check_overlap() -> Function:
    code = _function("check_overlap", "ptr %spans, i64 %count")
    spans, any_reach, written_reach = (
        _sorted_spans(code),
        code.variable("i64", 0),
        code.variable("i64", 0),
    )
    with code.loop(0, "%count") as index:
        span = code.element("[2 x i64]", spans, index)
        start, marked = code.read("i64", span), code.read("i64", span, 1)
        end, written = code.integer("lshr", marked, 1), code.let(f"trunc i64 {marked} to i1")
        reach = code.choose(written, code.read("i64", any_reach), code.read("i64", written_reach))
        start = code.integer("and", start, 2**63 - 1)  # As its end has lost that bit.
        code.give_back(code.integer("icmp ult", start, reach), f"i64 {Verdict.TANGLED}")
        for variable, new in (any_reach, end), (written_reach, code.choose(written, end, 0)):
            larger = code.call(
                "i64", "llvm.umax.i64", ("i64", code.read("i64", variable)), ("i64", new)
            )
            code.write("i64", larger, variable)
    code.ending = "ret i64 0"
    return code


def _overlap(code: Function, spans: str, cursor: str) -> str:
    ends = (code.let(f"ptrtoint ptr {end} to i64") for end in (code.read("ptr", cursor), spans))
    count = code.integer("lshr", code.integer("sub", *ends), 4)
    return code.let(f"call i64 @check_overlap(ptr {spans}, i64 {count})")


def _probe(offsets: Offsets) -> Function:
    code = _function(
        "probe",
        "ptr %table, ptr %groups, ptr %states, ptr %given, ptr %held, ptr %written",
        "external",
    )

    def append(array: TableField, index: str, value: str) -> None:
        code.write("i64", value, code.read("ptr", "%table", array), index)

    with code.when(code.let(f"icmp ne ptr %groups, {_object(None)}")):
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
        _prefetch_slots(code, slots, index, total, offsets)
        given = code.variable("ptr", "%given")
        with code.when(code.let(f"icmp ne ptr %given, {_object(None)}")):
            code.write("ptr", _item(code, "List", "%given", index), given)
        arguments = slot, "%states", code.read("ptr", given), "%held", "%written", cursor
        outcome = code.let(f"call i64 @check_slot({', '.join(f'ptr {x}' for x in arguments)})")
        code.give_back(code.integer("icmp eq", outcome, _FAILED), f"i64 {_FAILED}")
        with code.when(code.integer("icmp ne", outcome, _ABSENT)):
            place = code.increase(active)
            append(TableField.ACTIVE, place, index)
            append(TableField.ROWS, place, code.read("i64", slot, SlotField.ROW))
            own = code.read("i64", slot, SlotField.VERDICT)
            code.write("i64", code.integer("or", code.read("i64", verdict), own), verdict)
        with code.when(code.integer("icmp eq", outcome, _DIFFERS)):
            append(TableField.DIFFERING, code.increase(differing), index)
    code.give_back(
        code.integer("icmp ne", code.read("i64", differing), 0), f"i64 {Verdict.DIFFERS}"
    )
    tangled = _overlap(code, spans, cursor)
    code.ending = f"ret i64 {code.integer('or', code.read('i64', verdict), tangled)}"
    return code


def _bump(offsets: Offsets) -> Function:
    """For a tensor that has been probed. An inference tensor has no version."""
    code = _function("bump", "ptr %tensor")
    counter = code.read(
        "ptr", code.read("ptr", "%tensor", offsets.handle_in_tensor), offsets.counter_in_handle
    )
    with code.when(code.let(f"icmp ne ptr {counter}, null")):
        code.let(
            f"atomicrmw add ptr {code.element('i32', counter, offsets.version_in_counter)}, i32 1 monotonic"
        )
    code.ending = "ret i64 0"
    return code


def _bump_all() -> Function:
    code = _function("bump_all", "ptr %written", "external")
    with code.loop(0, _python(code, "i64", "PyList_Size", "%written")) as index:
        code.let(f"call i64 @bump(ptr {_item(code, 'List', '%written', index)})")
    code.ending = "ret i64 0"
    return code


def _update_one() -> Function:
    """Gives a verdict, and with zero has updated. The tuple keeps the tensors alive."""
    code = _function("update_one", "ptr %call, ptr %tensors, ptr %numbers")
    table = code.read("ptr", "%call", CallField.TABLE)
    slot = code.read("ptr", code.read("ptr", table, TableField.SLOTS))
    spans = code.read("ptr", table, TableField.SPANS)
    cursor = code.variable("ptr", spans)
    arguments = slot, _object(None), "%tensors", "null", "null", cursor
    outcome = code.let(f"call i64 @check_slot({', '.join(f'ptr {x}' for x in arguments)})")
    _require(code, code.integer("icmp eq", outcome, _FITS), Verdict.DIFFERS)
    verdict = code.integer(
        "or", _overlap(code, spans, cursor), code.read("i64", slot, SlotField.VERDICT)
    )
    code.give_back(code.integer("icmp ne", verdict, 0), f"i64 {verdict}")
    with code.loop(0, _python(code, "i64", "PyTuple_Size", "%numbers")) as index:
        number = _python(
            code, "double", "PyFloat_AsDouble", _item(code, "Tuple", "%numbers", index)
        )
        code.write("double", number, code.read("ptr", "%call", CallField.NUMBERS), index)
    _require(code, _same(code, _python(code, "ptr", "PyErr_Occurred"), "null"), _FAILED)
    with code.loop(0, code.read("i64", slot, SlotField.WATCH_COUNT)) as index:
        watch = code.element(
            f"[{len(WatchField)} x i64]", code.read("ptr", slot, SlotField.WATCHES), index
        )
        with code.when(
            code.integer("icmp eq", code.read("i64", watch, WatchField.ROLE), Role.WRITTEN)
        ):
            code.let(f"call i64 @bump(ptr {_item(code, 'Tuple', '%tensors', index)})")
    launch, workshop = (
        code.read("ptr", "%call", f) for f in (CallField.LAUNCH, CallField.WORKSHOP)
    )
    rows, work = code.element("ptr", slot, SlotField.ROW), Work.STEP | Work.IN_A_ROW
    thread = _python(code, "ptr", "PyEval_SaveThread")
    job = f"ptr {workshop}, ptr {rows}, i64 1, i64 {work}, double 1.0, double 1.0"
    code.let(f"call i64 {launch}({job})")
    _python(code, "void", "PyEval_RestoreThread", thread)
    code.ending = "ret i64 0"
    return code


def _update_builtin() -> Function:
    code = Function(f"define ptr @update(ptr %self, ptr %arguments, i64 %count) {jit.ATTRIBUTES}")
    address, tensors, numbers = (code.read("ptr", "%arguments", index) for index in range(3))
    call = _python(code, "ptr", "PyLong_AsVoidPtr", address)
    verdict = code.let(f"call i64 @update_one(ptr {call}, ptr {tensors}, ptr {numbers})")
    code.give_back(
        code.let(f"icmp ne ptr {_python(code, 'ptr', 'PyErr_Occurred')}, null"), "ptr null"
    )
    code.ending = f"ret ptr {code.call('ptr', 'PyLong_FromLongLong', ('i64', verdict))}"
    return code


def source(offsets: Offsets) -> str:
    """@probe and @bump_all for ctypes, and @update for a builtin."""
    checks = _check_groups(offsets), _check_slot(offsets), _check_tensor(offsets), _check_overlap()
    return module(
        _probe(offsets), _bump_all(), _update_builtin(), _update_one(), _bump(offsets), *checks
    )
