"""The `state` that a rule is given while it is traced."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

from hoststep._ir import F64, Value, scalar
from hoststep._kernels.state import ONE_NUMBER, State
from hoststep._kernels.tracing.operations import rounded_to_float32
from hoststep._kernels.tracing.traced import ANY_SHAPE, Dims, RuleError, Run, Traced

COUNT_BEFORE = scalar("state.step", F64)


def old_state(run: Run, name: str, declared: State) -> Traced:
    if declared.per in ONE_NUMBER:
        return Traced(run, scalar(f"state.{name}", F64), None)
    value = Value("opaque", run.type, attr=name) if declared.opaque else run.given(f"state.{name}")
    return Traced(run, value, run.setting.shrunk.get(name, declared.dims(run.ndim)))


def stored(traced: Traced, per: str) -> Value:
    """The value that a kernel stores for it."""
    if per == "opaque":
        return traced.value
    return traced.read(F64 if per in ONE_NUMBER else traced.run.type, in_kernel=True)


class Namespace:
    def __init__(self, run: Run, declared: Mapping[str, State]) -> None:
        vars(self).update(_run=run, _declared=declared, _touched={}, _old={})

    def __getattr__(self, name: str) -> Any:
        if name == "step":
            return Traced(self._run, COUNT_BEFORE + 1.0, None, is_immutable=True)
        if name not in self._declared:
            raise RuleError(
                f"state.{name} is not declared; write @hoststep.optimizer({name}=hoststep.State())"
            )
        if name not in self._touched:
            if name in self._run.setting.replaced:
                return self._run.setting.replaced[name]
            self._old[name] = self._touched[name] = old_state(self._run, name, self._declared[name])
        return self._touched[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step":
            raise RuleError("state.step counts by itself, from 1; leave this line out")
        old, per = getattr(self, name), self._declared[name].per
        if per == "opaque":
            if self._run.setting.replaced and not isinstance(value, Traced):  # The store must show.
                value = Traced(self._run, Value("opaque", self._run.type, attr=""), Dims())
            self._touched[name] = _from_call(name, value)
            return
        new = self._run.take(value)
        fitted = _fitted(self, name, new)
        # As in Python, the state and the value that it is given become one tensor.
        if per in ONE_NUMBER:
            fitted = rounded_to_float32(fitted) if per == "tensor" else fitted
            self._touched[name] = new.viewed_as(fitted) if new.dtype == old.dtype else fitted
        else:
            self._touched[name] = new

    def __getitem__(self, name: str) -> NoReturn:
        raise RuleError(f"state has attributes, not keys; write state.{name}")

    __setitem__ = __contains__ = lambda self, name, *_: self[name]


def _fitted(state: Namespace, name: str, new: Traced) -> Traced:
    """A copy of `new`, with the shape and the dtype that the state is stored in."""
    declared = state._declared[name]
    blank = old_state(state._run, name, declared)
    blank.dims = None if declared.per in ONE_NUMBER else declared.dims(state._run.ndim)
    return blank.copy_(new)


def _from_call(name: str, value: Any) -> Traced:
    if not isinstance(value, Traced) or value.value.op not in ANY_SHAPE:
        raise RuleError(
            f"state.{name} is opaque, so it holds only what a torch_call returns, unchanged; "
            "do the arithmetic inside the call"
        )
    return value


def new_states(state: Namespace) -> dict[str, Value]:
    """The value of each state that the rule has touched."""
    values, shrunk = {}, state._run.setting.found.shrunk
    for name in written_in_place(state):  # The next step will write to what it now holds.
        state._touched[name].memory.note_write()
    for name, new in state._touched.items():
        per = state._declared[name].per
        whole = _from_call(name, new) if per == "opaque" else _fitted(state, name, new)
        if (dims := new.dims or Dims()) < (whole.dims or Dims()):
            shrunk[name] = shrunk.get(name, dims) & dims
        values[name] = stored(whole, per)
    return values


def shared(state: Namespace) -> frozenset[str]:
    """The states that end the step as one tensor with another."""
    memories = {name: id(new.memory) for name, new in state._touched.items()}
    counts = Counter(memories.values())
    return frozenset(name for name, memory in memories.items() if counts[memory] > 1)


def written_in_place(state: Namespace) -> frozenset[str]:
    """The states whose tensor from the last step has been written to."""
    return frozenset(
        name
        for name, now in state._old.items()
        if now._value is not old_state(state._run, name, state._declared[name]).value
    )
