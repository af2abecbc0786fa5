"""Tells one call in a rule's source from another, by where it stands."""

import inspect
import sys
from collections.abc import Callable
from itertools import islice
from types import FrameType
from typing import Any

from hoststep._kernels.tracing.libraries import TRACER

Site = tuple[tuple[int, int, str], ...]
"""The line, column and function of each call that leads there from the rule, outermost first."""


def enter(rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs the rule. Sites are counted from here."""
    return rule(*args, **kwargs)


def _place(frame: FrameType) -> tuple[int, int, str]:
    code = frame.f_code
    if sys.version_info >= (
        3,
        11,
    ):  # From then on, one call in the source can have several offsets.
        _, line, _, column = next(islice(code.co_positions(), frame.f_lasti // 2, None))
        if line is not None and column is not None:
            return line, column, code.co_name
    return frame.f_lineno, frame.f_lasti, code.co_name


def current_site() -> Site:
    """It is the same in every trace of a rule, and in every process."""
    places, frame = [], inspect.currentframe()
    while frame and frame.f_code is not enter.__code__:
        if not frame.f_code.co_filename.startswith(TRACER):
            places.append(_place(frame))
        frame = frame.f_back
    return tuple(reversed(places))
