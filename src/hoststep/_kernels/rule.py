"""A rule: a PyTorch function from a weight, its gradient and its state to the new weight."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from hoststep._ir import Type
from hoststep._kernels.state import State
from hoststep._kernels.tracing.surroundings import outside_values, with_stand_ins
from hoststep._kernels.tracing.trace import NUMBER, Trace, trace
from hoststep._kernels.tracing.traced import RuleError

Sparse = Literal["refused", "named rows", "named rows, if stateless"]
"""What a sparse gradient updates."""
Switches = tuple[tuple[str, frozenset[str]], ...]
"""Options that leave some state unused while they are zero, each with that state."""
_FIXED = (bool, float, str, type(None))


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
    _watched: dict[Any, tuple[tuple[Any, ...], int]] = field(default_factory=dict)
    """Each option's values, and how often they have changed."""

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

    def outside(self) -> tuple[Any, ...]:
        """The values that it reads from outside itself, now."""
        if self.sealed:
            return ()
        for option, (values, changes) in list(self._watched.items()):
            if (now := self._values_of(option)) != values:
                self._watched[option] = now, changes + 1
        return *outside_values(self.function), sum(n for _, n in self._watched.values())

    def _watch(self, form: Any) -> None:
        """An option that is a function or an object leads to values of its own."""
        if type(form) is tuple:
            for part in form:
                self._watch(part)
        elif not isinstance(form, _FIXED) and form is not NUMBER and form not in self._watched:
            self._watched[form] = self._values_of(form), 0

    def _values_of(self, option: Any) -> tuple[Any, ...]:
        return outside_values(option, self.function.__code__.co_names)

    def _trace(
        self, forms: dict[str, Any], ndim: int, type: Type, outside: tuple[Any, ...]
    ) -> Trace:
        key = *forms.values(), ndim, type, outside
        if key not in self._traces:
            self._watch(tuple(forms.values()))
            function = with_stand_ins(self.function)
            first = trace(function, self.states, forms, ndim, type)
            if (
                not self.sealed
                and trace(function, self.states, forms, ndim, type).roots != first.roots
            ):
                raise self.mistake(
                    "it gives another result each time it runs, and a kernel would repeat one of "
                    "them; make what changes an option, use state.step, and define a torch_call "
                    "outside the rule"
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
