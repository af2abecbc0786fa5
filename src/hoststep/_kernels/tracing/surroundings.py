"""What a rule reads besides its arguments: helper functions, modules and outside variables."""

import contextlib
import dis
import functools
import math
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from hoststep._kernels.tracing.stand_ins import BUILTINS, STAND_INS

_PLAIN = (bool, int, float, str, type(None))
_DEEPEST = 4
_LARGEST_ARRAY = 1024


@functools.cache
def _names(code: CodeType, *opnames: str) -> tuple[str, ...]:
    names = [i.argval for i in dis.get_instructions(code) if i.opname in opnames]
    for inner in code.co_consts:
        names += _names(inner, *opnames) if isinstance(inner, CodeType) else ()
    return tuple(dict.fromkeys(names))


def _globals(function: FunctionType) -> dict[str, Any]:
    """Those that it reads."""
    scope = function.__globals__
    return {name: scope[name] for name in _names(function.__code__, "LOAD_GLOBAL") if name in scope}


def attributes_in(code: CodeType) -> tuple[str, ...]:
    return _names(code, "LOAD_ATTR", "LOAD_METHOD")


def _home(thing: FunctionType | ModuleType) -> str:
    home: str = vars(thing)["__name__"] if isinstance(thing, ModuleType) else ""
    return home or getattr(thing, "__globals__", {}).get("__name__", "")


def _is_foreign(thing: FunctionType | ModuleType) -> bool:
    """Whether it is of a library that rules are made of."""
    home = _home(thing)
    return home.partition(".")[0] in ("torch", "math", "numpy") or home.startswith(__package__)


def undecorated(thing: Any) -> Any:
    """Without torch's decorators, such as no_grad and compile, which mean nothing to a trace."""
    while isinstance(thing, FunctionType) and _home(thing).startswith("torch."):
        inner = getattr(thing, "__wrapped__", None)
        if not isinstance(inner, FunctionType) or _home(inner).startswith("torch."):
            break
        thing = inner
    return thing


def with_stand_ins(root: Any) -> Any:
    """A copy of a function, and of those that it calls, in which `math` takes traced numbers."""
    copies: dict[int, Any] = dict(STAND_INS)

    def adapt(thing: Any) -> Any:
        thing = undecorated(thing)
        if id(thing) in copies or not isinstance(thing, FunctionType) or _is_foreign(thing):
            return copies.get(id(thing), thing)
        scope = BUILTINS | thing.__globals__
        cells = tuple(CellType() for _ in thing.__closure__ or ())
        copy = FunctionType(thing.__code__, scope, None, thing.__defaults__, cells)
        copy.__kwdefaults__, copies[id(thing)] = thing.__kwdefaults__, copy
        scope.update({name: adapt(value) for name, value in _globals(thing).items()})
        for cell, original in zip(cells, thing.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                cell.cell_contents = adapt(original.cell_contents)
        return copy

    return adapt(root)


def _parts(thing: Any, names: tuple[str, ...]) -> tuple[list[Any], tuple[str, ...]]:
    """What a thing leads to, and the attributes that may be asked of those."""
    if isinstance(thing, FunctionType):
        parts, names = list(_globals(thing).values()), attributes_in(thing.__code__)
        parts += [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):
                parts.append(cell.cell_contents)
        return parts, names
    if isinstance(thing, MethodType) and isinstance(thing.__func__, FunctionType):
        parts, names = _parts(thing.__func__, ())
        return [thing.__self__, *parts], names
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()], names
    if isinstance(thing, list | tuple | dict):
        return list(thing.values() if isinstance(thing, dict) else thing), names
    if hasattr(type(thing), "tolist") and hasattr(type(thing), "shape"):
        small = math.prod(thing.shape) <= _LARGEST_ARRAY
        return [thing.tolist()] if small else [], ()
    found = (getattr(thing, name, None) for name in (*names, "__call__", "forward"))
    return [part for part in found if part is not None], names


def outside_values(thing: Any, names: tuple[str, ...] = (), depth: int = 0) -> tuple[Any, ...]:
    """The plain values that a function may read. While they stay, its traces hold."""
    if isinstance(thing, (*_PLAIN, Number)):
        return (thing if thing == thing else "nan",)
    thing = undecorated(thing)
    if depth > _DEEPEST or (isinstance(thing, FunctionType | ModuleType) and _is_foreign(thing)):
        return ()
    parts, names = _parts(thing, names)
    return tuple(value for part in parts for value in outside_values(part, names, depth + 1))
