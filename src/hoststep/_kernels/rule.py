"""A rule: a PyTorch function from a weight, its gradient and its state to the new weight."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from hoststep._ir import Type
from hoststep._kernels.state import State
from hoststep._kernels.tracing.surroundings import attributes_in, outside_values, with_stand_ins
from hoststep._kernels.tracing.trace import NUMBER, Trace, trace
from hoststep._kernels.tracing.traced import RuleError

Sparse = Literal["refused", "named rows", "named rows, if stateless"]
"""What a sparse gradient updates."""
Switches = tuple[tuple[str, frozenset[str]], ...]
"""Options that leave some state unused while they are zero, each with that state."""


def form_of(value: Any) -> Any:
    """What a trace knows of an option. A float is a run-time number, and the rest is fixed."""
    if type(value) is tuple:
        return tuple(map(form_of, value))
    return NUMBER if type(value) is float else value


def numbers_in(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Under the names that formulas know them by."""
    if type(value) is float:
        yield name, value
    elif type(value) is tuple:
        for place, part in enumerate(value):
            yield from numbers_in(f"{name}[{place}]", part)


def numbers_of(options: Mapping[str, Any]) -> dict[str, float]:
    return dict(pair for item in options.items() for pair in numbers_in(*item))


def _objects_in(form: Any) -> Iterator[Any]:
    if type(form) is tuple:
        for part in form:
            yield from _objects_in(part)
    elif form is not NUMBER and not isinstance(form, bool | float | str | None):
        yield form


_Key = tuple[tuple[tuple[str, Any], ...], int, Type]
"""What a trace is for: the forms of the options, the weight's dimensions, and the arithmetic."""


@dataclass(eq=False)
class Rule:
    function: Callable[..., Any]
    states: Mapping[str, State]
    sparse: Sparse = "refused"
    sealed: bool = False
    """It is known to read nothing that can change, and to give the same at every run."""

    def __post_init__(self) -> None:
        self._traces: dict[_Key, Trace] = {}
        self._switches: dict[_Key, Switches] = {}
        self._readers: dict[Any, None] = {self.function: None}
        """It, and the options that are functions or objects. All of them lead to other values."""
        self._values: tuple[Any, ...] = ()
        self._changes = 0

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Its options."""
        return dict(list(inspect.signature(self.function).parameters.items())[3:])

    def mistake(self, problem: str) -> RuleError:
        code = self.function.__code__
        place = f'File "{code.co_filename}", line {code.co_firstlineno}'
        return RuleError(f"{self.name}: {problem}\n  {place}")

    def outside(self) -> tuple[int, ...]:
        """Differs from the last call's if a value from outside has changed what the rule does."""
        if self.sealed:
            return ()
        values = outside_values(tuple(self._readers), attributes_in(self.function.__code__), -1)
        if values != self._values:
            if not all(map(self._still_holds, list(self._traces))):
                self._traces, self._switches, self._changes = {}, {}, self._changes + 1
            self._values = values
        return (self._changes,)

    def _still_holds(self, key: _Key) -> bool:
        forms, ndim, type = key
        with contextlib.suppress(Exception):  # The next trace will raise it.
            now = trace(with_stand_ins(self.function), self.states, dict(forms), ndim, type)
            return now.computes_as(self._traces[key])
        return False

    def _trace(self, forms: dict[str, Any], ndim: int, type: Type) -> Trace:
        key = tuple(forms.items()), ndim, type
        if key not in self._traces:
            self._readers |= dict.fromkeys(_objects_in(tuple(forms.values())))
            function = with_stand_ins(self.function)
            first = trace(function, self.states, forms, ndim, type)
            if not (
                self.sealed or trace(function, self.states, forms, ndim, type).computes_as(first)
            ):
                raise self.mistake(
                    "it gives another result each time it runs, and a kernel would repeat one of "
                    "them; make what changes an option, use state.step, and define a torch_call "
                    "outside the rule"
                )
            self._traces[key] = first
        return self._traces[key]

    def _find_switches(self, forms: dict[str, Any], ndim: int, type: Type) -> Switches:
        general, found = self._trace(forms, ndim, type), []
        for name in (name for name, form in forms.items() if form is NUMBER and general.uneven):
            with contextlib.suppress(Exception):  # The rule may have no meaning with it at zero.
                unused = general.states.keys() - self._trace(forms | {name: 0.0}, ndim, type).states
                found += [(name, frozenset(unused))] if unused else []
        return tuple(found)

    def trace(self, options: Mapping[str, Any], ndim: int, type: Type) -> tuple[Trace, Switches]:
        self.outside()  # It drops the traces that no longer hold.
        forms = {name: form_of(options[name]) for name in self.parameters}
        if "maximize" in forms:  # The gradient arrives negated.
            forms["maximize"] = False
        key = tuple(forms.items()), ndim, type
        if key not in self._switches:
            self._switches[key] = self._find_switches(forms, ndim, type)
        switches = self._switches[key]
        off = {name: 0.0 for name, _ in switches if options[name] == 0}
        return self._trace(forms | off, ndim, type), switches
