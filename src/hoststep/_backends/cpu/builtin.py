"""Makes machine code a Python builtin, which costs a fraction of a call through ctypes."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import Target
from hoststep._backends.llvm_text import Function, module, pointer

_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_definitions: list[_MethodDef] = []  # A builtin does not own its definition.


def start(count: int) -> tuple[Function, list[str]]:
    """A function with CPython's fast calling convention, and its arguments, which go unchecked."""
    code = Function(jit.header("ptr", "builtin", "ptr %self, ptr %arguments, i64 %count"))
    return code, [code.read("ptr", "%arguments", index) for index in range(count)]


def finish(code: Function, result: str, target: Target, *helpers: Function) -> Callable[..., int]:
    """Compiles it to return the i64 `result`."""
    code.ending = f"ret ptr {code.call('ptr', 'PyLong_FromLongLong', ('i64', result))}"
    source = module(code, *helpers)
    jit.link(ctypes.pythonapi, re.findall(r"@(_?Py\w+)", source))
    address = jit.load(source, target, jit.Effort.SOME)["builtin"]
    definition = _MethodDef(b"hoststep", address, _METH_FASTCALL)
    _definitions.append(definition)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    builtin: Callable[..., int] = new_builtin(ctypes.byref(definition), None, None)
    return builtin


@contextmanager
def releasing_gil(code: Function) -> Iterator[None]:
    thread = code.call("ptr", "PyEval_SaveThread")
    yield
    code.call("void", "PyEval_RestoreThread", ("ptr", thread))


def without_gil(address: int, target: Target) -> Callable[[bytes, int, int], int]:
    """For an `i64 (ptr, ptr, i64)` at `address`."""
    code, (first, second, third) = start(3)
    record = code.call("ptr", "PyBytes_AsString", ("ptr", first))
    data = code.call("ptr", "PyLong_AsVoidPtr", ("ptr", second))
    length = code.call("i64", "PyLong_AsLongLong", ("ptr", third))
    with releasing_gil(code):
        status = code.let(f"call i64 {pointer(address)}(ptr {record}, ptr {data}, i64 {length})")
    return finish(code, status, target)
