"""Calls from a rule to ordinary torch code, which runs on real tensors between two kernels."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from hoststep._ir import BOOL, F64, Value, walk
from hoststep._kernels.tracing.traced import ANY_SHAPE, CURRENT_RUN, Dims, RuleError, Run, Traced

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Template = tuple[type, Any]
"""An argument's type, which tells 1 from True, and its value or its parts' templates."""

SOMETHING = torch.empty(0, device="cpu")
"""A tensor in a trial of whether a rule minds its being None. To a call the two are alike."""


def _template(argument: Any, wanted: type, found: list[Any]) -> _Template:
    """Leaves a gap for each `wanted` in the argument, and appends that to `found`."""
    argument = None if argument is SOMETHING else argument
    kind = type(argument)
    if isinstance(argument, wanted):
        found.append(argument)
        value = argument.value if isinstance(argument, Traced) else None
        is_mask = value is not None and value.type is BOOL
        # Two paths share a call only if they give it the same kinds of value.
        return Traced, (is_mask, value is not None and value.op in ANY_SHAPE)
    if _is_container(kind):
        parts = argument.items() if kind is dict else argument
        return kind, tuple(_template(part, wanted, found) for part in parts)
    return kind, argument


def _is_container(kind: type) -> bool:
    return kind in (tuple, list, dict) or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def _filled(template: _Template, values: Iterator[Any]) -> Any:
    kind, content = template
    if _is_container(kind):
        return getattr(kind, "_make", kind)([_filled(part, values) for part in content])
    if kind is not Traced:
        return content
    is_mask, _ = content
    return next(values) != 0 if is_mask else next(values)  # A mask travels as ones and zeros.


@dataclass(frozen=True)
class Call:
    """The `attr` of a "torch_call" value, whose `args` are the arguments that were traced."""

    function: Callable[..., Any]
    template: _Template
    dims: tuple[Dims | None, ...]
    """For each argument, the weight's dimensions along which it varies. None for a number."""
    results: int | None = None
    """How many it returns in a tuple. None if it returns one alone."""
    batched: bool = False
    """It takes and gives tensors that are stacked along a new first dimension."""
    site: Hashable = None
    """Keeps two calls with equal arguments apart, as each may draw its own random numbers."""

    def __call__(self, values: Iterable[Any]) -> Any:
        args, kwargs = _filled(self.template, iter(values))
        return self.function(*args, **kwargs)


def check_results(run: Run, stored: Iterable[Value]) -> None:
    """`stored` are the new values of the weight, and of the state that is not opaque."""
    if not run.results:
        return
    roots = list(stored)
    parts = walk([*roots, *(x for given in run.arguments.values() for x in given)])
    used = {*roots, *(x for part in parts if part.op != "result" for x in part.args)}
    found = run.setting.found.results
    for key, result in run.results.items():
        found[key] = found.get(key, False) or result in used
    if not run.measured <= used:
        raise RuleError(
            "a torch_call's result may have any shape unless the rule computes with it, so the "
            "rule cannot ask for that shape; ask inside the next call, or use weight.shape"
        )


def _tensors_changed(change: Callable[[Tensor], Tensor], nested: Any) -> Any:
    tensors: list[Tensor] = []
    return _filled(_template(nested, Tensor, tensors), map(change, tensors))


def _as_batch_of_one(function: Callable[..., Any], arguments: Any) -> Any:
    args, kwargs = _tensors_changed(lambda tensor: tensor.unsqueeze(0), arguments)
    return _tensors_changed(lambda tensor: tensor[0], function(*args, **kwargs))


def _record(run: Run, call: Call, traced: list[Traced]) -> Any:
    run.reads_shape = True
    try:
        value = Value("torch_call", run.type, attr=call)
    except TypeError:
        raise RuleError(
            "a torch_call takes tensors, numbers, text, and tuples, lists and dicts of those"
        ) from None
    run.arguments[value] = tuple(
        x.value if x.value.op == "opaque" else x.read(run.type if x.dims else F64, in_kernel=True)
        for x in traced
    )
    parts = [Value("result", run.type, (value,), place) for place in range(call.results or 0)]
    tensors, results = list(traced), []
    for place, part in enumerate(parts or [value]):
        run.results[call.site, place], result = part, Traced(run, part, run.all_dims)
        for earlier, other in enumerate(tensors):
            result.memory.link((call.site, earlier, len(tensors)), other.memory)
        tensors.append(result)
        results.append(run.setting.replaced.get((call.site, place), result))
    return tuple(results) if parts else results[0]


@overload
def torch_call(
    function: _Function, *, results: int | None = None, batched: bool = False
) -> _Function: ...
@overload
def torch_call(
    *, results: int | None = None, batched: bool = False
) -> Callable[[_Function], _Function]: ...
def torch_call(function: Any = None, *, results: int | None = None, batched: bool = False) -> Any:
    """Lets a rule call `function` on real tensors, on the weight's own device, between two kernels.

    It must not change its arguments. A result that the rule computes with has the weight's shape.
    One that only goes to opaque state or to another call may have any shape, or be None. An option
    that is a whole number arrives as an int.

    Args:
        results: the function returns a tuple of this many.
        batched: the function takes and returns tensors that are stacked along a new first
            dimension, so one call serves several weights of one shape.

    Example:
        >>> import torch, hoststep
        >>> running_sum = hoststep.torch_call(torch.cumsum)
        >>> @hoststep.optimizer()
        ... def Running(weight, grad, state, *, lr=0.1):
        ...     return weight - lr * running_sum(grad, 0)
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> Running([weight]).step()
        >>> weight.detach()
        tensor([0.9000, 0.8000])
    """
    if results is not None and (type(results) is not int or results < 1):
        raise ValueError(f"results={results!r} must be a whole number, and at least 1")
    if function is None:
        return partial(torch_call, results=results, batched=batched)
    if not callable(function):
        raise TypeError(f"torch_call takes a function, not {function!r}; write results=2 by name")

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments, run = (args, kwargs), CURRENT_RUN.get()
        if run is None:
            return _as_batch_of_one(function, arguments) if batched else function(*args, **kwargs)
        traced: list[Traced] = []
        real: list[Tensor] = []
        template = _template(arguments, Traced, traced)
        _template(arguments, Tensor, real)
        if batched and real:
            raise RuleError("a batched torch_call cannot stack a real tensor; have it read that")
        dims, site = tuple(x.dims and x.counted_dims() for x in traced), run.next_call()
        return _record(run, Call(function, template, dims, results, batched, site), traced)

    return call
