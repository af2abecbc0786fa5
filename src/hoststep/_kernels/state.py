"""What a rule declares about each quantity that it keeps from step to step."""

from dataclasses import dataclass
from numbers import Real

ONE_NUMBER = ("tensor", "group", "optimizer")
_EXTENTS = ("element", "row", "column", *ONE_NUMBER)


def all_dims(ndim: int) -> frozenset[int]:
    """A weight with no dimension counts as having one."""
    return frozenset(range(max(ndim, 1)))


@dataclass(frozen=True)
class State:
    """One quantity of a rule's state, for `hoststep.optimizer`.

    Args:
        nonnegative: it is never below zero, as a sum of squares is. int8 then has twice the range,
            and never rounds it to zero.
        init: what it starts at: a number, or the name of the option that holds one.
        per: one value for each "element", "row", "column", "tensor" or param "group", or one
            for the whole "optimizer". The last two stand in the param groups. For a weight of
            shape (..., R, C), a row's state has shape (..., R, 1), and a column's (..., 1, C).
        narrow: whether `state_dtype` applies. It never does to state that is not per element.
        opaque: it is a tensor of any shape, which only a `torch_call` reads and makes. It is None
            at first.

    Example:
        >>> import torch, hoststep
        >>> @hoststep.optimizer(peak=hoststep.State(nonnegative=True, per="row"))
        ... def ByRow(weight, grad, state, *, lr=0.1):
        ...     state.peak = torch.maximum(state.peak, grad.abs().amax(-1, keepdim=True))
        ...     return weight - lr * grad / state.peak
        >>> weight = torch.ones(1, 2, requires_grad=True)
        >>> weight.grad = torch.tensor([[1.0, 4.0]])
        >>> ByRow([weight]).step()
        >>> weight.detach()
        tensor([[0.9750, 0.9000]])
    """

    nonnegative: bool = False
    init: float | str = 0.0
    per: str = "element"
    narrow: bool = True
    opaque: bool = False

    def __post_init__(self) -> None:
        if self.opaque:
            if self.nonnegative or self.init != 0 or self.per not in ("element", "opaque"):
                raise ValueError("opaque state starts as None, and takes no other argument")
            object.__setattr__(self, "per", "opaque")
        elif self.per not in _EXTENTS:
            raise ValueError(f"per={self.per!r} must be one of {', '.join(map(repr, _EXTENTS))}")
        if not isinstance(self.init, Real | str):
            raise TypeError(f"init={self.init!r} must be a number, or the name of an option")
        if self.nonnegative and not isinstance(self.init, str) and self.init < 0:
            raise ValueError(f"a nonnegative state cannot start at {self.init}")

    def dims(self, ndim: int) -> frozenset[int]:
        """The dimensions along which it varies, for a weight that has `ndim`."""
        every = all_dims(ndim)
        if self.per in ONE_NUMBER:
            return frozenset()
        return every - {{"row": len(every) - 1, "column": ndim - 2}.get(self.per)}
