"""Versions of `math`, and of some of torch's and Python's functions, that take traced values."""

import builtins
import math
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType
from typing import Any

import torch

from hoststep._kernels.tracing.functions import OF_LIBM, function_of
from hoststep._kernels.tracing.libraries import undecorated
from hoststep._kernels.tracing.operations import where
from hoststep._kernels.tracing.traced import CURRENT_RUN, OPERATIONS, RuleError, Traced

_STAND_INS: dict[int, Any] = {}
"""By the id of what they stand for."""


def stand_in(thing: Any) -> Any:
    """What a rule that is being traced sees in its place."""
    return _STAND_INS.get(id(thing)) or undecorated(thing)


class _Equal:
    """A stand-in equals what it stands for, in comparisons and as a key."""

    plain: Any

    def __eq__(self, other: object) -> bool:
        return self.plain is _plain(other)

    def __hash__(self) -> int:
        return hash(self.plain)


def _plain(thing: Any) -> Any:
    return thing.plain if isinstance(thing, _Equal) else thing


class _Function(_Equal):
    def __init__(self, plain: Any, traced: Callable[..., Any], always: bool = False) -> None:
        """`traced` is called if an argument is traced, or `always`."""
        self.plain, self._traced, self._always = plain, traced, always
        _STAND_INS[id(plain)] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self._always or any(isinstance(x, Traced) for x in (*args, *kwargs.values()))
        return (self._traced if given else self.plain)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)


class _NumberType(_Equal, type):
    def __instancecheck__(cls, value: Any) -> bool:
        return _isinstance(value, cls)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(_plain(kind), cls.plain)

    @property
    def dtype(cls) -> Any:
        """NumPy asks for this in `array.astype(int)`. It would otherwise store objects."""
        return sys.modules["numpy"].dtype(cls.plain)


class _Float(float, metaclass=_NumberType):
    plain = float

    def __new__(cls, value: Any = 0.0) -> Any:
        return value.float().item() if isinstance(value, Traced) else float(value)


class _Int(int, metaclass=_NumberType):
    plain = int

    def __new__(cls, value: Any = 0, *base: int) -> Any:
        return value.trunc().item() if isinstance(value, Traced) else int(value, *base)


_Float.__name__, _Int.__name__ = "float", "int"
_STAND_INS |= {id(float): _Float, id(int): _Int}


def _asked(question: Callable[[Any], Any], value: Any) -> Any:
    """What a question about its type gives for the real value."""
    if not isinstance(value, Traced):
        return question(value)
    if not value.is_immutable:
        return question(torch.empty(0))
    if value.dtype is torch.bool:
        return question(False)
    if question(0) != question(0.0):
        raise RuleError(
            "a rule cannot tell an int from a float, as either may be set during a run; test "
            "x % 1 == 0, or add an option that says which is meant"
        )
    return question(0.0)


def _plain_types(kinds: Any) -> Any:
    parts = kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", None)
    return _plain(kinds) if parts is None else tuple(map(_plain_types, parts))


def _isinstance(value: Any, kinds: Any) -> bool:
    return bool(_asked(lambda real: isinstance(_plain(real), _plain_types(kinds)), value))


def _type(value: Any, *of_new_class: Any) -> Any:
    return type(value, *of_new_class) if of_new_class else stand_in(_asked(type, value))


def _noting(lookup: Callable[..., Any], thing: Any, name: str, *default: Any) -> Any:
    """The bytecode does not show which attribute getattr() or hasattr() asks for."""
    if run := CURRENT_RUN.get():
        run.setting.attributes.add(name)
    if lookup is hasattr:
        return _asked(lambda real: hasattr(real, name), thing)
    return _type(thing) if name == "__class__" else lookup(thing, name, *default)


def _extreme(name: str, beats: Callable[[Any, Any], Any], *operands: Any, **how: Any) -> Any:
    """As Python's, it keeps the earlier of two values unless the later beats it."""
    if len(operands) == 1 and not how:
        operands = (list(operands[0]),)
    values = operands[0] if len(operands) == 1 else operands
    if how or not any(isinstance(x, Traced) for x in values):
        return getattr(builtins, name)(*operands, **how)

    def better(best: Any, other: Any) -> Any:
        if any(getattr(x, "dims", None) for x in (best, other)):
            return OPERATIONS[f"{name}imum"](best, other)
        if not any(isinstance(x, Traced) for x in (best, other)):
            return other if beats(other, best) else best
        return where(beats(other, best), other, best)

    return reduce(better, values)


def _item_of(function: Callable[..., Any], *operands: Any) -> Any:
    return function(*operands).item()


def _log(number: Any, base: Any = None) -> Any:
    log = stand_in(math.log)
    return function_of("log", number) if base is None else log(number) / log(base)


def _tensor(data: Traced, dtype: Any = None, device: Any = None) -> Any:
    converted = data.to(dtype)
    return Traced(data.run, converted.value, converted.dims)


def _as_tensor(data: Traced, dtype: Any = None, device: Any = None) -> Any:
    return _tensor(data, dtype) if data.is_immutable else data.to(dtype)


def _module_like(module: ModuleType, traced: dict[str, Callable[..., Any]]) -> None:
    copy = _STAND_INS[id(module)] = ModuleType(module.__name__)
    for name in traced.keys() & vars(module).keys():
        vars(copy)[name] = _Function(getattr(module, name), traced[name])
    vars(copy)["__getattr__"] = partial(getattr, module)


_OF_MATH = {name: OPERATIONS[name] for name in (*OF_LIBM, "sqrt", "pow", "copysign")}
_OF_MATH |= {name: OPERATIONS[name] for name in ("isnan", "isinf", "isfinite")}
_OF_MATH |= {"log": _log, "fabs": abs}
_module_like(math, {name: partial(_item_of, function) for name, function in _OF_MATH.items()})

# Older releases of torch refuse anything but a number for `alpha`, `value` and the like.
_WITH_SCALARS = "add", "sub", "addcmul", "addcdiv", "clamp", "clip", "full_like", "nan_to_num"
_module_like(
    torch,
    {name: partial(Traced.call, name) for name in _WITH_SCALARS}
    | {"tensor": _tensor, "as_tensor": _as_tensor, "is_tensor": lambda x: not x.is_immutable},
)

_Function(isinstance, _isinstance, always=True)
_Function(type, _type, always=True)
_Function(getattr, partial(_noting, getattr), always=True)
_Function(hasattr, partial(_noting, hasattr), always=True)
_Function(max, partial(_extreme, "max", operator.gt), always=True)
_Function(min, partial(_extreme, "min", operator.lt), always=True)
