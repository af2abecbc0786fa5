"""What a rule computes on one path through its `if`s, and how the paths become one graph.

While paths are apart, a torch call or a total is a placeholder, with its arguments kept beside it.
However the graphs around it are merged, it then stays one value, which is worked out once.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from hoststep._ir import F64, Type, Value, constant, select, walk
from hoststep._ir.functions import FUNCTIONS
from hoststep._kernels.tracing.paths import branch, merger
from hoststep._kernels.tracing.random_numbers import drawn
from hoststep._kernels.tracing.traced import RuleError

NO_FAULT = _ZERO = constant(0, F64)


@dataclass(frozen=True)
class Outcome:
    weight: Value | None
    """None if the rule raises."""
    states: Mapping[str, Value] = field(default_factory=dict)
    arguments: Mapping[Value, tuple[Value, ...]] = field(default_factory=dict)
    fault: Value = NO_FAULT
    fine: frozenset[str] = frozenset()
    reads_shape: bool = False
    uneven: bool = False
    states_apart: Mapping[str, Value] = field(default_factory=dict)
    """The states with each path's graph whole, in which a proof can find its patterns."""
    shared: frozenset[str] = frozenset()
    written_in_place: frozenset[str] = frozenset()


def joined(
    condition: Value, one: Outcome, other: Outcome, type: Type, old: Callable[[str], Value]
) -> Outcome:
    """`old` gives a state's value on a path that does not touch it."""
    fault = one.fault if one.fault is other.fault else select(condition, one.fault, other.fault)
    one, other = (
        one if one.weight is not None else other,
        other if other.weight is not None else one,
    )
    if one.weight is None or other.weight is None:
        return Outcome(None, fault=fault)
    merge = merger(condition, type)
    states, apart = {}, {}
    for name in {**one.states, **other.states}:
        states[name] = merge(*(side.states.get(name, old(name)) for side in (one, other)))
        first, second = (side.states_apart.get(name, old(name)) for side in (one, other))
        apart[name] = branch(condition, first, second, type)
    arguments = {}
    for value, given in {**one.arguments, **other.arguments}.items():
        absent = (_ZERO,) if value.op == "total" else given
        sides = one.arguments.get(value, absent), other.arguments.get(value, absent)
        arguments[value] = tuple(map(merge, *sides))
    return Outcome(
        merge(one.weight, other.weight),
        states,
        arguments,
        fault,
        one.fine | other.fine,
        one.reads_shape or other.reads_shape,
        one.uneven or other.uneven or one.states.keys() != other.states.keys(),
        apart,
        one.shared | other.shared,
        one.written_in_place | other.written_in_place,
    )


def _spelt_out(value: Value) -> Value:
    if value.op == "function":
        return FUNCTIONS[value.attr](*value.args)
    return drawn(value) if value.op == "random" else value


def completer(arguments: Mapping[Value, tuple[Value, ...]]) -> Callable[[Value], Value]:
    """Gives the placeholders in a graph their arguments, and spells out its functions."""
    done: dict[Value, Value] = {}

    def complete(root: Value) -> Value:
        for value in walk([root], done.__contains__):
            given = tuple(map(complete, arguments.get(value, value.args)))
            done[value] = _spelt_out(Value(value.op, value.type, given, value.attr))
        return done[root]

    needs = {
        value: [part for part in walk(given) if part in arguments]
        for value, given in arguments.items()
    }
    try:
        for value in TopologicalSorter(needs).static_order():
            complete(value)
    except CycleError:
        raise RuleError(
            "two totals need each other, each on another branch; call them in one order"
        ) from None
    return complete
