"""NVIDIA's driver API, through ctypes. Each call raises CudaError if it fails."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from hoststep._backends.gpu.cuda import system

CAPABILITY_ATTRIBUTES = 75, 76
JIT_ERROR_LOG_OPTIONS = 5, 6
"""The buffer, and its size."""
EVENT_DISABLE_TIMING = 2
NOT_READY = 600
STREAM_CAPTURE_IMPLICIT = 906

_HANDLE, _NEW_HANDLE, _NEW_INT = c_void_p, POINTER(c_void_p), POINTER(c_int)
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    # A name without its _v2 is an older function, with 32-bit addresses and sizes.
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_NEW_INT,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (_NEW_INT, c_int),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetAttribute": (_NEW_INT, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_NEW_HANDLE, c_int),
    "cuCtxGetCurrent": (_NEW_HANDLE,),
    "cuCtxPushCurrent_v2": (_HANDLE,),
    "cuCtxPopCurrent_v2": (_NEW_HANDLE,),
    "cuModuleLoadDataEx": (_NEW_HANDLE, c_void_p, c_uint, POINTER(c_int), POINTER(c_void_p)),
    "cuModuleGetFunction": (_NEW_HANDLE, _HANDLE, c_char_p),
    "cuLaunchKernel": (_HANDLE, *[c_uint] * 7, _HANDLE, POINTER(c_void_p), POINTER(c_void_p)),
    "cuMemHostAlloc": (_NEW_HANDLE, c_size_t, c_uint),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, _HANDLE),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, _HANDLE),
    "cuStreamIsCapturing": (_HANDLE, _NEW_INT),
    "cuStreamSynchronize": (_HANDLE,),
    "cuStreamWaitEvent": (_HANDLE, _HANDLE, c_uint),
    "cuEventCreate": (_NEW_HANDLE, c_uint),
    "cuEventRecord": (_HANDLE, _HANDLE),
    "cuEventQuery": (_HANDLE,),
}

_NO_COMPILER = (
    "hoststep's kernels need the driver's own PTX compiler: unset CUDA_DISABLE_PTX_JIT, and in a "
    "container make sure that libnvidia-ptxjitcompiler is mounted"
)
_ADVICE = {
    2: "torch.cuda.empty_cache() gives the driver back what torch holds and does not use",
    221: _NO_COMPILER,
    222: "Upgrade the NVIDIA driver",
    223: _NO_COMPILER,
}


class CudaError(RuntimeError):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class Driver:
    """Has a method for each of PROTOTYPES. Making one raises OSError if there is no driver."""

    def __init__(self) -> None:
        self._library = system.load_library()
        for name, arguments in PROTOTYPES.items():
            function = getattr(self._library, name)
            function.argtypes, function.restype = arguments, c_int
        self.cuInit(0)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in PROTOTYPES:
            raise AttributeError(name)
        function = getattr(self._library, name)

        def checked(*arguments: Any) -> None:
            if code := function(*arguments):
                raise self._error(name, code)

        setattr(self, name, checked)
        return checked

    def _error(self, call: str, code: int) -> CudaError:
        name, text = c_char_p(), c_char_p()  # Both stay null for a code that the driver lacks.
        self._library.cuGetErrorName(code, byref(name))
        self._library.cuGetErrorString(code, byref(text))
        meaning = b": ".join(filter(None, (name.value, text.value))).decode(errors="replace")
        message = f"{call} failed with CUDA error {code} ({meaning or 'unknown'})"
        return CudaError(". ".join(filter(None, (message, _ADVICE.get(code)))), code)

    def handle(self, name: str, *arguments: Any) -> int:
        """Calls a function whose first parameter takes a handle or an address, and gives that."""
        result = c_void_p()
        getattr(self, name)(byref(result), *arguments)
        return result.value or 0

    def number(self, name: str, *arguments: Any) -> int:
        result = c_int()
        getattr(self, name)(byref(result), *arguments)
        return result.value

    def name_of(self, device: int) -> str:
        name = ctypes.create_string_buffer(256)
        self.cuDeviceGetName(name, len(name), device)
        return name.value.decode(errors="replace")

    def has_happened(self, event: int) -> bool:
        code = self._library.cuEventQuery(event)
        if code not in (0, NOT_READY):
            raise self._error("cuEventQuery", code)
        return not code

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        code = self._library.cuStreamIsCapturing(stream, byref(status))
        if code not in (0, STREAM_CAPTURE_IMPLICIT):
            raise self._error("cuStreamIsCapturing", code)
        return bool(code or status.value)
