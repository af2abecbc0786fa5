"""Runs a rule along all of its paths, and gives what it computes as one `Trace`."""

import copy
import dis
import linecache
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch

from hoststep._ir import BOOL, F64, Type, Value, constant, reachable, rewriter, scalar, select
from hoststep._ir.interpreter import work_out
from hoststep._kernels.state import State
from hoststep._kernels.tracing import paths
from hoststep._kernels.tracing.operations import rounded_to_float32
from hoststep._kernels.tracing.surroundings import with_stand_ins
from hoststep._kernels.tracing.traced import RuleError, Run, Traced

NUMBER = object()
"""Stands, in the form of a rule's options, for a value that is known only at run time."""

COUNT_BEFORE = scalar("state.step", F64)
_IS_FIRST = (COUNT_BEFORE + 1.0).equals(1.0)
_NO_FAULT = constant(0, F64)
_LIBRARIES = (str(Path(__file__).parent), str(Path(torch.__file__).parent))


@dataclass(frozen=True, eq=False)
class Trace:
    """A rule's results, as graphs over "input" values: "weight", "grad" and "state.<name>".

    "seen weight" is the weight as the model sees it, which is what a reduction of it takes.
    """

    name: str
    weight: Value
    states: Mapping[str, Value]
    """The new value of each state that the rule touches."""
    fault: Value = _NO_FAULT
    """A formula. Where the rule would raise, it is one more than the index in `errors`."""
    errors: list[Exception] = field(default_factory=list)
    fine: frozenset[str] = frozenset()
    """Each running maximum and the state that feeds it: it would collect their rounding noise."""
    reads_shape: bool = False
    uneven: bool = False
    """Whether some paths touch state that others do not."""

    def error_for(self, numbers: Mapping[str, float]) -> Exception | None:
        """What the rule would raise, given its named scalars."""
        fault = 0 if self.fault is _NO_FAULT else int(work_out(self.fault, numbers))
        return copy.copy(self.errors[fault - 1]) if fault else None

    def computes_as(self, other: "Trace") -> bool:
        return (self.weight, self.states, self.fault) == (other.weight, other.states, other.fault)

    @cached_property
    def roots(self) -> tuple[Value, ...]:
        return self.weight, *self.states.values()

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
    def counts_steps(self) -> bool:
        """Whether it needs to know more than which step is the first."""
        later = rewriter(lambda value: constant(False, BOOL) if value is _IS_FIRST else None)
        formulas = [later(value.attr) for value in reachable(self.roots, "scalar")]
        return COUNT_BEFORE in reachable(formulas, "scalar")


class _Namespace:
    """The `state` that a rule is given."""

    def __init__(self, run: Run, declared: Mapping[str, State]) -> None:
        vars(self).update(_run=run, _declared=declared, _touched={})

    def __getattr__(self, name: str) -> Any:
        if name == "step":
            return Traced(self._run, COUNT_BEFORE + 1.0, None, is_immutable=True)
        if name not in self._declared:
            raise RuleError(
                f"state.{name} is not declared; write @hoststep.optimizer({name}=hoststep.State())"
            )
        return self._touched.setdefault(name, _old_state(self._run, name, self._declared[name]))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step":
            raise RuleError("state.step counts by itself, from 1; leave this line out")
        old, new = getattr(self, name), self._run.take(value)
        fitted = old.clone().copy_(new)
        if self._declared[name].per == "tensor":
            self._touched[name] = _cell(rounded_to_float32(fitted))
        else:  # As in Python, the state and the value that it is given become one tensor.
            self._touched[name] = new if (new.dims, new.dtype) == (old.dims, old.dtype) else fitted

    def __getitem__(self, name: str) -> NoReturn:
        raise RuleError(f"state has attributes, not keys; write state.{name}")

    __setitem__ = __contains__ = lambda self, name, *_: self[name]


def _cell(number: Traced) -> Traced:
    number.is_immutable = False
    return number


def _old_state(run: Run, name: str, declared: State) -> Traced:
    if declared.per == "tensor":
        return _cell(run.number(f"state.{name}"))
    return Traced(run, run.given(f"state.{name}"), declared.dims(run.ndim))


