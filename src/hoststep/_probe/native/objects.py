"""What the native probe's parts share: reaching Python's objects from emitted code."""

from typing import NamedTuple

from hoststep._backends.cpu import jit
from hoststep._backends.llvm_text import Function, pointer

PYTHON_FUNCTIONS = (
    "PyDict_GetItem",
    "PyDict_Next",
    "PyDict_Size",
    "PyFloat_AsDouble",
    "PyList_Append",
    "PyList_GetItem",
    "PyList_Size",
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
FITS, DIFFERS, ABSENT, FAILED = 0, 1, 2, -1


class Offsets(NamedTuple):
    """In words."""

    type_in_object: int
    handle_in_tensor: int
    keys_in_handle: int
    counter_in_handle: int
    version_in_counter: int
    """In 32-bit words."""


def function(name: str, parameters: str) -> Function:
    return Function(jit.header("i64", name, parameters))


def known(thing: object) -> str:
    return pointer(id(thing))


def c_call(code: Function, result: str, name: str, *addresses: str) -> str:
    return code.call(result, name, *(("ptr", address) for address in addresses))


def item_of(code: Function, kind: str, sequence: str, index: str) -> str:
    """An index out of range gives null, and sets Python's error."""
    item = code.call("ptr", f"Py{kind}_GetItem", ("ptr", sequence), ("i64", index))
    code.give_back(same(code, item, "null"), f"i64 {FAILED}")
    return item


def same(code: Function, one: str, other: str) -> str:
    return code.let(f"icmp eq ptr {one}, {other}")


def is_a(code: Function, thing: str, kind: str, offsets: Offsets) -> str:
    return same(code, code.read("ptr", thing, offsets.type_in_object), kind)


def require(code: Function, condition: str, otherwise: int = DIFFERS) -> None:
    code.give_back(code.let(f"xor i1 {condition}, true"), f"i64 {otherwise}")


def keep(code: Function, keeper: str, thing: str) -> str:
    """Whether that failed."""
    failed = code.variable("i32", 0)
    with code.when(code.let(f"icmp ne ptr {keeper}, null")):
        code.write("i32", c_call(code, "i32", "PyList_Append", keeper, thing), failed)
    return code.let(f"icmp ne i32 {code.read('i32', failed)}, 0")
