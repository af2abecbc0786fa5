"""Checks a param group's options, and reads them as plain Python values."""

import contextlib
import math
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Integral
from typing import Any

import torch

from hoststep._formats import ROUNDINGS
from hoststep._options.text import from_text, has_text

Reader = Callable[[Any], Any]
"""Gives an option's plain value, or raises with the words for what it must be."""

VERSION_KEY = "hoststep_format"
FORMAT_VERSION = 1
WHOLE = ("max_grad_norm", "skip_nonfinite", "seed", "undo", "device_budget")
"""Options of the whole optimizer. Every group holds them, and all must agree."""
BUILT_IN: dict[str, type] = {}
"""The classes that a group's "rule" may give by name."""
_UNITS = {"": 1} | {
    prefix + binary: base**power
    for power, prefix in enumerate("kmgt", 1)
    for binary, base in (("", 1000), ("i", 1024))
}


def plain(value: Any) -> Any:
    """Numbers, text and lists of NumPy or of a config library, as Python's own."""
    if isinstance(value, Enum):
        return plain(value.value) if isinstance(value.value, str | int | float) else value.name
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "tolist") and not isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, bool | torch.Tensor | Mapping | bytes | complex):
        return value
    if hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__"):
        if hasattr(value, "keys"):
            return value
        items = [plain(value[place]) for place in range(len(value))]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, Integral):
        return int(value)
    return float(value) if hasattr(value, "__float__") else value


def number(value: Any) -> float:
    if isinstance(value, torch.Tensor):
        value = value.item() if value.numel() == 1 else None
    elif type(value) is not float:
        value = plain(value)
    if not isinstance(value, int | float):
        raise TypeError("a number or a tensor of one element")
    return float(value)


@dataclass(frozen=True)
class Within:
    low: float
    high: float
    """The first value that is too large."""
    wanted: str

    def __call__(self, value: Any) -> float:
        if not self.low <= (found := number(value)) < self.high:
            raise ValueError(self.wanted)
        return found


def above(bound: float) -> float:
    return math.nextafter(bound, math.inf)


FINITE = Within(above(-math.inf), math.inf, "finite")
SIZE = Within(0.0, math.inf, "finite and not negative")
RATE = Within(-1e-12, math.inf, SIZE.wanted)  # A schedule can end just below zero.
FRACTION = Within(0.0, above(1.0), "from 0 to 1")
_LOSS_SCALE = Within(2.0**-126, 2.0**126, "positive, and within the range of fp32")


def several(*readers: Reader) -> Reader:
    def read(value: Any) -> tuple[Any, ...]:
        items = list(value) if isinstance(value, torch.Tensor) and value.dim() else plain(value)
        if not isinstance(items, list | tuple) or len(items) != len(readers):
            raise ValueError("a pair" if len(readers) == 2 else f"{len(readers)} values")
        return tuple(reader(item) for reader, item in zip(readers, items, strict=True))

    return read


def optional(reader: Reader) -> Reader:
    return lambda value: None if value is None else reader(value)


def one_of(*choices: Any) -> Reader:
    def read(value: Any) -> Any:
        if value not in choices:
            raise ValueError("one of " + ", ".join(map(repr, choices)))
        return choices[choices.index(value)]

    return read


@dataclass(frozen=True)
class HeldIfUsed:
    """The reader of an option that older checkpoints lack.

    torch.distributed.checkpoint refuses a checkpoint that lacks any key of a live param group. So
    a group holds such an option only if it differs from its default.
    """

    reader: Reader

    def __call__(self, value: Any) -> Any:
        return self.reader(value)


FLAG = one_of(False, True)
_BETA = Within(0.0, 1.0, "two numbers, each at least 0 and below 1")
BETAS = several(_BETA, _BETA)
_OVERSHOT: dict[Reader, Reader] = {
    RATE: FINITE,
    BETAS: several(replace(_BETA, low=above(-1.0)), _BETA),
}
"""During a run a schedule may carry these below zero, where the formula still has a meaning."""


