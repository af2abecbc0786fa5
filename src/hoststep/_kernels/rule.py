"""A rule: a PyTorch function from a weight, its gradient and its state to the new weight."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from hoststep._ir import Type
from hoststep._kernels.state import State
from hoststep._kernels.tracing.surroundings import outside_values, with_traced_math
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


@dataclass(frozen=True, eq=False)
class Rule:
    function: Callable[..., Any]
    states: Mapping[str, State]
    sparse: Sparse = "refused"
    sealed: bool = False
    """It is known to read nothing that can change, and to give the same at every run."""
    _traces: dict[tuple[Any, ...], Trace] = field(default_factory=dict)
    _known_switches: dict[tuple[Any, ...], Switches] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Its options."""
        return dict(list(inspect.signature(self.function).parameters.items())[3:])

    def outside(self) -> tuple[Any, ...]:
        """The values that it reads from outside itself, now."""
        return () if self.sealed else outside_values(self.function)

    def _trace(
        self, forms: dict[str, Any], ndim: int, type: Type, outside: tuple[Any, ...]
    ) -> Trace:
        key = *forms.values(), ndim, type, outside
        if key not in self._traces:
            function = with_traced_math(self.function)
            first = trace(function, self.states, forms, ndim, type)
            if (
                not self.sealed
                and trace(function, self.states, forms, ndim, type).roots != first.roots
            ):
                raise RuleError(
                    f"{self.name} gives another result each time it runs, and a kernel would "
                    "repeat one of them; make what changes an option, or use state.step"
                )
            self._traces[key] = first
        return self._traces[key]

    def _switches(self, forms: dict[str, Any], *rest: Any) -> Switches:
        general, found = self._trace(forms, *rest), []
        for name in (name for name, form in forms.items() if form is NUMBER and general.uneven):
            with contextlib.suppress(Exception):  # The rule may have no meaning with it at zero.
                unused = general.states.keys() - self._trace(forms | {name: 0.0}, *rest).states
                found += [(name, frozenset(unused))] if unused else []
        return tuple(found)

    def trace(
        self, options: Mapping[str, Any], ndim: int, type: Type, outside: tuple[Any, ...] = ()
    ) -> tuple[Trace, Switches]:
        forms = {name: form_of(options[name]) for name in self.parameters}
        if "maximize" in forms:  # The gradient arrives negated.
            forms["maximize"] = False
        key = *forms.values(), ndim, type, outside
        if key not in self._known_switches:
            self._known_switches[key] = self._switches(forms, ndim, type, outside)
        switches = self._known_switches[key]
        off = {name: 0.0 for name, _ in switches if options[name] == 0}
        return self._trace(forms | off, ndim, type, outside), switches
