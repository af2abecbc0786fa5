"""Composes decode, scale, rule and encode into one kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import torch

from hoststep._formats import Format, Nearest
from hoststep._ir import (
    F32,
    F64,
    I32,
    Buffer,
    Kernel,
    Value,
    constant,
    libm,
    rewriter,
    scalar,
    select,
)
from hoststep._kernels.noise import noise_streams
from hoststep._kernels.tracing.trace import COUNT_BEFORE, Trace

AVERAGE = "weight_ema"
"""The state key, and the buffer, of the average of the weights."""
NAMED = Buffer("named", torch.bool)


@dataclass(frozen=True)
class Update:
    """Everything that selects an update kernel.

    Its buffers are "weight", "grad", the weight format's others, the states', the average, and
    then "copy", the backups and "named", if asked for.
    """

    trace: Trace
    weight: Format
    grad_dtype: torch.dtype
    states: tuple[tuple[str, Format], ...]
    """Those with a value for each element."""
    clipped: bool = False
    """A second factor, since the product of the two can be too small for fp32."""
    averaged: bool = False
    undo: bool = False
    """Also write the old contents of each written buffer, to a backup, in the buffers' order."""
    trade: bool = False
    """With `undo`: only the weight is updated in place. The state's backups get its new values."""
    copy_dtype: torch.dtype | None = None
    """Also write the new weights to "copy", rounded to nearest."""
    masked: bool = False
    """Only the elements for which "named" is set change."""

    @cached_property
    def inputs(self) -> Mapping[str, Value]:
        """The trace's, as they are read from the buffers."""
        weight, hidden = self.weight.read("weight"), self.weight.hidden_up_to
        grad = Nearest(self.grad_dtype).read("grad")
        # A float64 gradient is scaled before it is narrowed, and any other after it is widened.
        grad = grad.to(weight.type) if grad.type is F32 else grad
        grad = grad * scalar("grad.factor", grad.type)
        if self.clipped:
            grad = grad * scalar("clip.factor", grad.type)
        # A tensor that the user has zeroed must count as zero, whatever is left of its residual.
        seen = select(abs(weight) <= hidden, weight.lift(0.0), weight) if hidden else weight
        states = {f"state.{name}": f.read(name).to(weight.type) for name, f in self.states}
        return {"weight": weight, "seen weight": seen, "grad": grad.to(weight.type), **states}

    def reader(self) -> Callable[[Value], Value]:
        """Puts the inputs into the trace's graphs. Those not per element stay as they are."""
        return rewriter(lambda value: self.inputs.get(value.attr) if value.op == "input" else None)


def formula_for(source: str | Value, maximize: bool = False) -> Value:
    """How a step works out one of an update kernel's scalars."""
    if isinstance(source, Value):
        return source
    if source == "noise.step":
        return libm("fmod", COUNT_BEFORE + 1.0, constant(2**32, F64))
    return -scalar(source, F64) if maximize and source == "grad.factor" else scalar(source, F64)


@cache
def update_kernel(update: Update) -> Kernel:
    read, trace = update.reader(), update.trace
    old_weight = update.inputs["weight"]
    results = {"weight": (update.weight, read(trace.weight))}
    results |= {name: (format, read(trace.states[name])) for name, format in update.states}
    if update.masked:
        unnamed = NAMED.load().equals(0)
        for name, (format, new) in results.items():
            results[name] = format, select(unnamed, format.read(name).to(new.type), new)
    new_weight = results["weight"][1]
    if update.averaged:
        plain = Nearest(torch.float64 if old_weight.type is F64 else torch.float32)
        average, rate = plain.read(AVERAGE), scalar(1.0 - scalar("ema_decay", F64), old_weight.type)
        results[AVERAGE] = plain, average + rate * (new_weight - average)

    noise, silence = noise_streams(), constant(0, I32)
    stores: dict[Buffer, Value] = {}
    for name, (format, value) in results.items():
        stores |= format.write(name, value, next(noise) if format.takes_noise else silence)
    in_place = list(stores)
    if update.copy_dtype is not None:
        stores |= Nearest(update.copy_dtype).write("copy", new_weight, silence)
    visible, *others = stores
    if update.undo:
        for buffer in in_place:
            backup = Buffer(f"backup_{buffer.name}", buffer.dtype, buffer.per_block, streaming=True)
            traded = update.trade and buffer is not visible
            stores[backup] = stores.pop(buffer) if traded else buffer.load()
            others.append(backup)
    buffers = [visible, Buffer("grad", update.grad_dtype), *others, *[NAMED] * update.masked]
    return _kernel(trace.name, tuple(buffers), tuple(stores.items()))


@cache
def _kernel(
    name: str, buffers: tuple[Buffer, ...], stores: tuple[tuple[Buffer, Value], ...]
) -> Kernel:
    """Traces that differ in nothing but their number of dimensions share one."""
    return Kernel(
        f"{name} of " + ", ".join(f"{b.name}: {b.dtype}" for b in buffers), buffers, dict(stores)
    )
