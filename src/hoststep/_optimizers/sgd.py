"""SGD."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hoststep._kernels import State
from hoststep._optimizers.builtin import builtin
from hoststep._optimizers.decay import penalized
from hoststep._options import RATE, AtStart


def _check(options: Mapping[str, Any]) -> None:
    if options["nesterov"] and (options["momentum"] == 0 or options["dampening"] != 0):
        raise ValueError("nesterov needs a momentum, and no dampening")


@builtin(
    {"momentum_buffer": State()},
    {"dampening": RATE},
    sparse="named rows, if stateless",
    check=AtStart(_check),
)
def SGD(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    lr: float = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    *,
    foreach: bool | None = None,
    differentiable: bool = False,
    fused: bool | None = None,
) -> Tensor:
    """Stochastic gradient descent, with the arguments and state of `torch.optim.SGD`.

    With g the gradient plus `weight_decay` times the weight, and b starting as the first g::

        b = momentum b + (1 - dampening) g
        w = w - lr b                      # or, with nesterov: w - lr (g + momentum b)

    momentum=0.9 is the usual choice. Without momentum, a sparse gradient touches only its rows.

    Example:
        >>> import torch, hoststep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = hoststep.SGD([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """
    grad = penalized(grad, weight, weight_decay)
    if momentum != 0:
        gain = 1 if state.step == 1 else 1 - dampening
        velocity = state.momentum_buffer = momentum * state.momentum_buffer + gain * grad
        grad = grad + momentum * velocity if nesterov else velocity
    return weight - lr * grad
