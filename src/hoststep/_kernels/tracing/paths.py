"""Follows every branch of a rule's `if`s on numbers, and joins the results into one graph.

So an option or the step count may cross a threshold, and nothing is compiled again.
"""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from hoststep._ir import BOOL, F64, Type, Value, constant, scalar, select
from hoststep._kernels.tracing.traced import RuleError, as_float

_MOST_PATHS = 256
_MOST_PARTNERS = 4
"""Two long loops that are out of step would otherwise pair each value with each of the other's."""
_Pair = tuple[Value, ...]
_Outcome = TypeVar("_Outcome")


def explore(
    follow: Callable[[Callable[[Value], bool]], _Outcome],
    join: Callable[[Value, _Outcome, _Outcome], _Outcome],
) -> _Outcome:
    """`follow` runs the rule once, and is given what answers its conditions."""
    paths = 0

    def below(fixed: dict[Value, bool]) -> _Outcome:
        nonlocal paths
        paths, answers = paths + 1, dict(fixed)

        def decide(condition: Value) -> bool:
            if paths + len(answers) > _MOST_PATHS:
                raise RuleError("the rule has too many branches; write torch.where for some")
            return answers.setdefault(condition, True)

        outcome = follow(decide)
        while len(answers) > len(fixed):
            condition, _ = answers.popitem()
            outcome = join(condition, outcome, below(answers | {condition: False}))
        return outcome

    return below({})


def formula_of(value: Value) -> Value | None:
    """If the value is only a number."""
    if value.op == "constant" and value.type is not BOOL:
        return constant(value.attr, F64)
    return value.attr if value.op == "scalar" else None


def is_branch(value: Value) -> bool:
    """Whether it chooses by a scalar's being 1, as `branch` has it do."""
    if value.op != "select" or value.args[0].op != "equal":
        return False
    number, wanted = value.args[0].args
    return number.op == "scalar" and wanted is constant(1.0, number.type)


def _are_alike(one: Value, other: Value) -> bool:
    """Whether one operation can serve both, on merged arguments."""
    if not one.args or one.op == "result" or (one.op, one.attr) != (other.op, other.attr):
        return False
    # A branch must stay one, or the torch calls behind it would run on both of its paths.
    same_types = [x.type for x in one.args] == [x.type for x in other.args]
    return same_types and is_branch(one) == is_branch(other)


def branch(condition: Value, one: Value, other: Value, type: Type) -> Value:
    """Chooses by a condition on numbers. `type` is that of the rule's arithmetic."""
    chosen = scalar(as_float(condition, F64), type).equals(1.0)
    return one if one is other else select(chosen, one, other)


def merger(condition: Value, type: Type) -> Callable[[Value, Value], Value]:
    """Chooses between two graphs where they differ, so that what follows is computed once."""
    merged: dict[_Pair, Value] = {}
    partners: Counter[Value] = Counter()

    def at_once(one: Value, other: Value) -> Value | None:
        """None if the arguments are to be merged."""
        if one is other:
            return one
        if (first := formula_of(one)) is not None and (second := formula_of(other)) is not None:
            return scalar(select(condition, first, second), one.type)
        partners.update((one, other))
        if _are_alike(one, other) and max(partners[one], partners[other]) <= _MOST_PARTNERS:
            return None
        return branch(condition, one, other, type)

    def merge(*roots: Value) -> Value:
        """It does not recurse, as a long loop in a rule makes a deep graph."""
        left = [(roots, False)]
        while left:
            pair, has_arguments = left.pop()
            one, other = pair
            if has_arguments:
                arguments = tuple(merged[x] for x in zip(one.args, other.args, strict=True))
                merged[pair] = Value(one.op, one.type, arguments, one.attr)
            elif pair not in merged:
                if (found := at_once(one, other)) is not None:
                    merged[pair] = found
                else:
                    left.append((pair, True))
                    left += [(x, False) for x in zip(one.args, other.args, strict=True)]
        return merged[roots]

    return merge
