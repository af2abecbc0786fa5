"""Shows Python methods as a shared library, so that arguments really pass through ctypes."""

import ctypes
import inspect
import threading
from enum import IntEnum


class Status(IntEnum):
    """CUresult, as in cuda.h."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    INVALID_PTX = 218
    UNSUPPORTED_PTX_VERSION = 222
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    STREAM_CAPTURE_UNSUPPORTED = 900
    UNKNOWN = 999


class RefusedError(Exception):
    """Makes the call return a status."""


def require(condition, status=Status.INVALID_VALUE):
    if not condition:
        raise RefusedError(status)


class _Pointer(ctypes._CFuncPtr):
    """As a CDLL's function: it has no argtypes, so a bare Python int is cut to 32 bits."""

    _flags_ = ctypes._FUNCFLAG_CDECL
    _restype_ = ctypes.c_int
    errors = threading.local()

    def __call__(self, *arguments):
        try:
            return super().__call__(*arguments)
        finally:
            if error := vars(self.errors).pop("raised", None):
                raise error


class Library:
    """Each `cu...` method of `driver`. A parameter is 64 bits wide unless annotated otherwise."""

    def __init__(self, driver):
        self._driver = driver

    def __getitem__(self, name):
        return getattr(self, name)

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)
        method = getattr(self._driver, name)
        types = [
            ctypes.c_uint64 if parameter.annotation is parameter.empty else parameter.annotation
            for parameter in inspect.signature(method).parameters.values()
        ]

        def call(*arguments):
            try:
                self._driver.call(method, *arguments)
            except RefusedError as refusal:
                return refusal.args[0]
            except BaseException as error:  # No exception can cross a C function.
                _Pointer.errors.raised = error
                return Status.UNKNOWN
            return 0

        callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)
        function = _Pointer(ctypes.cast(callback, ctypes.c_void_p).value)
        function.callback, function.__name__ = callback, name
        setattr(self, name, function)
        return function
