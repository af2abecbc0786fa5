"""Checks DeepSpeed's hyperparameters, and lays them out as its slots' formulas read them."""

import math
import sys
from array import array
from collections.abc import Mapping
from typing import Any

Settings = Mapping[str, Any]
"""A param group, or an op's arguments under a group's names."""

Numbers = tuple[float, ...]
NUMBER_NAMES = (
    *("state.step", "grad.factor", "lr", "betas[0]", "betas[1]", "eps", "weight_decay"),
    *("coefficients[0]", "coefficients[1]"),
)
"""The first is the count before the step. An op may leave out the last two."""

_ANY, _SIZE, _BETA = (-sys.float_info.max, math.inf), (0.0, math.inf), (0.0, 1.0)
USUAL = array("d", (*_SIZE, *_ANY, *_ANY, *_BETA, *_BETA, *_SIZE * 4))
"""For each number: a range, open at the top, in which `check_call` finds no fault."""

_NOT_NEGATIVE = ("eps", "weight_decay", "max_grad_norm", "min_coeff", "max_coeff")


def finite(name: str, value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def count_before(step: Any) -> int:
    """A universal checkpoint leaves DeepSpeed's classes with their count in a float tensor."""
    if type(step) is int:
        return step - 1
    if isinstance(step, str | bytes) or not float(step).is_integer():
        raise TypeError(f"step must be a whole number, not {step!r}")
    return int(step) - 1


def check(settings: Settings, running: bool = False) -> None:
    """During a run a schedule may carry the decay below zero, where it still has a meaning."""
    for option in ("amsgrad", "maximize"):
        if settings.get(option):
            raise RuntimeError(
                f"DeepSpeed's optimizers have no {option}; hoststep.Adam and hoststep.AdamW do"
            )
    finite("lr", settings["lr"])
    for name in _NOT_NEGATIVE:
        if name in settings and running and name == "weight_decay":
            finite(name, settings[name])
        elif name in settings and not float(settings[name]) >= 0:
            raise ValueError(f"{name} must be at least 0, not {settings[name]}")
    if "betas" in settings:
        betas = tuple(map(float, settings["betas"]))
        if len(betas) != 2 or not (0 <= betas[0] <= 1 and 0 <= betas[1] <= 1):
            raise ValueError(f"betas must be two numbers from 0 to 1, not {betas}")
        if settings.get("bias_correction") and 1 in betas:
            raise ValueError(f"bias correction needs betas below 1, not {betas}")
    if settings.get("min_coeff", 0) > settings.get("max_coeff", 0):
        raise ValueError("min_coeff must not exceed max_coeff")


def of_group(group: Settings) -> Numbers:
    """The numbers that follow the first two."""
    check(group, running=True)
    rest = (group.get(name, 0.0) for name in ("eps", "weight_decay", "min_coeff", "max_coeff"))
    return tuple(map(float, (group["lr"], *group.get("betas", (0.0, 0.0)), *rest)))


def check_call(numbers: Numbers, corrected: bool) -> None:
    count, scale, lr, beta1, beta2, eps, weight_decay = numbers[:7]
    if count < 0:
        raise ValueError(f"steps count from 1, but step is {count + 1}")
    settings = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}
    check(settings | {"bias_correction": corrected})
    finite("the gradient's scale", scale)
