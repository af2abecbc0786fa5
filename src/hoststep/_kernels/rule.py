"""A rule: a PyTorch function from a weight, its gradient and its state to the new weight."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType, MethodType
from typing import Any, Literal, cast

from hoststep._ir import Type
from hoststep._kernels.state import State
from hoststep._kernels.tracing.trace import NUMBER, Trace
from hoststep._kernels.tracing.traced import RuleError
from hoststep._kernels.tracing.tracer import Tracer, mistake_in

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


def _identity(form: Any) -> tuple[Any, ...]:
    """Tells apart the functions and other objects in an option, and keeps none of them alive."""
    if type(form) is tuple:
        return parts if any(parts := tuple(map(_identity, form))) else ()
    if type(form) is MethodType:
        return id(form.__self__), id(form.__func__)
    return () if form is NUMBER or type(form) in (bool, str, type(None)) else (id(form),)


@dataclass(eq=False)
class Rule:
    function: Callable[..., Any]
    states: Mapping[str, State]
    sparse: Sparse = "refused"
    sealed: bool = False
    """It is known to read nothing that can change, and to give the same at every run."""

    def __post_init__(self) -> None:
        self._tracers: dict[tuple[Any, ...], weakref.ref[Tracer]] = {}
        """One for each set of objects in its options. It goes with the last optimizer to use it."""
        self._without_objects: Tracer | None = None
        self._changes = 0
        self.left_unused: dict[int, frozenset[str]] = {}
        """By the weight's dimensions: states that a flag or an outside value can bring into use."""

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Its options."""
        return dict(list(inspect.signature(self.function).parameters.items())[3:])

    def mistake(self, problem: str) -> RuleError:
        return mistake_in(self.function, problem)

    def outside(self) -> int:
        """Differs from the last call's if a value from outside has changed what the rule does."""
        if not self.sealed:
            for reference in self._tracers.values():
                tracer = reference()
                if tracer and not tracer.surroundings.are_unchanged() and tracer.refresh():
                    self._changes += 1
        return self._changes

    def _tracer(self, forms: Mapping[str, Any]) -> Tracer:
        key = tuple((name, found) for name, form in forms.items() if (found := _identity(form)))
        if key in self._tracers and (tracer := self._tracers[key]()):
            return tracer
        objects = {name: forms[name] for name, _ in key}
        tracer = Tracer(cast(FunctionType, self.function), self.states, objects, self.sealed)
        # A new dict, as another thread may be going through the old one.
        alive = {other: reference for other, reference in self._tracers.items() if reference()}
        self._tracers = alive | {key: weakref.ref(tracer)}
        if not objects:
            self._without_objects = tracer
        return tracer

    def trace(self, options: Mapping[str, Any], ndim: int, type: Type) -> tuple[Trace, Switches]:
        self.outside()  # It drops the traces that no longer hold.
        forms = {name: form_of(options[name]) for name in self.parameters}
        if "maximize" in forms:  # The gradient arrives negated.
            forms["maximize"] = False
        tracer = self._tracer(forms)

        def with_zeros(*names: str) -> Trace:
            return tracer.trace((tuple((forms | dict.fromkeys(names, 0.0)).items()), ndim, type))

        general = with_zeros()
        if not self.sealed and (unused := self.states.keys() - general.states):
            self.left_unused[ndim] = self.left_unused.get(ndim, frozenset()).union(unused)
        if "switches" not in general.made:
            found = []
            for name in (name for name, form in forms.items() if form is NUMBER and general.uneven):
                with contextlib.suppress(
                    Exception
                ):  # The rule may have no meaning with it at zero.
                    unused = general.states.keys() - with_zeros(name).states
                    found += [(name, frozenset(unused))] if unused else []
            general.made["switches"] = tuple(found)
        switches: Switches = general.made["switches"]
        return with_zeros(*(name for name, _ in switches if options[name] == 0)), switches