def has_enum(value: Any) -> bool:
    return any(map(has_enum, value)) if type(value) in (list, tuple) else isinstance(value, Enum)


def _member_of(kind: type[Enum]) -> Reader:
    """A checkpoint or a config file gives a member by its value or its name."""

    def read(value: Any) -> Enum:
        with contextlib.suppress(ValueError):
            return kind(value)
        return kind[one_of(*kind.__members__)(value)]

    return optional(read)


def any_value(value: Any) -> Any:
    """For an option of a user's rule. Its numbers become floats, and so run-time arguments."""
    if not has_enum(value):
        value = value.squeeze().tolist() if isinstance(value, torch.Tensor) else plain(value)
    if isinstance(value, list | tuple):
        return tuple(map(any_value, value))
    if not isinstance(value, Hashable) or value != value:
        raise ValueError("a number, a flag, text, None, a function, or a tuple of those")
    return float(value) if type(value) is int else value


def reader_for(name: str, default: Any) -> Reader:
    """For an option that a rule has set no limits to. Its default shows what kind it is."""
    if isinstance(default, Enum):
        return _member_of(type(default))
    if isinstance(default, bool):
        return FLAG
    if isinstance(default, int | float):
        return RATE if name == "lr" else FINITE if math.isfinite(default) else any_value
    return any_value


def _max_norm(value: Any) -> float:
    if isinstance(value, bool) or not number(value) > 0:
        raise ValueError("None or positive")
    return number(value)


def _seed(value: Any) -> int:
    if not isinstance(value := plain(value), int) or not -(2**63) <= value < 2**64:
        raise ValueError("an integer of at most 64 bits")
    return int(value)


def _state_dtype(value: Any) -> Any:
    if isinstance(value, str):
        value = getattr(torch, value.removeprefix("torch."), value)
    return one_of(None, torch.float32, torch.bfloat16, torch.int8)(value)


def _budget(value: Any) -> int | str:
    if (value := plain(value)) == "auto":
        return "auto"
    if isinstance(value, str) and (
        found := re.fullmatch(r"\s*([\d.]+)\s*(\w*?)b?\s*", value.lower())
    ):
        value = float(found[1]) * _UNITS.get(found[2], math.nan)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError('None, "auto", a number of bytes, or text such as "6GiB" or "1.5 GB"')
    return int(value)


def read_rule(value: Any) -> Any:
    if isinstance(value, str):
        by_name = {name.lower(): kind for name, kind in BUILT_IN.items()}
        value = by_name.get(value.lower().removeprefix("hoststep."), value)
    if value is not None and not (isinstance(value, type) and hasattr(value, "_rule")):
        raise ValueError(f"a hoststep optimizer's class, or one of {', '.join(sorted(BUILT_IN))}")
    return value


def _off(reason: str) -> Reader:
    def read(value: Any) -> bool:
        if value:
            raise ValueError(f"False: {reason}")
        return False

    return read


SHARED: dict[str, tuple[Any, Reader]] = {
    "maximize": (False, FLAG),
    "state_dtype": (None, _state_dtype),
    "rounding": ("compensated", one_of(*ROUNDINGS)),
    "ema_decay": (None, HeldIfUsed(optional(FRACTION))),
    "ema_warmup": (False, HeldIfUsed(FLAG)),
    "max_grad_norm": (None, optional(_max_norm)),
    "skip_nonfinite": (False, FLAG),
    "seed": (0, _seed),
    "undo": (False, FLAG),
    "offload": (False, FLAG),
    "release_grads": (False, HeldIfUsed(FLAG)),
    "device_budget": (None, HeldIfUsed(optional(_budget))),
}
"""The options of every optimizer, with their defaults."""

TORCH_SWITCHES: dict[str, Reader] = {
    "foreach": one_of(None, False, True),
    "fused": one_of(None, False, True),
    "capturable": _off("a step runs on the host, so no CUDA graph can capture it"),
    "differentiable": _off("autograd cannot see into a step"),
}
"""They pick among torch's implementations. An optimizer has those that its rule lists."""


