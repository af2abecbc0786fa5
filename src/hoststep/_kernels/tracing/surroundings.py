"""What a rule reads besides its arguments: the math module, helpers, and outside variables."""

import contextlib
import math
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from hoststep._kernels.tracing.operations import OF_NUMBERS, of_numbers
from hoststep._kernels.tracing.traced import OPERATIONS, Traced

_PLAIN = (bool, int, float, str, type(None))
_DEEPEST = 3


def _log(number: Any, base: Any = None) -> Any:
    return _MATH.log(number) / _MATH.log(base) if base is not None else of_numbers("log", number)


def _either(plain: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *given: (traced if any(isinstance(x, Traced) for x in given) else plain)(*given)


_TRACED = {
    name: OPERATIONS[name] for name in (*OF_NUMBERS, "sqrt", "pow", "isnan", "isinf", "isfinite")
}
_TRACED |= {"log": _log, "fabs": abs}
_MATH = SimpleNamespace(
    **vars(math) | {k: _either(getattr(math, k), v) for k, v in _TRACED.items()}
)
_STAND_INS = {id(getattr(math, name)): getattr(_MATH, name) for name in _TRACED} | {id(math): _MATH}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_foreign(thing: Any) -> bool:
    """Whether it is of a library that rules are made of."""
    home = thing.__globals__["__name__"] if isinstance(thing, FunctionType) else thing.__name__
    return home.partition(".")[0] in ("torch", "math", "numpy") or ".tracing." in home


def with_traced_math(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A copy in which `math` takes traced numbers, as it does in the functions that it calls."""
    copies: dict[int, Any] = dict(_STAND_INS)

    def adapt(thing: Any) -> Any:
        if id(thing) in copies or not isinstance(thing, FunctionType) or _is_foreign(thing):
            return copies.get(id(thing), thing)
        scope, cells = dict(thing.__globals__), tuple(CellType() for _ in thing.__closure__ or ())
        copy = copies[id(thing)] = FunctionType(
            thing.__code__, scope, None, thing.__defaults__, cells
        )
        copy.__kwdefaults__ = thing.__kwdefaults__
        scope.update({name: adapt(scope[name]) for name in _names(thing.__code__) if name in scope})
        for cell, original in zip(cells, thing.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                cell.cell_contents = adapt(original.cell_contents)
        return copy

    adapted: Callable[..., Any] = adapt(rule)
    return adapted


def outside_values(thing: Any, names: tuple[str, ...] = (), depth: int = 0) -> tuple[Any, ...]:
    """The plain values that a function can reach by name. A trace holds while they stay."""
    if isinstance(thing, _PLAIN):
        return (thing,)
    if depth > _DEEPEST or (isinstance(thing, FunctionType | ModuleType) and _is_foreign(thing)):
        return ()
    if isinstance(thing, FunctionType):
        names = tuple(_names(thing.__code__))
        parts = [thing.__globals__.get(name) for name in names]
        with contextlib.suppress(ValueError):
            parts += (cell.cell_contents for cell in thing.__closure__ or ())
    elif isinstance(thing, list | tuple | dict):
        parts = list(thing.values() if isinstance(thing, dict) else thing)
    else:
        parts = [getattr(thing, name, None) for name in names]
    return tuple(value for part in parts for value in outside_values(part, names, depth + 1))
