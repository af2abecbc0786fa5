"""Runs a rule along all of its paths, and gives what it computes as one `Trace`."""

import copy
import dis
import linecache
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter
from types import CodeType
from typing import Any

from hoststep._ir import BOOL, F64, Value, constant, reachable, rewriter, select
from hoststep._ir.interpreter import work_out
from hoststep._kernels.state import State
from hoststep._kernels.tracing.aliases import Pair
from hoststep._kernels.tracing.calls import check_results
from hoststep._kernels.tracing.libraries import LIBRARY_FILES
from hoststep._kernels.tracing.namespace import (
    COUNT_BEFORE,
    Namespace,
    new_states,
    old_state,
    shared,
    stored,
    written_in_place,
)
from hoststep._kernels.tracing.outcomes import NO_FAULT, Outcome, completer, joined
from hoststep._kernels.tracing.paths import explore
from hoststep._kernels.tracing.signs import ALWAYS, check_signs
from hoststep._kernels.tracing.sites import enter
from hoststep._kernels.tracing.stand_ins import stand_in
from hoststep._kernels.tracing.traced import CURRENT_RUN, RuleError, Run, Setting, Traced

__all__ = ["COUNT_BEFORE", "NUMBER", "Trace", "trace"]

NUMBER = object()
"""Stands, in the form of a rule's options, for a value that is known only at run time."""

_IS_FIRST = (COUNT_BEFORE + 1.0).equals(1.0)


@dataclass(frozen=True, eq=False)
class Trace:
    """A rule's results, as graphs over "input" values: "weight", "grad" and "state.<name>".

    "seen weight" is the weight as the model sees it, which is what a reduction of it takes.
    """

    name: str
    weight: Value
    states: Mapping[str, Value]
    """The new value of each state that the rule touches."""
    fault: Value = NO_FAULT
    """A formula. Where the rule would raise, it is one more than the index in `errors`."""
    errors: list[Exception] = field(default_factory=list)
    fine: frozenset[str] = frozenset()
    """Each running maximum and the state that feeds it: it would collect their rounding noise."""
    reads_shape: bool = False
    uneven: bool = False
    """Whether some paths touch state that others do not."""
    totals: tuple[Value, ...] = ()
    """Every total that it adds to, also those that only other weights' traces read."""
    unproven: frozenset[str] = frozenset()
    """The states that are declared nonnegative, but whose new value may be below zero."""
    sign_conditions: Mapping[str, Value] = field(default_factory=dict)
    """For each nonnegative state, the condition on the numbers under which it stays so."""
    calls: tuple[Value, ...] = ()
    """Every torch call that it makes, also those whose results it drops."""
    apart: frozenset[Pair] = frozenset()
    """The tensors of those calls that must not share memory."""
    made: dict[Any, Any] = field(default_factory=dict, init=False)
    """A cache for what is built from it. It may hold a user's objects, so no global cache may."""

    def error_for(self, numbers: Mapping[str, float]) -> Exception | None:
        """What the rule would raise, given its named scalars."""
        fault = 0 if self.fault is NO_FAULT else int(work_out(self.fault, numbers))
        return copy.copy(self.errors[fault - 1]) if fault else None

    def guarding(self, names: Iterable[str]) -> "Trace":
        """The same, but it refuses numbers with which one of those states might go below zero."""
        # One state's proof may lean on another's, so all of the conditions are checked.
        needed = {name: x for name, x in self.sign_conditions.items() if x is not ALWAYS}
        if not needed or self.sign_conditions.keys().isdisjoint(names):
            return self
        if "guarded" not in self.made:
            fault, errors = self.fault, list(self.errors)
            for name, condition in needed.items():
                errors.append(
                    ValueError(
                        f"{self.name}: state.{name} is declared nonnegative, but with these "
                        "options it can go below zero, which int8 cannot hold; correct the "
                        "options, or use another state_dtype"
                    )
                )
                fault = select(condition | (fault > 0.0), fault, len(errors))
            self.made["guarded"] = replace(self, fault=fault, errors=errors)
            self.made["guarded"].made["origin"] = self  # Its rule watches it while it lives.
        guarded: Trace = self.made["guarded"]
        return guarded

    def computes_as(self, other: "Trace") -> bool:
        parts = attrgetter("roots", "states", "fault", "calls", "apart")
        return bool(parts(self) == parts(other))

    @cached_property
    def roots(self) -> tuple[Value, ...]:
        return self.weight, *self.states.values(), *self.totals

    @cached_property
    def sums(self) -> tuple[Value, ...]:
        return reachable(self.roots, "tensor_sum")

    @cached_property
    def calls_torch(self) -> bool:
        """Whether it has what one kernel's two passes cannot do."""
        nested = reachable([total.args[0] for total in self.sums], "tensor_sum")
        return bool(
            nested or reachable(self.roots, "reduce") or reachable(self.roots, "torch_call")
        )

    @cached_property
    def draws_noise(self) -> bool:
        """Whether it has random numbers, which need the seed and the tensor's ordinal."""
        return bool(reachable(self.roots, "ordinal"))

    @cached_property
    def counts_steps(self) -> bool:
        """Whether it needs to know more than which step is the first."""
        later = rewriter(lambda value: constant(False, BOOL) if value is _IS_FIRST else None)
        sources = [value.attr for value in reachable(self.roots, "scalar")]
        formulas = [later(source) for source in sources if isinstance(source, Value)]
        return self.draws_noise or COUNT_BEFORE in reachable(formulas, "scalar")


