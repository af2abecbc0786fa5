"""Makes an optimizer's class out of a rule."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from hoststep._kernels import Rule, RuleError, State
from hoststep._kernels.tracing.libraries import undecorated
from hoststep._kernels.update import AVERAGED_STEPS
from hoststep._optim.optimizer import HostOptimizer
from hoststep._options import (
    SHARED,
    SIZE,
    TORCH_SWITCHES,
    VERSION_KEY,
    Options,
    Reader,
    number,
    read_rule,
    reader_for,
)
from hoststep._state.tensors import BLOCK_LAYOUT_KEY, ORDINAL_KEY
from hoststep._step.group import shared_states

Decorator = Callable[[Callable[..., Any]], type[HostOptimizer]]

_TAKEN_KEYS = {"step", "weight", "grad", "copy", "named", "result", "carry"}
_TAKEN_KEYS |= {BLOCK_LAYOUT_KEY, ORDINAL_KEY}
_TAKEN_OPTIONS = {"params", "param_names", "rule", AVERAGED_STEPS, VERSION_KEY, *SHARED} - {
    "maximize"
}


def _check(rule: Rule) -> None:
    mistake = rule.mistake
    kinds = [p.kind for p in inspect.signature(rule.function).parameters.values()]
    named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    positional = [kind for kind in kinds[:3] if kind <= Parameter.POSITIONAL_OR_KEYWORD]
    if len(positional) < 3 or any(kind not in named for kind in kinds[3:]):
        raise mistake(
            f"write def {rule.name}(weight, grad, state, *, lr=1e-3), with each option by name"
        )
    for name in sorted(rule.parameters.keys() & _TAKEN_OPTIONS):
        raise mistake(
            f"every optimizer has {name} already; leave it out, or give yours another name"
        )
    for name, state in rule.states.items():
        if not isinstance(state, State):
            raise mistake(f"{name}={state!r} is no state; write {name}=hoststep.State()")
        if name not in shared_states(rule) and (
            name in _TAKEN_KEYS
            or name.startswith(("_", "weight_", "backup_"))
            or name.endswith(("_codes", "_scales"))
        ):
            raise mistake(f"the optimizer uses the name {name!r} itself; give this state another")
        if name in shared_states(rule) and name in {*rule.parameters, *_TAKEN_OPTIONS, *SHARED}:
            raise mistake(f"{name} stands in each param group, so no option can have that name")
        if isinstance(state.init, str) and state.init not in rule.parameters:
            raise mistake(
                f"{name} starts at the option {state.init!r}, which the rule does not take"
            )


def make_class(
    rule: Rule,
    limits: Mapping[str, Reader],
    base: type[HostOptimizer] = HostOptimizer,
    fixed: Mapping[str, Any] = {},
    check: Callable[[Mapping[str, Any]], None] | None = None,
) -> type[HostOptimizer]:
    _check(rule)
    shared = {
        name: Parameter(name, Parameter.KEYWORD_ONLY, default=value)
        for name, (value, _) in SHARED.items()
    }
    parameters = rule.parameters | {
        name: p for name, p in shared.items() if name not in rule.parameters
    }
    known = {**limits, **TORCH_SWITCHES, **{name: reader for name, (_, reader) in SHARED.items()}}
    readers = {
        name: known.get(name) or reader_for(name, p.default) for name, p in parameters.items()
    }
    unlisted = {"rule": None, AVERAGED_STEPS: 0.0} | dict.fromkeys(shared_states(rule), 0.0)
    readers |= dict.fromkeys(unlisted, number) | {"rule": read_rule, AVERAGED_STEPS: SIZE}
    defaults = {name: p.default for name, p in parameters.items()} | unlisted
    options = Options(readers, defaults, check, frozenset(unlisted))
    first = Parameter("params", Parameter.POSITIONAL_OR_KEYWORD)
    signature = inspect.Signature(
        [first, *(p for name, p in parameters.items() if name not in fixed)]
    )

    def __init__(self: HostOptimizer, params: Any, *args: Any, **kwargs: Any) -> None:
        HostOptimizer.__init__(self, params, *args, **kwargs)

    instance = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    vars(__init__)["__signature__"] = signature.replace(
        parameters=[instance, *signature.parameters.values()]
    )
    function = rule.function
    members: dict[str, Any] = {
        "__module__": function.__module__,
        "__qualname__": function.__qualname__,
        "__doc__": function.__doc__,
    }
    members |= {
        "__init__": __init__,
        "rule": staticmethod(function),
        "_rule": rule,
        "_options": options,
    }
    return type(rule.name, (base,), members | {"_signature": signature, "_fixed": fixed})


def optimizer(*misplaced: Any, **states: State) -> Decorator:
    """Turns a PyTorch function into an optimizer class, with every option that the others have.

    The function takes a weight, its gradient, its state and then its options, and returns the new
    weight. It is traced, and compiled into one kernel. The keywords here declare the state.

    Example:
        >>> import torch, hoststep
        >>> @hoststep.optimizer(exp_avg=hoststep.State())
        ... def Tiger(weight, grad, state, *, lr=1e-3, beta=0.965):
        ...     state.exp_avg = torch.lerp(grad, state.exp_avg, beta)
        ...     return weight - lr * state.exp_avg.sign()
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> Tiger([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    if misplaced:
        raise RuleError(
            "write @hoststep.optimizer(), with any state by keyword: exp_avg=hoststep.State()"
        )

    def decorate(function: Callable[..., Any]) -> type[HostOptimizer]:
        if not inspect.isfunction(function := undecorated(function)):
            raise RuleError(f"a rule is a function, not {function!r}; write it with def")
        return make_class(Rule(function, states), {})

    return decorate
