"""`hoststep.optimizer`, with what a library's own optimizers need beside their rule."""

from collections.abc import Callable, Mapping
from typing import Any

from hoststep._kernels import Rule, State
from hoststep._kernels.rule import Sparse
from hoststep._optim.decorator import Decorator, make_class
from hoststep._options import BETAS, BUILT_IN, RATE, SIZE, Reader

_USUAL_LIMITS: dict[str, Reader] = {
    "lr": RATE,
    "betas": BETAS,
    "eps": SIZE,
    "weight_decay": RATE,
    "momentum": RATE,
}


def builtin(
    states: Mapping[str, State],
    limits: Mapping[str, Reader] = {},
    sparse: Sparse = "refused",
    **of_class: Any,
) -> Decorator:
    """`limits` are for options that are not among the usual ones."""

    def decorate(function: Callable[..., Any]) -> Any:
        rule = Rule(function, states, sparse, sealed=True)
        made = make_class(rule, _USUAL_LIMITS | dict(limits), **of_class)
        made.__module__ = "hoststep"  # Pickles record this path, so it must be the public one.
        BUILT_IN[made.__name__] = made
        return made

    return decorate
