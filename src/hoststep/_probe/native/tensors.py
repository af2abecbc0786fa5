"""The native probe's check of a slot's tensors, through torch's C shim.

It trusts nothing from the step before: each object is found afresh, and compared with its watch.
"""

import ctypes
from typing import Any

from hoststep._backends.llvm_text import Function
from hoststep._probe.native.hints import leave_hints, leave_state_hints
from hoststep._probe.native.objects import (
    ABSENT,
    DIFFERS,
    FAILED,
    FITS,
    Offsets,
    c_call,
    function,
    item_of,
    keep,
    known,
    require,
    same,
)
from hoststep._probe.records import (
    Role,
    SlotRecord,
    WatchRecord,
)

_GRAD = "grad"


class Shim:
    """Asks torch about one tensor. If it cannot answer, the function gives DIFFERS."""

    def __init__(self, code: Function, tensor: str, offsets: Offsets) -> None:
        self._code, self._answer = code, code.variable("i64")
        self._handle = code.element("ptr", tensor, offsets.handle_in_tensor)
        self.keys = code.read("i64", code.read("ptr", self._handle), offsets.keys_in_handle)
        """They tell the kind of device, the layout, and every lazy or storage-less kind."""

    def ask(self, name: str, type: str = "i64") -> str:
        code = self._code
        failed = c_call(code, "i32", f"aoti_torch_get_{name}", self._handle, self._answer)
        require(code, code.let(f"icmp eq i32 {failed}, 0"))
        return code.read(type, self._answer)

    def backed_address(self, extent: str, item_size: str) -> str:
        """An address alone proves nothing: a shrunk storage can lie where a larger one did."""
        code = self._code
        start = code.integer("mul", self.ask("storage_offset"), item_size)
        end = code.integer("add", start, extent)
        require(code, code.integer("icmp sle", end, self.ask("storage_size")))
        address = self.ask("data_ptr")
        require(code, code.integer("icmp ugt", address, start))
        return address


def check_tensor(offsets: Offsets) -> Function:
    """Writes the tensor's address if it fits its watch."""
    code = function("check_tensor", "ptr %watch, ptr %tensor, ptr %address")

    def expect(found: str, field: Any, type: str = "i64") -> None:
        wanted = code.get("%watch", field)
        found = found if type == "i64" else code.let(f"sext {type} {found} to i64")
        require(code, code.integer("icmp eq", found, wanted))

    def expect_words(found: str, wanted: str, length: str) -> None:
        with code.loop(0, length) as index:
            pair = (code.read("i64", words, index) for words in (found, wanted))
            require(code, code.integer("icmp eq", *pair))

    code.give_back(same(code, "%tensor", "null"), f"i64 {DIFFERS}")
    expect(code.read("i64", "%tensor", offsets.type_in_object), WatchRecord.kind)
    shim = Shim(code, "%tensor", offsets)
    expect(shim.keys, WatchRecord.dispatch_keys)
    expect(shim.ask("dtype", "i32"), WatchRecord.dtype, "i32")
    with code.when(code.integer("icmp sge", code.get("%watch", WatchRecord.device_index), 0)):
        expect(shim.ask("device_index", "i32"), WatchRecord.device_index, "i32")
    dimensions, shape = shim.ask("dim"), code.get("%watch", WatchRecord.shape, "ptr")
    expect(dimensions, WatchRecord.dimensions)
    strides = code.element("i64", shape, dimensions)
    expect_words(shim.ask("sizes", "ptr"), shape, dimensions)
    expect_words(shim.ask("strides", "ptr"), strides, dimensions)
    extent = code.get("%watch", WatchRecord.extent)
    code.write("i64", 0, "%address")
    with code.when(code.integer("icmp ne", extent, 0)):
        item_size = code.get("%watch", WatchRecord.item_size)
        code.write("i64", shim.backed_address(extent, item_size), "%address")
        content, length = (
            code.element("i64", strides, dimensions),
            code.get("%watch", WatchRecord.content_length),
        )
        expect_words(code.read("ptr", "%address"), content, length)
    code.ending = f"ret i64 {FITS}"
    return code


