"""Versions of `math`, and of some of torch's and Python's functions, that take traced values."""

import builtins
import math
from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType
from typing import Any

import torch

from hoststep._kernels.tracing.functions import OF_LIBM, function_of
from hoststep._kernels.tracing.traced import OPERATIONS, Traced


def _either(plain: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        given = any(isinstance(x, Traced) for x in (*args, *kwargs.values()))
        return (traced if given else plain)(*args, **kwargs)

    return call


def _module_like(module: ModuleType, traced: dict[str, Callable[..., Any]]) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update({name: _either(getattr(module, name), f) for name, f in traced.items()})
    vars(copy)["__getattr__"] = partial(getattr, module)
    return copy


def _item_of(function: Callable[..., Any], *operands: Any) -> Any:
    return function(*operands).item()


def _log(number: Any, base: Any = None) -> Any:
    return function_of("log", number) if base is None else _MATH.log(number) / _MATH.log(base)


def _tensor(data: Traced, dtype: Any = None, device: Any = None) -> Any:
    converted = data.to(dtype)
    return Traced(data.run, converted.value, converted.dims)


def _as_tensor(data: Traced, dtype: Any = None, device: Any = None) -> Any:
    return _tensor(data, dtype) if data.is_immutable else data.to(dtype)


def _extreme(name: str) -> Callable[..., Any]:
    def of_traced(*operands: Any) -> Any:
        return reduce(_either(getattr(builtins, name), OPERATIONS[f"{name}imum"]), operands)

    return _either(getattr(builtins, name), of_traced)


class _Float(float):
    def __new__(cls, value: Any = 0.0) -> Any:
        return value.float().item() if isinstance(value, Traced) else float(value)


class _Int(int):
    def __new__(cls, value: Any = 0, *base: int) -> Any:
        return _MATH.trunc(value) if isinstance(value, Traced) else int(value, *base)


def _own(kinds: Any) -> Any:
    parts = kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", None)
    return {_Float: float, _Int: int}.get(kinds, kinds) if parts is None else (*map(_own, parts),)


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Traced):
        value = 0.0 if value.dims is None else torch.empty(0)
    return isinstance(value, _own(kinds))


_OF_MATH = {
    name: OPERATIONS[name] for name in (*OF_LIBM, "sqrt", "pow", "copysign") if hasattr(math, name)
}
_OF_MATH |= {name: OPERATIONS[name] for name in ("isnan", "isinf", "isfinite")}
_OF_MATH |= {"log": _log, "fabs": abs}
_MATH = _module_like(math, {name: partial(_item_of, f) for name, f in _OF_MATH.items()})

# Older releases of torch refuse anything but a number for `alpha`, `value` and the like.
_WITH_SCALARS = "add", "sub", "addcmul", "addcdiv", "clamp", "clip", "full_like", "nan_to_num"
_TORCH = _module_like(
    torch,
    {name: partial(Traced.call, name) for name in _WITH_SCALARS}
    | {"tensor": _tensor, "as_tensor": _as_tensor, "is_tensor": lambda x: x.dims is not None},
)

STAND_INS = {id(getattr(math, name)): getattr(_MATH, name) for name in _OF_MATH}
STAND_INS |= {id(math): _MATH, id(torch): _TORCH}
"""By the id of what they stand for."""

BUILTINS: dict[str, Any] = {
    "float": _Float,
    "int": _Int,
    "isinstance": _isinstance,
    "max": _extreme("max"),
    "min": _extreme("min"),
}
