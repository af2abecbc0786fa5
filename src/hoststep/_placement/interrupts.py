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


def _each_despite_errors(function: Callable[[int], Any], numbers: Iterator[int]) -> None:
    for number in numbers:
        try:
            function(number)
        finally:
            _each_despite_errors(function, numbers)


class Uninterrupted:
    """Holds back every Python signal handler until the block ends.

    It uses `_signal`, since `signal` converts handlers to enums, at more cost than a small step.
    """

    def __enter__(self) -> "Uninterrupted":
        self._pending: dict[int, FrameType | None] = {}
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._holding = False
        if threading.current_thread() is not threading.main_thread():  # It alone runs handlers.
            return self
        found = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True)
        self._handlers = {number: handler for number, handler in found if callable(handler)}
        try:
            for number in self._handlers:
                _replace(number, self._receive)
            self._holding = True
        except BaseException:
            self.__exit__()
            raise
        return self

    def _receive(self, number: int, frame: FrameType | None) -> None:
        """Outside the block it passes signals on, in case one has kept it from being removed."""
        if self._holding:
            self._pending[number] = frame  # As the system does, it merges repeats.
        else:
            self._handlers[number](number, frame)

    def _put_back(self, number: int) -> None:
        if _signal.getsignal(number) == self._receive:  # The block may have set another.
            _replace(number, self._handlers[number])

    def _deliver(self, number: int) -> None:
        self._handlers[number](number, self._pending[number])

    def pause(self) -> None:
        """Runs the handlers of the signals that have come so far. The block stays in force."""
        while self._pending:
            number = next(iter(self._pending))
            self._handlers[number](number, self._pending.pop(number))

    def __exit__(self, *exception: object) -> None:
        try:
            _each_despite_errors(self._put_back, iter(self._handlers))
        finally:
            self._holding = False
            _each_despite_errors(self._deliver, iter(self._pending))