def _argument(run: Run, name: str, form: Any) -> Any:
    if isinstance(form, tuple):
        return tuple(_argument(run, f"{name}[{place}]", part) for place, part in enumerate(form))
    return run.number(name) if form is NUMBER else stand_in(form)


def _is_raised_on_purpose(error: Exception) -> bool:
    """Whether the rule itself says `raise` or `assert`."""
    last = error.__traceback__
    assert last
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    raises = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return raises and not code.co_filename.startswith(LIBRARY_FILES)


def _raise_if_caught(refusals: list[RuleError]) -> None:
    """A `try` in the rule would take its other way, which real tensors do not."""
    for refusal in refusals:
        catcher = refusal.__traceback__ and refusal.__traceback__.tb_frame.f_code.co_filename
        if catcher and not catcher.startswith(LIBRARY_FILES):
            raise refusal


def _located(error: Exception, name: str, code: CodeType) -> RuleError:
    """Names the last line of the user's that was running."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [
        (f.filename, f.lineno or 0) for f in frames if not f.filename.startswith(LIBRARY_FILES)
    ]
    file, line = places[-1] if places else (code.co_filename, code.co_firstlineno)
    text = linecache.getline(file, line).strip()
    problem = error if isinstance(error, RuleError) else f"{type(error).__name__}: {error}"
    return RuleError(f'{name}: {problem}\n  File "{file}", line {line}\n    {text}')


def trace(
    function: Callable[..., Any],
    code: CodeType,
    declared: Mapping[str, State],
    forms: Mapping[str, Any],
    setting: Setting,
) -> Trace:
    """Raises RuleError for a mistake, and the rule's own error if it raises one on every path.

    `code` is the function's own, for messages: while it is traced, the function holds another.
    """
    errors: list[Exception] = []

    def follow(decide: Callable[[Value], bool]) -> Outcome:
        run = Run(setting, decide)
        weight, grad = (Traced(run, run.given(name), run.all_dims) for name in ("weight", "grad"))
        state = Namespace(run, declared)
        options = {name: _argument(run, name, form) for name, form in forms.items()}
        token = CURRENT_RUN.set(run)
        try:
            result = enter(function, weight, grad, state, **options)
            if not isinstance(result, Traced) or result.dims != run.all_dims:
                raise RuleError(f"a rule must end with `return new_weight`, but it gave {result!r}")
            new_weight, states = stored(result, "element"), new_states(state)
            dense = (value for name, value in states.items() if not declared[name].opaque)
            check_results(run, [new_weight, *dense])
            _raise_if_caught(run.refusals)
        except Exception as error:
            if isinstance(error, RuleError) or not _is_raised_on_purpose(error):
                raise _located(error, function.__name__, code) from error
            errors.append(error)
            return Outcome(None, fault=constant(len(errors), F64))
        finally:
            CURRENT_RUN.reset(token)
        fine = frozenset(
            name
            for peak, value in states.items()
            for source in states
            if source != peak and states[source] in run.maxima.get(value, ())
            for name in (source, peak)
        )
        return Outcome(
            new_weight,
            states,
            run.arguments,
            fine=fine,
            reads_shape=run.reads_shape,
            states_apart=states,
            shared=shared(state),
            written_in_place=written_in_place(state),
        )

    def old(name: str) -> Value:
        return stored(old_state(Run(setting, bool), name, declared[name]), declared[name].per)

    outcome = explore(follow, partial(joined, type=setting.type, old=old))
    if outcome.weight is None:
        raise errors[-1]
    for name in sorted(outcome.shared & outcome.written_in_place):
        problem = RuleError(
            f"state.{name} is written in place, and is also made one tensor with another state, "
            "which real tensors would still be at the next step; give one of them a clone()"
        )
        raise _located(problem, function.__name__, code)
    for error in errors:  # The trace is kept, and a traceback would keep every caller's tensors.
        error.__traceback__ = error.__context__ = error.__cause__ = None
    numbers = [name for name, form in forms.items() if form is NUMBER]
    complete = completer(outcome.arguments)
    return Trace(
        function.__name__,
        complete(outcome.weight),
        {name: complete(value) for name, value in outcome.states.items()},
        outcome.fault,
        errors,
        outcome.fine,
        outcome.reads_shape,
        outcome.uneven,
        tuple(complete(value) for value in outcome.arguments if value.op == "total"),
        *check_signs(outcome.states_apart, declared, numbers),
        tuple(complete(value) for value in outcome.arguments if value.op == "torch_call"),
        frozenset(setting.found.apart),
    )
