"""Has a rule, and every function that it calls, see the stand-ins while it is traced.

A helper may be reached through a container, a method or a partial, and `is` must still find it to
be itself. So each function stays where it is, and for the length of the trace its code forwards
calls: to a copy with the stand-ins for the tracing thread, and to an exact copy for all others.
"""

import builtins
import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from types import CellType, CodeType, FunctionType
from typing import Any

from hoststep._kernels.tracing.bytecode import Reads
from hoststep._kernels.tracing.stand_ins import stand_in
from hoststep._kernels.tracing.traced import CURRENT_RUN

_BUILTINS = {name: stand_in(value) for name, value in vars(builtins).items()}
_BUILTINS["__import__"] = lambda *args, **kwargs: stand_in(builtins.__import__(*args, **kwargs))


def _copy(
    function: FunctionType, code: CodeType, scope: dict[str, Any], change: Callable[[Any], Any]
) -> FunctionType:
    """`change` applies to its defaults and its closure."""
    cells = list(function.__closure__ or ())
    for place, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # An empty cell.
            if (changed := change(cell.cell_contents)) is not cell.cell_contents:
                cells[place] = CellType(changed)
    defaults = tuple(map(change, function.__defaults__ or ()))
    copy = FunctionType(code, scope, None, defaults, tuple(cells))
    copy.__kwdefaults__ = {name: change(x) for name, x in (function.__kwdefaults__ or {}).items()}
    return copy


def _changed_globals(function: FunctionType, reads: Reads) -> dict[str, Any]:
    names = {path.name for path in reads.paths if path.scope == "global"} - reads.written_globals
    known = {name: function.__globals__.get(name, vars(builtins).get(name)) for name in names}
    return {name: stand_in(value) for name, value in known.items() if stand_in(value) is not value}


def _needs_stand_ins(function: FunctionType, reads: Reads) -> bool:
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            held.append(cell.cell_contents)
    holds_one = any(stand_in(value) is not value for value in held)
    return bool(holds_one or reads.imports or _changed_globals(function, reads))


def _call(
    function: FunctionType, code: CodeType, reads: Reads, /, *args: Any, **kwargs: Any
) -> Any:
    real = function.__globals__
    if CURRENT_RUN.get() is None:
        return _copy(function, code, real, lambda value: value)(*args, **kwargs)
    scope = real | _changed_globals(function, reads)
    if reads.imports:
        scope["__builtins__"] = _BUILTINS
    try:
        return _copy(function, code, scope, stand_in)(*args, **kwargs)
    finally:
        real.update({name: scope[name] for name in reads.written_globals if name in scope})


@cache
def _forwarder(cells: int, is_generator: bool) -> CodeType:
    """Code that calls the constant "target". It must have the kind and closure of the old code."""
    names = ", ".join(f"cell{place}" for place in range(cells))
    source = f"""def enclose({names}):
        def forward(*args, **kwargs):
            target = "target"
            closure = [{names}]
            return ({"yield from " * is_generator}target(*args, **kwargs))
        return forward"""
    scope: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), scope)
    code: CodeType = scope["enclose"](*[None] * cells).__code__
    return code


def _forwarding(function: FunctionType, reads: Reads) -> CodeType:
    code = function.__code__
    forwarder = _forwarder(len(code.co_freevars), bool(code.co_flags & inspect.CO_GENERATOR))
    target = partial(_call, function, code, reads)
    return forwarder.replace(
        co_consts=tuple(target if x == "target" else x for x in forwarder.co_consts)
    )


@contextlib.contextmanager
def standing_in(functions: Mapping[FunctionType, Reads]) -> Iterator[None]:
    """Only one thread at a time may be inside."""
    with contextlib.ExitStack() as undo:
        for function, reads in functions.items():
            if _needs_stand_ins(function, reads):
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = _forwarding(function, reads)
        yield
