"""How a value is stored: its buffers, how to decode and encode it, and the error of doing so."""

import torch

from hoststep._formats.base import Format
from hoststep._formats.blocks import ScaledBytes, ScaledHalves
from hoststep._formats.compensated import CompensatedBfloat16, CompensatedFloat16
from hoststep._formats.floats import Flushed, Nearest, Stochastic

__all__ = [
    "FLOAT_DTYPES",
    "ROUNDINGS",
    "Flushed",
    "Format",
    "Nearest",
    "ScaledBytes",
    "ScaledHalves",
    "Stochastic",
    "moment_format",
    "weight_format",
]

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
ROUNDINGS = ("compensated", "stochastic", "nearest")


def weight_format(dtype: torch.dtype, rounding: str) -> Format:
    if dtype.itemsize > 2 or rounding == "nearest":
        return Nearest(dtype)
    if rounding == "stochastic":
        return Stochastic(dtype)
    return CompensatedBfloat16() if dtype is torch.bfloat16 else CompensatedFloat16()


def moment_format(dtype: torch.dtype, signed: bool, fine: bool = False) -> Format:
    """`fine` is for a moment whose rounding noise would add up, as in a running maximum.

    It has the same buffers as without, in a dtype to which theirs can be cast.
    """
    if dtype is torch.int8:
        return ScaledHalves(signed) if fine else ScaledBytes(signed)
    if fine and dtype is torch.bfloat16:
        dtype = torch.float32
    # At beta2=0.999 a step is less than half of bf16's spacing, so nearest would never move.
    return Flushed(Stochastic(dtype) if dtype is torch.bfloat16 else Nearest(dtype))