def _stored(run: Run, traced: Traced, per: str) -> Value:
    return traced.read(F64 if per == "tensor" else run.type, in_kernel=True)


def _argument(run: Run, name: str, form: Any) -> Any:
    if isinstance(form, tuple):
        return tuple(_argument(run, f"{name}[{place}]", part) for place, part in enumerate(form))
    return run.number(name) if form is NUMBER else with_stand_ins(form)


def _is_raised_on_purpose(error: Exception) -> bool:
    """Whether the rule itself says `raise` or `assert`."""
    last = error.__traceback__
    assert last
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    raises = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return raises and not code.co_filename.startswith(_LIBRARIES)


def _located(error: Exception, function: Callable[..., Any]) -> RuleError:
    """Names the last line of the user's that was running."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [(f.filename, f.lineno or 0) for f in frames if not f.filename.startswith(_LIBRARIES)]
    file, line = (
        places[-1] if places else (function.__code__.co_filename, function.__code__.co_firstlineno)
    )
    text = linecache.getline(file, line).strip()
    problem = error if isinstance(error, RuleError) else f"{type(error).__name__}: {error}"
    return RuleError(f'{function.__name__}: {problem}\n  File "{file}", line {line}\n    {text}')


def trace(
    function: Callable[..., Any],
    declared: Mapping[str, State],
    forms: Mapping[str, Any],
    ndim: int,
    type: Type,
) -> Trace:
    """Raises RuleError for a mistake, and the rule's own error if it raises one on every path."""
    errors: list[Exception] = []

    def follow(decide: Callable[[Value], bool]) -> Trace | Value:
        run = Run(type, ndim, decide)
        weight, grad = (Traced(run, run.given(name), run.all_dims) for name in ("weight", "grad"))
        state = _Namespace(run, declared)
        options = {name: _argument(run, name, form) for name, form in forms.items()}
        try:
            result = function(weight, grad, state, **options)
            if not isinstance(result, Traced) or result.dims != run.all_dims:
                raise RuleError(f"a rule must end with `return new_weight`, but it gave {result!r}")
        except Exception as error:
            if isinstance(error, RuleError) or not _is_raised_on_purpose(error):
                raise _located(error, function) from error
            errors.append(error)
            return constant(len(errors), F64)
        touched = {
            name: _stored(run, new, declared[name].per) for name, new in state._touched.items()
        }
        fine = {
            name
            for peak, value in touched.items()
            for source in touched
            if source != peak and touched[source] in run.maxima.get(value, ())
            for name in (source, peak)
        }
        new_weight = _stored(run, result, "element")
        return Trace(
            function.__name__,
            new_weight,
            touched,
            _NO_FAULT,
            errors,
            frozenset(fine),
            run.reads_shape,
        )

    def join(condition: Value, one: Trace | Value, other: Trace | Value) -> Trace | Value:
        faults = [side.fault if isinstance(side, Trace) else side for side in (one, other)]
        fault = faults[0] if faults[0] is faults[1] else select(condition, *faults)
        traces = [side for side in (one, other) if isinstance(side, Trace)]
        if not traces:
            return fault
        first, second = traces[0], traces[-1]
        merge, run = paths.merger(condition, type), Run(type, ndim, bool)
        states = {}
        for name in {**first.states, **second.states}:
            old = _stored(run, _old_state(run, name, declared[name]), declared[name].per)
            states[name] = merge(first.states.get(name, old), second.states.get(name, old))
        return Trace(
            first.name,
            merge(first.weight, second.weight),
            states,
            fault,
            errors,
            first.fine | second.fine,
            first.reads_shape or second.reads_shape,
            first.uneven or second.uneven or first.states.keys() != second.states.keys(),
        )

    outcome = paths.explore(follow, join)
    if not isinstance(outcome, Trace):
        raise errors[-1]
    for error in errors:  # The trace is kept, and a traceback would keep every caller's tensors.
        error.__traceback__ = error.__context__ = error.__cause__ = None
    return outcome
