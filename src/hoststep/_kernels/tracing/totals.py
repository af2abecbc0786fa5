"""Sums over all the weights of a rule."""

from typing import cast

import torch
from torch import Tensor

from hoststep._ir import F64, Value
from hoststep._kernels.tracing.traced import CURRENT_RUN, Dims, Traced


def total(values: Tensor | float) -> Tensor:
    """The sum of `values` over every weight of the rule that has a gradient, on all ranks.

    It adds in float64, across param groups. A weight for which an `if` skips the call adds nothing.
    On plain tensors it is `values.sum()`.

    Example:
        >>> import torch, hoststep
        >>> @hoststep.optimizer()
        ... def Normalized(weight, grad, state, *, lr=0.1):
        ...     return weight - lr * grad / hoststep.total(grad.square()).sqrt()
        >>> Normalized.rule(torch.ones(2), torch.tensor([3.0, 4.0]), None)
        tensor([0.9400, 0.9200])
    """
    run = CURRENT_RUN.get()
    if run is None:
        is_tensor = isinstance(values, Tensor)
        return torch.as_tensor(values, dtype=None if is_tensor else torch.float64).sum()
    value = Value("total", F64, attr=run.next_total())
    run.arguments[value] = (run.take(values).sum().read(F64, in_kernel=True),)
    return cast(Tensor, Traced(run, value, Dims()))
