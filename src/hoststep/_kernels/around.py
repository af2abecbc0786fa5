"""The kernels around an update: the gradients' norm, idle averages, and changes of format."""

import math
from functools import cache

import torch

from hoststep._formats import Format, Nearest
from hoststep._ir import F64, Buffer, Kernel, constant, scalar, select, sqrt, tensor_sum
from hoststep._kernels.noise import noise_streams
from hoststep._kernels.update import AVERAGE, FACTORS, kernel_of, moved_average

_SHRINK = 2.0**-600  # Brings the square of any float64 into range.
_CLIP_EPSILON = 1e-6  # clip_grad_norm_'s.
_SUM, _SHRUNK_SUM = (Buffer(name, torch.float64) for name in ("sum", "shrunk sum"))


@cache
def square_sum_kernel(dtype: torch.dtype) -> Kernel:
    """Sums the squares of "grad" in float64, where no narrower value can overflow.

    float64 values can, so for them a third buffer gets the sum at a smaller scale.
    """
    grad = Nearest(dtype).read("grad").to(F64)
    results = [(_SUM, tensor_sum(grad * grad))]
    if dtype is torch.float64:
        results.append((_SHRUNK_SUM, tensor_sum((grad * _SHRINK) * (grad * _SHRINK))))
    return kernel_of(f"square sum of {dtype}", (), (), tuple(results))


@cache
def norm_kernel() -> Kernel:
    """Takes the two sums of each gradient, and stores the norm and then FACTORS beside each.

    Its scalars are the loss scale, the limit of the norm, and whether to skip if it is not finite.
    """
    names = "loss_scale", "limit", "skips"
    loss_scale, limit, skips = (scalar(name, F64) for name in names)
    own, own_shrunk, one = _SUM.load(), _SHRUNK_SUM.load(), constant(1, F64)
    plain = tensor_sum(own)
    shrunk = tensor_sum(select(own_shrunk > 0.0, own_shrunk, own * _SHRINK * _SHRINK))
    norm = select(plain.equals(math.inf), sqrt(shrunk) / _SHRINK, sqrt(plain)) / loss_scale
    clip = select(norm + _CLIP_EPSILON <= limit, one, limit / (norm + _CLIP_EPSILON))
    # Too small a factor would lose its bits in fp32, so the other takes a power of two from it.
    unscale = select(clip < 2.0**-100, one.lift(2.0**-60), one)
    proceed = select((norm < math.inf) | skips.equals(0.0), one, 0.0)
    outputs = [Buffer(name, torch.float64) for name in ("norm", *(b.name for b in FACTORS))]
    stores = zip(outputs, (norm, unscale, clip / unscale, proceed), strict=True)
    return kernel_of("norm", (_SUM, _SHRUNK_SUM), tuple(stores), scalars=names)


@cache
def sum_kernel() -> Kernel:
    terms = Buffer("terms", torch.float64)
    return kernel_of("sum", (), (), ((_SUM, tensor_sum(terms.load())),))


@cache
def average_kernel(dtype: torch.dtype, warms_up: bool) -> Kernel:
    """Moves the average, its first buffer, towards a weight that takes no step."""
    average, weight = Buffer(AVERAGE, dtype), Buffer("weight", dtype)
    moved = moved_average(average.load(), weight.load(), warms_up)
    return kernel_of(f"average of {dtype}", (average, weight), ((average, moved),))


@cache
def conversion_kernel(source: Format, destination: Format) -> Kernel:
    """Its buffers are the source's, then the destination's. Its scalars are the noise's, if any."""
    stores = destination.write("destination", source.read("source"), next(noise_streams()))
    return Kernel(f"{source} to {destination}", [*source.buffers("source"), *stores], stores)
