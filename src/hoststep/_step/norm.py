"""The read-only pass that takes the norm of all gradients, and what clipping makes of it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hoststep._backends import Row, Work, launch
from hoststep._kernels import square_sum_kernel
from hoststep._placement.binding import bind
from hoststep._placement.shards import Split, add_across_ranks

_SHRINK = 2.0**-600  # Brings the square of any float64 into range.
_CLIP_EPSILON = 1e-6  # clip_grad_norm_'s.


class Norm(NamedTuple):
    value: float
    """Finite if every gradient is, unless the norm itself is beyond float64."""
    wide: bool
    """Whether some gradient was float64."""

    def as_tensor(self) -> Tensor:
        wide = self.wide or torch.finfo(torch.float32).max < self.value < math.inf
        return torch.tensor(
            self.value, dtype=torch.float64 if wide else torch.float32, device="cpu"
        )


def is_measured(options: Mapping[str, Any]) -> bool:
    return options["max_grad_norm"] is not None or options["skip_nonfinite"]


def norm_row(grad: Tensor) -> Row:
    return bind(square_sum_kernel(grad.dtype), [grad])


def measure(
    rows: Sequence[Row], splits: Sequence[Split | None] = (), known: Sequence[float] | None = None
) -> Norm:
    """`known` are the rows' sums, if they have been taken already."""
    wide = [row for row in rows if row.scalars]

    def squares(prescale: float) -> list[float]:
        for row in wide:
            row.scalars[0] = prescale
        launch(rows, Work.SUMS)
        if any(splits):
            add_across_ranks(splits, [row.sums for row in rows])
        return [row.sums[0] for row in rows]

    total = sum(squares(1.0) if known is None else known)
    if total == math.inf and wide:
        terms = zip(squares(_SHRINK), rows, strict=True)
        total = sum(term if row.scalars else term * _SHRINK * _SHRINK for term, row in terms)
        return Norm(math.sqrt(total) / _SHRINK, True)
    return Norm(math.sqrt(total), bool(wide))


def factors(loss_scale: float, norm: Norm | None, limit: float | None) -> tuple[float, float]:
    """What gradients are multiplied by: first to unscale them, then to clip them."""
    if norm is None or limit is None or norm.value + _CLIP_EPSILON <= limit:
        return 1 / loss_scale, 1.0
    clip = limit / (norm.value + _CLIP_EPSILON)
    # Too small a factor would lose its bits in fp32, so the other takes a power of two from it.
    shared = 2.0**-60 if clip < 2.0**-100 else 1.0
    return shared / loss_scale, clip / shared
