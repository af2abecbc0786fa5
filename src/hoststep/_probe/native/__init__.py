"""Finds what the native probe needs inside torch and CPython, and compiles it."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import choose_target
from hoststep._backends.llvm_text import pointer
from hoststep._probe.native import builtins, objects, source

_LIBRARIES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_MOST_HANDLE_WORDS = 32
_POINTERS_IN_HANDLE = 8
_COUNTER_HALF_WORDS = 6
_TELLING_VERSION = 7
_LEAST_ADDRESS = 1 << 16


def _word(address: int, index: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * index).value


def _offset(name: str, limit: int, samples: list[tuple[int, int]]) -> int:
    """The first word that, from each sample's address, holds that sample's value."""
    for index in range(limit):
        if all(_word(address, index) == value for address, value in samples):
            return index
    raise LookupError(f"{name} is not where it was looked for")


def _version_offsets() -> tuple[int, int]:
    """A view shares its tensor's version counter and its storage, and `.data` only the storage."""
    tensor = torch.ones(1, device="cpu")
    for _ in range(_TELLING_VERSION):
        tensor.add_(1)
    kin = tensor, tensor.detach(), tensor.data
    for index in range(_POINTERS_IN_HANDLE):
        own, shared, other = (_word(relative._cdata, index) for relative in kin)
        if own == shared != other and other and min(own, other) > _LEAST_ADDRESS:
            versions = [
                list((ctypes.c_uint32 * _COUNTER_HALF_WORDS).from_address(at))
                for at in (own, other)
            ]
            return index, list(zip(*versions, strict=True)).index((tensor._version, 0))
    raise LookupError("a tensor's version is not where it was looked for")


class NativeProbe:
    """Making one raises if this torch or Python does not hold things as Python reports them."""

    def __init__(self) -> None:
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            plain = torch.ones(2, dtype=torch.complex64, device="cpu")
            tensors: list[Any] = [plain, plain.conj(), plain.conj().imag]
            versions = _version_offsets()
        words = object.__basicsize__ // 8
        self._offsets = objects.Offsets(
            _offset("an object's class", words, [(id(x), id(type(x))) for x in (plain, 0.5, "")]),
            _offset("a tensor's handle", words + 2, [(id(t), t._cdata) for t in tensors]),
            _offset(
                "a tensor's dispatch keys",
                _MOST_HANDLE_WORDS,
                [(t._cdata, torch._C._dispatch_keys(t).raw_repr()) for t in tensors],
            ),
            *versions,
        )
        if hash(plain) != id(plain):
            raise LookupError("a tensor's hash is not its id")
        library = (
            Path(torch.__file__).parent / "lib" / _LIBRARIES.get(sys.platform, "libtorch_cpu.so")
        )
        self._torch = ctypes.CDLL(str(library))
        jit.link(self._torch, objects.TORCH_FUNCTIONS)
        jit.link(ctypes.pythonapi, objects.PYTHON_FUNCTIONS)
        entries = jit.load(source.source(self._offsets), choose_target("generic"), jit.Effort.SOME)
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.py_object] * 5)
        self.call: Callable[..., int] = signature(entries["probe"])
        self.bump: Callable[[list[Tensor]], object] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
            entries["bump_all"]
        )
        self._entries = {name: pointer(address) for name, address in entries.items()}
        self.dtype_code = cache(self._dtype_code)

    @cached_property
    def update(self) -> Callable[..., int]:
        """Probes and runs a table's one slot, given a `CallRecord` record, tensors and numbers."""
        return builtins.update(self._entries)

    @cached_property
    def claim(self) -> Callable[[Tensor, int], int]:
        """Given a tensor and its item size: its address, or zero unless it is contiguous, plain
        and on the CPU. With an address, autograd has been told of a write.
        """
        keys = []
        for inference in False, True:
            with torch._C.DisableTorchFunction(), torch.inference_mode(inference):
                keys.append(self.dispatch_keys(torch.empty(1, device="cpu")))
        return builtins.claim(self._entries, self._offsets, keys)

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
    except (AttributeError, LookupError, OSError, ValueError) as error:
        return str(error)
