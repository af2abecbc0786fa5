"""Proves that state which is declared nonnegative stays so, since int8 keeps no sign for it.

A proof is a condition on the rule's numbers, such as 0 <= beta <= 1, under which the value cannot
be below zero. It may be NaN. None stands for no proof.
"""

import operator
from collections.abc import Collection, Iterable, Mapping
from functools import reduce

from hoststep._ir import BOOL, F64, Value, constant, reachable, scalar, select, walk
from hoststep._ir.interpreter import work_out
from hoststep._kernels.state import State
from hoststep._kernels.tracing.paths import formula_of, is_branch

ALWAYS = constant(True, BOOL)
_Proof = Value | None
_NEVER_NEGATIVE = ("exp", "exp2", "sigmoid", "rand_like")
_KEEPING_SIGNS = (
    "expm1",
    "log1p",
    "tanh",
    "atan",
    "atan2",
    "pow",
    "round",
    "floor",
    "ceil",
    "trunc",
)


def _all_of(proofs: Iterable[_Proof]) -> _Proof:
    needed = [proof for proof in dict.fromkeys(proofs) if proof is not ALWAYS]
    conditions = [proof for proof in needed if proof is not None]
    if len(conditions) < len(needed):
        return None
    return reduce(operator.and_, conditions) if conditions else ALWAYS


def _any_of(*proofs: _Proof) -> _Proof:
    found = [proof for proof in proofs if proof is not None]
    return ALWAYS if ALWAYS in found else reduce(operator.or_, found) if found else None


def _at_least(number: Value, bound: float) -> _Proof:
    if not reachable([number], "scalar"):
        return None if work_out(number, {}) < bound else ALWAYS
    return (number < bound) ^ ALWAYS


def _by_branch(branch: Value, if_true: _Proof, if_false: _Proof) -> _Proof:
    chosen = branch.args[0].args[0].attr
    if not reachable([chosen], "scalar"):
        return if_true if work_out(chosen, {}) == 1 else if_false
    if if_true is None or if_false is None or if_true is if_false:
        return _all_of([if_true, if_false])
    return select(chosen.equals(1.0), if_true, if_false)


class _Prover:
    def __init__(self, roots: Iterable[Value], assumed: Collection[str]) -> None:
        self._assumed = assumed
        self.proofs: dict[Value, _Proof] = {}
        self._factors: dict[Value, tuple[Value, ...]] = {}
        """Those that decide a product's sign. One that occurs twice does not."""
        for value in walk(roots):
            self.proofs[value] = self._prove(value)

    def _prove(self, value: Value) -> _Proof:
        if (number := formula_of(value)) is not None:
            return _at_least(number, 0.0)
        proofs = [self.proofs[argument] for argument in value.args]
        match value.op:
            case "input":
                return ALWAYS if value.attr in self._assumed else None
            case "abs" | "sqrt":
                return ALWAYS
            case "function" | "random" if value.attr in _NEVER_NEGATIVE:
                return ALWAYS
            case "function" if value.attr in _KEEPING_SIGNS:
                return proofs[0]
            case "convert" | "tensor_sum" | "reduce":
                return proofs[0]
            case "mul" | "div":
                return self._of_product(value)
            case "add":
                one, other = value.args
                return _any_of(
                    _all_of(proofs), self._of_move(one, other), self._of_move(other, one)
                )
            case "sub":
                return self._of_move(value.args[0], value.args[1], backwards=True)
            case "select":
                return self._of_choice(value)
        return None

    def _of_product(self, value: Value) -> _Proof:
        one, other = (self._factors.get(argument, (argument,)) for argument in value.args)
        odd = [x for x in (*one, *other) if (x in one) != (x in other)]
        factors = self._factors[value] = tuple(x for x in odd if self.proofs[x] is not ALWAYS)
        proofs = [self.proofs[x] for x in factors if formula_of(x) is None]
        if numbers := [number for x in factors if (number := formula_of(x)) is not None]:
            proofs.append(_at_least(reduce(operator.mul, numbers), 0.0))
        return _all_of(proofs)

    def _of_move(self, start: Value, move: Value, backwards: bool = False) -> _Proof:
        """start + rate * start, or start + rate * (end - start), as lerp is."""
        if move.op != "mul":
            return None
        rate, way = move.args if formula_of(move.args[0]) is not None else move.args[::-1]
        if (share := formula_of(rate)) is None:
            return None
        share = -share if backwards else share
        if way is start:
            return _all_of([self.proofs[start], _at_least(share, -1.0)])
        if way.op != "sub":
            return None

        def between(first: Value) -> _Proof:
            if first not in way.args:
                return None
            part = share if first is way.args[1] else -share
            ends = [self.proofs[end] for end in way.args]
            return _all_of([*ends, _at_least(part, 0.0), _at_least(-part, -1.0)])

        if is_branch(start) and start not in way.args:  # lerp starts from the nearer end.
            return _by_branch(start, between(start.args[1]), between(start.args[2]))
        return between(start)

    def _of_choice(self, value: Value) -> _Proof:
        condition, one, other = value.args
        if is_branch(value):
            return _by_branch(value, self.proofs[one], self.proofs[other])
        if condition.op in ("less", "less_equal") and condition.args == (other, one):  # A maximum.
            return _any_of(self.proofs[one], self.proofs[other])
        if condition.op == "equal" and condition.args == (other, other):  # `other` is then NaN.
            return self.proofs[one]
        return _all_of([self.proofs[one], self.proofs[other]])


def _proofs_of(states: Mapping[str, Value]) -> dict[str, Value]:
    """For those of the nonnegative states that have one. Each may lean on all the others."""
    while True:
        prover = _Prover(states.values(), {f"state.{name}" for name in states})
        found = {
            n: proof for n, value in states.items() if (proof := prover.proofs[value]) is not None
        }
        if len(found) == len(states):
            return found
        states = {name: states[name] for name in found}


def check_signs(
    states: Mapping[str, Value], declared: Mapping[str, State], numbers: Collection[str]
) -> tuple[frozenset[str], dict[str, Value]]:
    """The nonnegative states that have no proof, and what each nonnegative state asks of numbers.

    `numbers` are the options that are run-time numbers.
    """
    nonnegative = {name: value for name, value in states.items() if declared[name].nonnegative}
    proofs = _proofs_of(nonnegative)
    conditions = {name: proofs.get(name, ALWAYS) for name in nonnegative}
    for name in nonnegative:
        if isinstance(start := declared[name].init, str) and start in numbers:
            conditions[name] &= scalar(start, F64) >= 0.0
    return frozenset(nonnegative.keys() - proofs.keys()), conditions
