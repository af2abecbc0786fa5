"""Finds what the native probe needs inside torch and CPython, and compiles it."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import choose_target
from hoststep._step.probe import source

_LIBRARIES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_MOST_HANDLE_WORDS = 32


def _word(address: int, index: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * index).value


def _offset(name: str, limit: int, samples: list[tuple[int, int]]) -> int:
    """The first word that, from each sample's address, holds that sample's value."""
    for index in range(limit):
        if all(_word(address, index) == value for address, value in samples):
            return index
    raise LookupError(f"{name} is not where it was looked for")


class NativeProbe:
    """Making one raises if this torch or Python does not hold things as Python reports them."""

    def __init__(self) -> None:
        with torch._C.DisableTorchFunction():
            plain = torch.ones(2, dtype=torch.complex64, device="cpu")
            tensors: list[Any] = [plain, plain.conj(), plain.conj().imag]
        words = object.__basicsize__ // 8
        self._offsets = source.Offsets(
            _offset("an object's class", words, [(id(x), id(type(x))) for x in (plain, 0.5, "")]),
            _offset("a tensor's handle", words + 2, [(id(t), t._cdata) for t in tensors]),
            _offset(
                "a tensor's dispatch keys",
                _MOST_HANDLE_WORDS,
                [(t._cdata, torch._C._dispatch_keys(t).raw_repr()) for t in tensors],
            ),
        )
        if hash(plain) != id(plain):
            raise LookupError("a tensor's hash is not its id")
        library = (
            Path(torch.__file__).parent / "lib" / _LIBRARIES.get(sys.platform, "libtorch_cpu.so")
        )
        self._torch = ctypes.CDLL(str(library))
        jit.link(self._torch, source.TORCH_FUNCTIONS)
        jit.link(ctypes.pythonapi, source.PYTHON_FUNCTIONS)
        address = jit.load(source.source(self._offsets), choose_target("generic"))["probe"]
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.py_object] * 5)
        self.call: Callable[..., int] = signature(address)
        self.dtype_code = cache(self._dtype_code)

    def dispatch_keys(self, tensor: Tensor) -> int:
        return _word(tensor._cdata, self._offsets.keys_in_handle)

    def _dtype_code(self, dtype: torch.dtype) -> int:
        sample, code = torch.empty(0, dtype=dtype, device="cpu"), ctypes.c_int32()
        handle = ctypes.c_void_p(sample._cdata)
        self._torch.aoti_torch_get_dtype(ctypes.byref(handle), ctypes.byref(code))
        return code.value


@cache
def find() -> NativeProbe | str:
    """The probe, or why there is none."""
    try:
        return NativeProbe()
    except (AttributeError, LookupError, OSError) as error:
        return str(error)
