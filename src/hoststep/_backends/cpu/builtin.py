"""Makes machine code a Python builtin, which costs a fraction of a call through ctypes."""

import ctypes
from collections.abc import Callable

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import Target
from hoststep._backends.llvm_text import Function

_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_definitions: list[_MethodDef] = []  # A builtin does not own its definition.


def as_builtin(address: int) -> Callable[..., int]:
    """For a function with CPython's fast calling convention."""
    definition = _MethodDef(b"hoststep", address, _METH_FASTCALL)
    _definitions.append(definition)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    builtin: Callable[..., int] = new_builtin(ctypes.byref(definition), None, None)
    return builtin


def _call(code: Function, result: str, name: str, argument: str = "") -> str:
    """Calls a function of CPython's stable ABI."""
    address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    call = f"call {result} inttoptr (i64 {address} to ptr)({argument})"
    if result != "void":
        return code.let(call)
    code.do(call)
    return ""


def without_gil(address: int, target: Target) -> Callable[[bytes, int, int], int]:
    """For an `i64 (ptr, ptr, i64)` at `address`. The arguments' number and types go unchecked."""
    code = Function(jit.header("ptr", "builtin", "ptr %self, ptr %arguments, i64 %count"))
    first, second, third = (f"ptr {code.read('ptr', '%arguments', index)}" for index in range(3))
    record = _call(code, "ptr", "PyBytes_AsString", first)
    data = _call(code, "ptr", "PyLong_AsVoidPtr", second)
    length = _call(code, "i64", "PyLong_AsLongLong", third)
    thread = _call(code, "ptr", "PyEval_SaveThread")
    status = code.let(
        f"call i64 inttoptr (i64 {address} to ptr)(ptr {record}, ptr {data}, i64 {length})"
    )
    _call(code, "void", "PyEval_RestoreThread", f"ptr {thread}")
    result = _call(code, "ptr", "PyLong_FromLongLong", f"i64 {status}")

    code.ending = f"ret ptr {result}"
    return as_builtin(jit.load(code.text(), target)["builtin"])
