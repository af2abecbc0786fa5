"""Finds all that a rule may read besides its arguments, and watches it for changes.

A path such as `config.rate` is followed exactly. Where a whole object goes into a variable or a
call, every attribute of it is watched whose name occurs in the code. So it may watch too much,
which costs a needless trace, but not too little, which would freeze a value.
"""

import contextlib
import datetime
import importlib.util
import io
import logging
import os
import pickle
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import torch

from hoststep._kernels.tracing import checks
from hoststep._kernels.tracing.bytecode import Path, Reads, Step, reads_of
from hoststep._kernels.tracing.libraries import TRACER, home_of, is_of_library
from hoststep._kernels.tracing.stand_ins import stand_in
from hoststep._kernels.tracing.traced import RuleError

_MISSING = object()
_MOST_FUNCTIONS_OF_PACKAGES = 24
"""One call to an installed package, such as a logger, can lead to thousands."""
_MOST_OBJECTS = 20_000
_CLOCKS = "time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "process_time"
_UNWATCHABLE = [*(getattr(time, name) for name in _CLOCKS), os.urandom, open, input, eval, globals]
_UNWATCHABLE += [datetime.datetime.now, datetime.date.today]
_TORCH_DRAWS = {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial"}
_TORCH_DRAWS |= {"poisson", "sample", "uniform_", "normal_", "random_", "bernoulli_"}
_READING_ALL = {"vars", "asdict", "astuple", "attrgetter"}
_IMPLICIT = {"__call__", "__getattr__", "__getitem__", "__iter__", "__contains__", "__len__"}
_IMPLICIT |= {"__float__", "__bool__", "__mul__", "__rmul__", "__add__", "__radd__", "__wrapped__"}
"""What Python looks up although no code names it."""


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_generator(thing: Any) -> bool:
    kind = type(thing)
    of_numpy = kind.__module__.startswith("numpy.random") and hasattr(kind, "standard_normal")
    return of_numpy or isinstance(thing, random.Random | torch.Generator)


def _position(generator: Any) -> object:
    """Changes with every draw."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    return object() if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


class Surroundings:
    """Those of one rule, with these objects for options, at one moment."""

    def __init__(
        self, rule: FunctionType, options: Mapping[str, Any], names: Collection[str]
    ) -> None:
        """`names` are attributes that it asks for through getattr()."""
        self.functions: dict[FunctionType, Reads] = {}
        """The rule and all that it may call, except the libraries'."""
        self.problems: list[str] = []
        self._checks: list[checks.Check] = []
        self._generators: list[Any] = []
        self._package = home_of(rule).partition(".")[0]
        self._names = {*names, *_IMPLICIT}
        self._seen: dict[Any, Any] = {}
        self._left: deque[Any] = deque()
        self._objects: list[tuple[Any, set[str]]] = []
        """Each that code handles whole, with its attributes that are not watched yet."""
        state = dict.fromkeys(rule.__code__.co_varnames[2 : min(3, rule.__code__.co_argcount)])
        self._scan(rule, {**state, **options})
        while self._left:
            while self._left:
                if len(self._objects) > _MOST_OBJECTS:
                    raise RuleError(
                        f"{rule.__name__} handles more objects than can be watched for changes; "
                        "give it the values that it needs as options"
                    )
                with contextlib.suppress(Exception):  # The rule cannot read such a thing either.
                    self._visit(self._left.popleft())
            for thing, unwatched in list(self._objects):
                for name in unwatched & self._names:
                    unwatched.remove(name)
                    with contextlib.suppress(Exception):
                        self._attribute(thing, name)
        self._find_hidden_state()
        del self._seen, self._objects

    def are_unchanged(self) -> bool:
        try:
            for check in self._checks:
                if not check():
                    return False
        except Exception:  # Something that it read is gone.
            return False
        return True

    def positions(self) -> list[object]:
        """Those of the random number generators that it may draw from."""
        return list(map(_position, self._generators))

    def _find_hidden_state(self) -> None:
        things = self._seen.values()
        named = {x.__name__ for x in things if isinstance(x, BuiltinFunctionType)}
        if (named | self._names) & _TORCH_DRAWS:
            self._generators.append(torch.default_generator)
        iterates = any(isinstance(x, Iterator) and not isinstance(x, io.IOBase) for x in things)
        if iterates and any(reads.has_global("next") for reads in self.functions.values()):
            self.problems.append("it takes from an iterator; make what changes an option")

    def _is_new(self, key: Any, thing: Any) -> bool:
        is_new = key not in self._seen
        self._seen[key] = thing
        return is_new

    def _is_of_other_package(self, thing: FunctionType | ModuleType) -> bool:
        file = thing.__code__.co_filename if callable(thing) else vars(thing).get("__file__") or ""
        is_installed = "site-packages" in file or "dist-packages" in file
        return is_installed and home_of(thing).partition(".")[0] != self._package

    def _is_followed(self, function: FunctionType) -> bool:
        """If not, only the names of the attributes that it reads count."""
        if is_of_library(function):
            return False
        if not self._is_of_other_package(function):
            return True
        is_method = "." in function.__qualname__.rpartition("<locals>.")[2]
        has_room = sum(map(self._is_of_other_package, self.functions)) < _MOST_FUNCTIONS_OF_PACKAGES
        return has_room and not is_method

    def _visit(self, thing: Any) -> None:
        """Watches a value that code handles whole."""
        if thing is _MISSING or type(thing) in (bool, int, float, str, type(None)):
            return
        key = (id(thing.__self__), id(thing.__func__)) if type(thing) is MethodType else id(thing)
        if not self._is_new(key, thing) or isinstance(thing, logging.Logger | io.IOBase):
            return
        if isinstance(thing, FunctionType):
            self._visit_function(thing, {})
        elif isinstance(thing, MethodType):
            self._visit_method(thing)
        elif isinstance(thing, BuiltinFunctionType):
            if thing in _UNWATCHABLE:
                self.problems.append(
                    f"{thing.__name__}() would be called once, and not at every step; make what "
                    "changes an option"
                )
            self._left.append(thing.__self__)
        elif isinstance(thing, partial):
            self._left += [thing.func, thing.args, thing.keywords]
        elif isinstance(thing, property | staticmethod | classmethod):
            self._left.append(thing.fget if isinstance(thing, property) else thing.__func__)
        elif _is_generator(thing):
            self._generators.append(thing)
        elif checks.is_array(thing):
            self._checks.append(checks.same_contents(lambda: thing))
        elif isinstance(thing, ModuleType):
            if not (is_of_library(thing) or self._is_of_other_package(thing)):
                self._visit_object(thing)
        elif not (isinstance(thing, type) and is_of_library(thing)):
            self._visit_object(thing)

    def _visit_method(self, method: MethodType) -> None:
        function, owner = method.__func__, method.__self__
        if isinstance(function, FunctionType) and self._is_followed(function):
            code = function.__code__
            if code.co_argcount and not reads_of(code).has_global("super"):
                self._visit_function(function, {code.co_varnames[0]: owner})
                return
        self._left += [function, owner]

    def _visit_function(self, function: FunctionType, arguments: Mapping[str, Any]) -> None:
        if home_of(function) == "functools" and hasattr(function, "registry"):
            self.problems.append("singledispatch cannot see a value's type; write isinstance")
        elif self._is_followed(function):
            for name in "__defaults__", "__kwdefaults__":
                self._left.append(self._read(getattr, function, name))
            self._scan(function, arguments)
            if vars(function):
                self._left.append(vars(function))
        elif not function.__code__.co_filename.startswith(TRACER):  # A torch_call runs every step.
            names = reads_of(function.__code__).attributes
            self._names.update(name for name in names if not name.startswith("__"))
            wrapped = map(_cell_contents, function.__closure__ or ())
            self._left += [inner for inner in wrapped if isinstance(inner, FunctionType)]

    def _scan(self, function: FunctionType, arguments: Mapping[str, Any]) -> None:
        code = self._read(getattr, function, "__code__")
        reads = self.functions[function] = reads_of(code, tuple(arguments))
        self._names |= reads.attributes | (
            {"__dict__"} if reads.has_global(*_READING_ALL) else set()
        )
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        is_own = not self._is_of_other_package(function)
        for path in reads.paths:
            if path.scope == "global":
                root = self._read(
                    function.__globals__.get, path.name, _MISSING, of=function.__globals__
                )
                if root is _MISSING:
                    # mypy knows this attribute on a first run, but not from its cache.
                    root = cast(Any, function).__builtins__.get(path.name)
            elif path.name in cells:
                root = self._read(_cell_contents, cells[path.name])
            else:
                root = arguments[path.name]
            end = self._follow(root, path.steps)
            if is_own or path.name in arguments or isinstance(end, FunctionType):
                self._left.append(end)
            if is_own:
                self._check_type_test(path, end, reads)
        for name, dots in reads.imports if is_own else ():
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(
                    "." * dots + name, function.__globals__.get("__package__")
                )
                self._left += [sys.modules.get(name), sys.modules.get(name.partition(".")[0])]
                if name == "random":
                    self._left.append(random.random)

    def _check_type_test(self, path: Path, end: Any, reads: Reads) -> None:
        if path.is_pattern and end is torch.Tensor:
            self.problems.append("`case` cannot see that a value is a tensor; write isinstance")
        is_a_type = (end is int or end is float) and reads.has_global("type")
        if path.is_compared and stand_in(end) is not end and not is_a_type:
            self.problems.append(f"`is` cannot tell {end.__name__} from its traced form; write ==")

    def _read(self, read: Callable[..., Any], *arguments: Any, of: Any = None) -> Any:
        """Watches what `read` gives, and gives it."""
        value = read(*arguments)
        if self._is_new((read.__name__, id(of), *map(id, arguments)), (of, arguments)):
            self._checks.append(checks.same_object(read, *arguments))
        return value

    def _follow(self, thing: Any, steps: list[Step]) -> Any:
        for place, (read, key) in enumerate(steps):
            if thing is None:
                break
            value = _MISSING
            with contextlib.suppress(Exception):
                value = self._step(thing, read, key)
            if value is _MISSING:  # It may come to exist, or a property computes it.
                self._names.update(key for read, key in steps[place:] if read is getattr)
                return None if read is getattr and _is_property(thing, key) else thing
            thing = value
        return thing

    def _step(self, thing: Any, read: Callable[[Any, Any], Any], key: Any) -> Any:
        if read is getattr and _is_property(thing, key):  # Running it might have effects.
            self._left.append(MethodType(self._read(getattr, type(thing), key).fget, thing))
            return _MISSING
        value = read(thing, key)
        if isinstance(thing, ModuleType) and callable(value) and is_of_library(thing):
            return value
        if read(thing, key) is value:
            return self._read(read, thing, key)
        if (check := checks.same_contents(read, thing, key))():
            self._checks.append(check)
        else:  # It is a new object each time, so watch what that is made from.
            self._left.append(thing)
        return value

    def _visit_object(self, thing: Any) -> None:
        if isinstance(thing, dict):
            self._checks += (
                checks.same_items(dict.keys(thing)),
                checks.same_items(dict.values(thing)),
            )
            self._left += dict.values(thing)
        elif isinstance(thing, list | set | deque | tuple | frozenset):
            self._checks += [] if isinstance(thing, tuple) else [checks.same_items(thing)]
            self._left += thing
        kind = thing if isinstance(thing, type) else type(thing)
        if kind.__module__ == "builtins" and not isinstance(thing, ModuleType):
            return
        for base in kind.__mro__:
            if self._is_new((id(base), "members"), base):
                self._objects.append((base, set(vars(base))))
                self._checks += [] if is_of_library(base) else [checks.same_object(len, vars(base))]
        if isinstance(thing, type):  # The rule may make one.
            self._left += [getattr(thing, name, None) for name in ("__init__", "__post_init__")]
            return
        if hasattr(thing, "__dict__"):
            self._checks.append(checks.same_object(len, vars(thing)))
        self._objects.append((thing, set(dir(thing))))

    def _attribute(self, thing: Any, name: str) -> None:
        if isinstance(thing, type):
            self._left.append(vars(thing)[name])
            if not is_of_library(thing):
                self._read(vars(thing).get, name, of=thing)
        elif name in getattr(thing, "__dict__", ()) or not _is_code(
            getattr(type(thing), name, None)
        ):
            checked = len(self._checks)
            value = self._step(thing, getattr, name)
            if getattr(thing, name) is value or len(self._checks) > checked:
                self._left.append(value)


def _is_property(thing: Any, name: str) -> bool:
    member = getattr(type(thing), name, None)
    return isinstance(member, property) and isinstance(member.fget, FunctionType)


def _is_code(member: Any) -> bool:
    """Whether a class's member is a method or a property, which is watched with the class."""
    return isinstance(member, property) or (callable(member) and hasattr(member, "__get__"))