def check_slot(offsets: Offsets) -> Function:
    """Appends each tensor's first and last byte, doubled and marked if written, at `cursor`."""
    code = function(
        "check_slot", "ptr %slot, ptr %states, ptr %given, ptr %held, ptr %written, ptr %cursor"
    )
    weight, count = (
        code.get("%slot", SlotRecord.weight, "ptr"),
        code.get("%slot", SlotRecord.watch_count),
    )
    grad, state = code.variable("ptr", "null"), code.variable("ptr", "null")
    searching = same(code, "%given", known(None))
    length = code.get("%slot", SlotRecord.state_length)
    with code.when(searching):
        code.give_back(same(code, "%states", known(None)), f"i64 {ABSENT}")
        found = c_call(code, "ptr", "PyObject_GetAttr", weight, known(_GRAD))
        code.give_back(same(code, found, "null"), f"i64 {FAILED}")
        failed = keep(code, "%held", found)
        c_call(code, "void", "Py_DecRef", found)
        code.give_back(failed, f"i64 {FAILED}")
        code.give_back(same(code, found, known(None)), f"i64 {ABSENT}")
        code.write("ptr", found, grad)
        require(code, code.integer("icmp ne", length, 0))
        # A tensor's hash is its id, but asking for it would run Python code.
        known_hash = ("i64", code.get("%slot", SlotRecord.weight))
        found = code.call(
            "ptr", "_PyDict_GetItem_KnownHash", ("ptr", "%states"), ("ptr", weight), known_hash
        )
        code.give_back(same(code, found, "null"), f"i64 {DIFFERS}")
        code.write("ptr", found, state)
    watches = code.get("%slot", SlotRecord.watches, "ptr")
    code.give_back(same(code, watches, "null"), f"i64 {DIFFERS}")
    with code.when(code.let(f"xor i1 {searching}, true")):
        require(code, code.integer("icmp eq", c_call(code, "i64", "PyTuple_Size", "%given"), count))
    with code.loop(0, count) as index:
        watch = code.element(f"[{ctypes.sizeof(WatchRecord)} x i8]", watches, index)
        is_grad = code.integer("icmp eq", index, 1)
        tensor = code.variable("ptr", code.choose(is_grad, code.read("ptr", grad), weight, "ptr"))
        with code.when(code.both(searching, code.integer("icmp sgt", index, 1))):
            key = code.get(watch, WatchRecord.key, "ptr")
            code.write(
                "ptr", c_call(code, "ptr", "PyDict_GetItem", code.read("ptr", state), key), tensor
            )
        with code.when(code.let(f"xor i1 {searching}, true")):
            code.write("ptr", item_of(code, "Tuple", "%given", index), tensor)
        found, role = code.read("ptr", tensor), code.get(watch, WatchRecord.role)
        addresses = code.get("%slot", SlotRecord.addresses, "ptr")
        place = code.element("i64", addresses, code.get(watch, WatchRecord.place))
        outcome = code.let(f"call i64 @check_tensor(ptr {watch}, ptr {found}, ptr {place})")
        require(code, code.integer("icmp eq", outcome, FITS))
        leave_hints(code, index, found, offsets)
        keeper = code.choose(
            code.integer("icmp eq", role, Role.WRITTEN), "%written", "%held", "ptr"
        )
        code.give_back(keep(code, keeper, found), f"i64 {FAILED}")
        address = code.read("i64", place)
        extent = code.get(watch, WatchRecord.extent)
        with code.when(code.integer("icmp ne", extent, 0)):
            span, end = code.read("ptr", "%cursor"), code.integer("add", address, extent)
            mark = code.choose(code.integer("icmp eq", role, Role.READ), 0, 1)
            code.write("i64", address, span)
            code.write("i64", code.integer("or", code.integer("shl", end, 1), mark), span, 1)
            code.write("ptr", code.element("i64", span, 2), "%cursor")
    with code.loop(0, code.get("%slot", SlotRecord.link_words), 2) as word:
        link = code.element("i64", code.get("%slot", SlotRecord.links, "ptr"), word)
        addresses = code.get("%slot", SlotRecord.addresses, "ptr")
        address = code.read("i64", addresses, code.read("i64", link))
        code.write("i64", address, code.read("ptr", link, 1))
    with code.when(searching):  # A key that has been added may hold a moment in another format.
        require(
            code,
            code.integer(
                "icmp eq", c_call(code, "i64", "PyDict_Size", code.read("ptr", state)), length
            ),
        )
        leave_state_hints(code, code.read("ptr", state))
    code.ending = f"ret i64 {FITS}"
    return code
