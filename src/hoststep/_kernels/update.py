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
    minimum,
    reachable,
    rewriter,
    scalar,
    select,
)
from hoststep._kernels.noise import noise_streams
from hoststep._kernels.state import State
from hoststep._kernels.tracing.trace import COUNT_BEFORE, Trace

AVERAGE = "weight_ema"
"""The state key, and the buffer, of the average of the weights."""
AVERAGED_STEPS = "ema_step"
"""With `ema_warmup`, each param group counts the optimizer's steps under this key."""
NAMED = Buffer("named", torch.bool)
FACTORS = UNSCALE, CLIP, PROCEED = tuple(
    Buffer(f"norm.{name}", torch.float64, uniform=True) for name in ("unscale", "clip", "proceed")
)
"""What the gradients' norm has decided. They stay on the device that the norm was taken on."""

_Pairs = tuple[tuple[Buffer, Value], ...]


def moved_average(average: Value, weight: Value, warms_up: bool) -> Value:
    decay = scalar("ema_decay", F64)
    if warms_up:
        step = scalar(AVERAGED_STEPS, F64) + 1.0
        decay = minimum(decay, (step + 1.0) / (step + 10.0))
    return average + scalar(1.0 - decay, weight.type) * (weight - average)


@dataclass(frozen=True)
class Update:
    """Everything that selects an update kernel.

    Its buffers are "weight", "grad", the weight format's others, the states', the average, and
    then "copy", the backups and "named", if asked for. FACTORS follow.
    """

    trace: Trace
    weight: Format
    grad_dtype: torch.dtype
    states: tuple[tuple[str, Format], ...]
    """Those with a value for each element."""
    declared: tuple[tuple[str, State], ...] = ()
    clipped: bool = False
    gated: bool = False
    """Nothing is written unless the norm says to proceed."""
    averaged: bool = False
    warms_up: bool = False
    checked: tuple[str, ...] = ()
    """States that a first pass must show not to go negative."""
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
        if self.clipped:  # By two factors, since their product can be too small for fp32.
            unscale = scalar("grad.factor", F64) * UNSCALE.load()
            grad = grad * unscale.to(grad.type) * CLIP.load().to(grad.type)
        else:
            grad = grad * scalar("grad.factor", grad.type)
        # A tensor that the user has zeroed must count as zero, whatever is left of its residual.
        seen = select(abs(weight) <= hidden, weight.lift(0.0), weight) if hidden else weight
        states = {f"state.{name}": f.read(name).to(weight.type) for name, f in self.states}
        return {"weight": weight, "seen weight": seen, "grad": grad.to(weight.type), **states}

    def reader(self) -> Callable[[Value], Value]:
        """Puts the inputs into the trace's graphs. Those not per element stay as they are."""
        return rewriter(lambda value: self.inputs.get(value.attr) if value.op == "input" else None)

    @property
    def gate(self) -> Value | None:
        return PROCEED.load() > 0.0 if self.gated else None

    @property
    def name(self) -> str:
        return f"{self.trace.name} of " + ", ".join(f"{b.name}: {b.dtype}" for b in self.stores[0])

    @cached_property
    def stores(self) -> tuple[tuple[Buffer, ...], dict[Buffer, Value]]:
        """The buffers, and what the update writes to them."""
        read, trace, old_weight = self.reader(), self.trace, self.inputs["weight"]
        results = {"weight": (self.weight, read(trace.weight))}
        results |= {name: (format, read(trace.states[name])) for name, format in self.states}
        if self.masked:
            unnamed = NAMED.load().equals(0)
            for name, (format, new) in results.items():
                results[name] = format, select(unnamed, format.read(name).to(new.type), new)
        new_weight = results["weight"][1]
        if self.averaged:
            plain = Nearest(torch.float64 if old_weight.type is F64 else torch.float32)
            results[AVERAGE] = plain, moved_average(plain.read(AVERAGE), new_weight, self.warms_up)

        noise, silence = noise_streams(), constant(0, I32)
        stores: dict[Buffer, Value] = {}
        for name, (format, value) in results.items():
            stores |= format.write(name, value, next(noise) if format.takes_noise else silence)
        in_place = list(stores)
        if self.copy_dtype is not None:
            stores |= Nearest(self.copy_dtype).write("copy", new_weight, silence)
        visible, *others = stores
        for buffer in in_place if self.undo else ():
            backup = Buffer(f"backup_{buffer.name}", buffer.dtype, buffer.per_block, streaming=True)
            traded = self.trade and buffer is not visible
            stores[backup] = stores.pop(buffer) if traded else buffer.load()
            others.append(backup)
        return (visible, Buffer("grad", self.grad_dtype), *others, *[NAMED] * self.masked), stores


def formula_for(source: str | Value, maximize: bool = False) -> Value:
    """How a step works out one of an update kernel's scalars."""
    if isinstance(source, Value):
        return source
    if source == "noise.step":
        return libm("fmod", COUNT_BEFORE + 1.0, constant(2**32, F64))
    return -scalar(source, F64) if maximize and source == "grad.factor" else scalar(source, F64)


def update_kernel(update: Update, sums: bool = False) -> Kernel:
    """For an update that is one kernel. With `sums`, its last buffers get its tensor sums."""
    buffers, stores = update.stores
    found = reachable(stores.values(), "tensor_sum") if sums else ()
    results = tuple((Buffer(f"sum.{n}", torch.float64), total) for n, total in enumerate(found))
    return kernel_of(update.name, buffers, tuple(stores.items()), results, update.gate)


@cache
def kernel_of(
    name: str,
    first: tuple[Buffer, ...],
    stores: _Pairs,
    results: _Pairs = (),
    gate: Value | None = None,
    scalars: tuple[str | Value, ...] | None = None,
) -> Kernel:
    """Its buffers are `first`, then the others that it uses. Kernels that are alike are one."""
    roots = [value for _, value in (*stores, *results)] + ([] if gate is None else [gate])
    used = [load.attr for load in reachable(roots, "load")] + [b for b, _ in (*stores, *results)]
    buffers = list(dict.fromkeys([*first, *used]))
    return Kernel(name, buffers, dict(stores), dict(results), gate=gate, scalars=scalars)
