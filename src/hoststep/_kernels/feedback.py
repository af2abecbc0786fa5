"""Finds state whose rounding noise a rule would compound from step to step.

Noise with no bias does no harm to a state that is linear in its old value, as an average is. But
Adadelta multiplies one state by a ratio with another at every step. The ratio of noisy numbers is
too large on average, so the product grows without bound.
"""

from collections.abc import Mapping

import torch

from hoststep._ir import BOOL, Value, walk
from hoststep._kernels.state import State
from hoststep._kernels.tracing.trace import Trace

_LINEAR = ("add", "sub", "negate", "abs", "select", "convert", "tensor_sum", "reduce", "total")
"""Or linear in pieces."""


def _sources(states: Mapping[str, Value]) -> dict[Value, frozenset[str]]:
    """The old states whose size matters to each value. A comparison passes on no size."""
    inputs = {f"state.{name}": frozenset([name]) for name in states}
    sources: dict[Value, frozenset[str]] = {}
    for value in walk(states.values()):
        own = inputs.get(value.attr, frozenset()) if value.op == "input" else frozenset()
        sources[value] = own if value.type is BOOL else own.union(*(sources[x] for x in value.args))
    return sources


def _upstream(name: str, reads: Mapping[str, frozenset[str]]) -> frozenset[str]:
    """The states that reach `name`, after any number of steps."""
    found = reads[name]
    while (more := found.union(*(reads[each] for each in found))) != found:
        found = more
    return found


def _compounding(states: Mapping[str, Value], declared: Mapping[str, State]) -> frozenset[str]:
    """The narrow states that meet, other than linearly, on a state's way back to itself."""
    narrow = frozenset(n for n in states if declared[n].narrow and declared[n].per == "element")
    sources = _sources(states)
    reads = {name: sources[value] for name, value in states.items()}
    upstream = {name: _upstream(name, reads) for name in states}
    found: frozenset[str] = frozenset()
    for name, new in states.items():
        loop = {other for other in upstream[name] if name in upstream[other]}
        for value in walk([new], lambda value: not sources[value]):
            if value.op in _LINEAR or not value.args:
                continue
            # The part that is fed back, and the part whose noise changes how much is.
            if value.op == "mul":
                pairs = [value.args, value.args[::-1]]
            else:
                pairs = [(value, value.args[1] if value.op == "div" else value)]
            if any(sources[fed] & loop and sources[gain] & narrow for fed, gain in pairs):
                found |= sources[value] & narrow
    return found


def needs_fine_format(
    name: str, dtype: torch.dtype, trace: Trace, declared: Mapping[str, State]
) -> bool:
    """Only int8's noise compounds to any size: beside an outlier it is as large as the value."""
    if name in trace.fine or dtype is not torch.int8:
        return name in trace.fine
    if _compounding not in trace.made:
        trace.made[_compounding] = _compounding(trace.states, declared)
    return name in trace.made[_compounding]
