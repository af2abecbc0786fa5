"""A stage of a rule that is ordinary torch, on real tensors."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

from hoststep._ir import F64, Value
from hoststep._kernels.tracing.traced import Dims, Traced

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Template = tuple[type, Any]
"""An argument's type, which tells 1 from True, and its value or its parts' templates."""


def _template(argument: Any, traced: list[Traced]) -> _Template:
    if isinstance(argument, Traced):
        traced.append(argument)
        return Traced, None
    if type(argument) in (tuple, list, dict):
        parts = argument.items() if isinstance(argument, dict) else argument
        return type(argument), tuple(_template(part, traced) for part in parts)
    return type(argument), argument


def _filled(template: _Template, values: Iterator[Any]) -> Any:
    kind, content = template
    if kind in (tuple, list, dict):
        return kind([_filled(part, values) for part in content])
    return next(values) if kind is Traced else content


@dataclass(frozen=True)
class Call:
    """The `attr` of a "torch_call" value, whose `args` are the arguments that were traced."""

    function: Callable[..., Any]
    template: _Template
    dims: tuple[Dims | None, ...]

    def __call__(self, values: Iterable[Any]) -> Any:
        args, kwargs = _filled(self.template, iter(values))
        return self.function(*args, **kwargs)


def torch_call(function: _Function) -> _Function:
    """Lets a rule call `function` on real tensors, on the weight's own device, between two kernels.

    It must not change its arguments, and returns a tensor of the weight's shape. An option that is
    a whole number arrives as an int.

    Example:
        >>> import torch, hoststep
        >>> squash = hoststep.torch_call(torch.tanh)
        >>> @hoststep.optimizer()
        ... def Soft(weight, grad, state, *, lr=0.1):
        ...     return weight - lr * squash(grad)
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> Soft([weight]).step()
        >>> weight.detach()
        tensor([0.9238, 0.9238])
    """

    @wraps(function)
    def stage(*args: Any, **kwargs: Any) -> Any:
        traced: list[Traced] = []
        template = _template((args, kwargs), traced)
        if not traced:
            return function(*args, **kwargs)
        run = traced[0].run
        run.reads_shape = True
        values = tuple(x.read(run.type if x.dims else F64, in_kernel=True) for x in traced)
        call = Call(function, template, tuple(x.dims for x in traced))
        return Traced(run, Value("torch_call", run.type, values, call), run.all_dims)

    return cast(_Function, stage)
