"""Keeps a rule's traces for as long as they say what its function does."""

import contextlib
import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any

from hoststep._ir import Type
from hoststep._kernels.state import State
from hoststep._kernels.tracing.adaptation import standing_in
from hoststep._kernels.tracing.calls import SOMETHING
from hoststep._kernels.tracing.surroundings import Surroundings
from hoststep._kernels.tracing.trace import Trace, trace
from hoststep._kernels.tracing.traced import Findings, RuleError, Setting

_TRACING = threading.RLock()
_ATTEMPTS = 3
"""Another thread may change a variable, or draw a random number, during one of them."""
_MOST_NEEDLESS_TRACES = 20

Case = tuple[tuple[tuple[str, Any], ...], int, Type]
"""What a trace is for: the forms of the options, the weight's dimensions, and the arithmetic."""


def mistake_in(function: Any, problem: str) -> RuleError:
    code = function.__code__
    place = f'File "{code.co_filename}", line {code.co_firstlineno}'
    return RuleError(f"{function.__name__}: {problem}\n  {place}")


class Tracer:
    """That of one rule, with these objects for options. Each of its traces keeps it alive."""

    def __init__(
        self,
        function: FunctionType,
        states: Mapping[str, State],
        objects: Mapping[str, Any],
        sealed: bool,
    ) -> None:
        self._function, self._states, self._sealed = function, states, sealed
        self.objects = objects
        self._traces: dict[Case, Trace] = {}
        self._attributes: set[str] = set()
        self._needless = 0
        with _TRACING:
            self.surroundings = self._look_around()

    def trace(self, case: Case) -> Trace:
        if (known := self._traces.get(case)) is not None:  # No step waits for another's tracing.
            return known
        with _TRACING:
            if case not in self._traces:
                self._traces[case] = self._checked(case)
                self._traces[case].made[Tracer] = self
            return self._traces[case]

    def refresh(self) -> bool:
        """After its surroundings have changed. True if its traces no longer hold, and are gone."""
        with _TRACING:
            self.surroundings = self._look_around()
            if not all(map(self._still_holds, self._traces)):
                self._traces = {}
                return True
        self._needless += bool(self._traces)
        if self._needless == _MOST_NEEDLESS_TRACES:
            warnings.warn(
                f"{self._function.__name__} handles an object that keeps changing, so it is traced "
                "again at those steps, which is slow; give it the values that it needs as options",
                RuntimeWarning,
                stacklevel=2,
            )
        return False

    def _look_around(self) -> Surroundings:
        return Surroundings(self._function, self.objects, self._attributes)

    def _still_holds(self, case: Case) -> bool:
        with contextlib.suppress(Exception):  # The next trace will raise it.
            return self._checked(case).computes_as(self._traces[case])
        return False

    def _run(self, case: Case, **trial: Any) -> Trace:
        """`trial` are further fields of the `Setting`."""
        forms, ndim, type = case
        functions = self.surroundings.functions
        tests_flags = any(reads.tests_flags for reads in functions.values())
        setting = Setting(type, ndim, tests_flags, self._attributes, **trial)
        code = self._function.__code__
        with standing_in(functions):
            return trace(self._function, code, self._states, dict(forms), setting)

    def _checked(self, case: Case) -> Trace:
        """A kernel repeats one run of the function, so a second run must do just the same."""
        last = self._run(case)
        if self._sealed:
            return last
        for _ in range(_ATTEMPTS):
            surroundings = self.surroundings = self._look_around()
            positions = surroundings.positions()
            before, last = last, self._run(case, found=(found := Findings()))
            if not (problem := self._problem(last.computes_as(before), positions)):
                break
        problem = problem or self._problem_with_none(case, found)
        if problem or (problem := self._problem_with_shapes(case, found)):
            raise mistake_in(self._function, problem)
        return last

    def _problem(self, is_repeated: bool, positions: list[object]) -> str | None:
        if positions != self.surroundings.positions():
            return (
                "it draws a random number that a kernel would repeat; write torch.rand_like or "
                "torch.randn_like, or make what changes an option"
            )
        if not is_repeated:
            return (
                "it gives another result each time it runs, and a kernel would repeat one of them; "
                "make what changes an option, use state.step, and define a torch_call outside the "
                "rule"
            )
        if not self.surroundings.are_unchanged():
            return (
                "it changes a variable outside itself, but it runs only while it is traced; keep "
                "that in its state, or change it in a torch_call"
            )
        return next(iter(self.surroundings.problems), None)

    def _problem_with_none(self, case: Case, found: Findings) -> str | None:
        """Python lets no object answer `is None`, so this tries the rule both ways."""

        def tried(keys: Sequence[Hashable], value: Any) -> Trace | None:
            with contextlib.suppress(Exception):
                return self._run(case, replaced=dict.fromkeys(keys, value))
            return None

        def differs(keys: Sequence[Hashable], without: Trace) -> bool:
            return not ((other := tried(keys, SOMETHING)) and other.computes_as(without))

        opaque = [name for name, state in self._states.items() if state.opaque]
        if opaque and (not (without := tried(opaque, None)) or differs(opaque, without)):
            return (
                "a rule cannot ask whether opaque state is None; ask inside the torch_call, or "
                "write `if state.step == 1:`"
            )
        # A step refuses None for the other results, and so does a function that fails on it.
        passed_on = [key for key, is_used in found.results.items() if not is_used]
        if passed_on and (without := tried(passed_on, None)) and differs(passed_on, without):
            return "a rule cannot ask whether a call's result is None; ask inside a torch_call"
        return None

    def _problem_with_shapes(self, case: Case, found: Findings) -> str | None:
        """State is stored in its declared shape, so the next step must not notice a smaller one."""
        if not found.shrunk:
            return None
        trial = Findings()
        with contextlib.suppress(Exception):  # The shapes that it has met until then still count.
            self._run(case, shrunk=found.shrunk, found=trial)
        if trial.shapes == found.shapes[: len(trial.shapes)]:
            return None
        return (
            f"state.{min(found.shrunk)} is given a smaller shape than it is declared with, which "
            "changes a later sum, shape or call; write x.expand_as(weight), or change its `per`"
        )
