"""The `state` that a rule is given while it is traced."""

from collections.abc import Mapping
from typing import Any, NoReturn

from hoststep._ir import F64, Value, scalar
from hoststep._kernels.state import ONE_NUMBER, State
from hoststep._kernels.tracing.calls import ANY_SHAPE
from hoststep._kernels.tracing.operations import rounded_to_float32
from hoststep._kernels.tracing.traced import RuleError, Run, Traced

COUNT_BEFORE = scalar("state.step", F64)


def old_state(run: Run, name: str, declared: State) -> Traced:
    if declared.per in ONE_NUMBER:
        return Traced(run, scalar(f"state.{name}", F64), None)
    value = Value("opaque", run.type, attr=name) if declared.opaque else run.given(f"state.{name}")
    return Traced(run, value, declared.dims(run.ndim))


def stored(traced: Traced, per: str) -> Value:
    """The value that a kernel stores for it."""
    if per == "opaque":
        return traced.value
    return traced.read(F64 if per in ONE_NUMBER else traced.run.type, in_kernel=True)


class Namespace:
    def __init__(self, run: Run, declared: Mapping[str, State]) -> None:
        vars(self).update(_run=run, _declared=declared, _touched={})

    def __getattr__(self, name: str) -> Any:
        if name == "step":
            return Traced(self._run, COUNT_BEFORE + 1.0, None, is_immutable=True)
        if name not in self._declared:
            raise RuleError(
                f"state.{name} is not declared; write @hoststep.optimizer({name}=hoststep.State())"
            )
        return self._touched.setdefault(name, old_state(self._run, name, self._declared[name]))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step":
            raise RuleError("state.step counts by itself, from 1; leave this line out")
        old, per = getattr(self, name), self._declared[name].per
        if per == "opaque":
            self._touched[name] = _from_call(name, value)
            return
        new = self._run.take(value)
        fitted = old.clone().copy_(new)
        if per in ONE_NUMBER:
            self._touched[name] = rounded_to_float32(fitted) if per == "tensor" else fitted
        else:  # As in Python, the state and the value that it is given become one tensor.
            self._touched[name] = new if (new.dims, new.dtype) == (old.dims, old.dtype) else fitted

    def __getitem__(self, name: str) -> NoReturn:
        raise RuleError(f"state has attributes, not keys; write state.{name}")

    __setitem__ = __contains__ = lambda self, name, *_: self[name]


def _from_call(name: str, value: Any) -> Traced:
    if not isinstance(value, Traced) or value.value.op not in ANY_SHAPE:
        raise RuleError(
            f"state.{name} is opaque, so it holds only what a torch_call returns, unchanged; "
            "do the arithmetic inside the call"
        )
    return value


def new_states(state: Namespace) -> dict[str, Value]:
    """The value of each state that the rule has touched."""
    values = {}
    for name, new in state._touched.items():
        per = state._declared[name].per
        values[name] = stored(_from_call(name, new) if per == "opaque" else new, per)
    return values