def read_option(name: str, value: Any, reader: Reader, where: str = "") -> Any:
    try:
        return reader(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"Invalid {name}={value!r}{where}: it must be {error}") from None


def read_loss_scale(value: Any) -> float:
    scale: float = read_option("loss_scale", value, _LOSS_SCALE)
    return scale


@dataclass(frozen=True)
class AtStart:
    """A check that only new groups get, as a schedule may pass through what it refuses."""

    check: Callable[[Mapping[str, Any]], None]

    def __call__(self, options: Mapping[str, Any]) -> None:
        self.check(options)


@dataclass(frozen=True)
class Options:
    """Those of one optimizer."""

    readers: Mapping[str, Reader]
    defaults: Mapping[str, Any]
    """A group that a framework built by hand may lack options; those take their defaults."""
    check: Callable[[Mapping[str, Any]], None] | None = None
    """Raises for options that do not go together."""
    unlisted: frozenset[str] = frozenset()
    """What a group may hold, but no constructor takes: its rule, and the numbers a step keeps."""

    def running(self) -> "Options":
        """What is accepted once training has begun."""
        readers = {name: _OVERSHOT.get(reader, reader) for name, reader in self.readers.items()}
        check = None if isinstance(self.check, AtStart) else self.check
        return replace(self, readers=readers, check=check)

    def parsed(self, values: Mapping[str, Any], where: str = "") -> dict[str, Any]:
        """With real values in place of text, so that a scheduler can compute with them."""
        return {
            name: self._parsed(name, value, where)
            if name in self.readers and name != "rule"
            else value
            for name, value in values.items()
        }

    def _parsed(self, name: str, given: Any, where: str) -> Any:
        default, reader = self.defaults[name], self.readers[name]
        if has_enum(given) or not has_text(plain(given)) or has_text(default):
            return given

        def parse(text: Any) -> Any:
            value = from_text(text)
            if has_text(value) and isinstance(default, float | tuple) and reader is any_value:
                raise ValueError(f"a value like its default, {default!r}")
            read = reader(value)
            if isinstance(value, bool) and not isinstance(read, bool):
                raise ValueError("a number")
            return read if has_text(value) else value  # A dtype's name becomes the dtype.

        return read_option(name, plain(given), parse, where)

    def held(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What a param group holds. Call it on a class's options, which have its defaults."""
        return {
            name: value
            for name, value in values.items()
            if not isinstance(self.readers.get(name), HeldIfUsed) or value != self.defaults[name]
        }

    def read_one(self, group: Mapping[str, Any], name: str, where: str = "") -> Any:
        return read_option(name, group.get(name, self.defaults[name]), self.readers[name], where)

    def read(self, group: Mapping[str, Any], where: str = "") -> dict[str, Any]:
        options = {name: self.read_one(group, name, where) for name in self.readers}
        if options.get("release_grads") and not options["offload"]:
            raise ValueError(
                f"Invalid release_grads=True{where}: gradients go to the host, so it needs "
                "offload=True. For weights on the CPU, step_in_backward() frees them instead"
            )
        if self.check:
            self.check(options)
        return options

    def read_all(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        every = [self.read(group, in_group(index)) for index, group in enumerate(groups)]
        for index, options in enumerate(every):
            check_agreement(every[0], options, in_group(index))
        return every


def is_on(value: Any) -> bool:
    return value is not None and value is not False


def in_group(index: int) -> str:
    return f" in param group {index}"


def parameter_name(group: Mapping[str, Any], group_index: int, position: int) -> str:
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return f"parameter {names[position]!r}"
    return f"parameter {position} of group {group_index}"


def check_agreement(first: Mapping[str, Any], other: Mapping[str, Any], where: str) -> None:
    for name in WHOLE:
        if other[name] != first[name]:
            raise ValueError(
                f"Invalid {name}={other[name]!r}{where}: it applies to the whole optimizer, "
                f"which has {name}={first[name]!r}"
            )
