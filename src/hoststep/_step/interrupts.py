"""Keeps signal handlers from running between an update and its bookkeeping."""

import _signal  # type: ignore[import-not-found]
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())
_SIGACTION_BYTES = 256  # More than any system's struct has.

if sys.platform == "win32":
    _word = ctypes.c_void_p
    _get = ctypes.PYFUNCTYPE(_word, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    _set = ctypes.PYFUNCTYPE(_word, ctypes.c_int, _word)(("PyOS_setsig", ctypes.pythonapi))
else:
    _sigaction = ctypes.PyDLL(None).sigaction

    def _get(number: int) -> Any:
        action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        _sigaction(number, None, action)
        return action

    def _set(number: int, action: Any) -> None:
        _sigaction(number, action, None)


def _replace(number: int, handler: Callable[..., Any]) -> None:
    """Changes Python's handler alone. `signal` also removes a native one, like faulthandler's."""
    native = _get(number)
    try:
        _signal.signal(number, handler)
    finally:
        _set(number, native)


def _each_despite_errors(
    function: Callable[..., Any], arguments: Iterator[tuple[Any, ...]]
) -> None:
    for given in arguments:
        try:
            function(*given)
        finally:
            _each_despite_errors(function, arguments)


class Uninterrupted:
    """Holds back every Python signal handler until the block ends.

    It uses `_signal`, since `signal` converts handlers to enums, at more cost than a small step.
    """

    def __enter__(self) -> None:
        self._pending: list[tuple[int, FrameType | None]] = []
        self._handlers: dict[int, Callable[..., Any]] = {}
        if threading.current_thread() is not threading.main_thread():  # It alone runs handlers.
            return
        found = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True)
        self._handlers = {number: handler for number, handler in found if callable(handler)}
        try:
            for number in self._handlers:
                _replace(number, self._postpone)
        except BaseException:
            self.__exit__()
            raise

    def _postpone(self, number: int, frame: FrameType | None) -> None:
        self._pending.append((number, frame))

    def __exit__(self, *exception: object) -> None:
        try:
            _each_despite_errors(_replace, iter(self._handlers.items()))
        finally:
            _each_despite_errors(lambda n, frame: self._handlers[n](n, frame), iter(self._pending))
