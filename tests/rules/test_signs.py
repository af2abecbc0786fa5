"""State that is declared nonnegative: what the tracer proves, and what int8 then refuses."""

import random
from types import SimpleNamespace

import pytest
import torch

from hoststep import State
from hoststep._ir import F32
from hoststep._kernels import Rule
from tests.optim.catalogue import over
from tests.rules.catalogue import TABLE

STATES = {"v": State(nonnegative=True), "u": State(nonnegative=True), "m": State()}
PROVEN = [
    "s.v = b * s.v + (1 - b) * g * g",
    "s.v = b * s.v + g * (1 - b) * g + 1e-30",
    "s.v = s.v * b + (g - s.m) ** 2 * (1 - b)",
    "s.v.mul_(b).addcmul_(g, g, value=1 - b)",
    "s.v.lerp_(g.square(), 1 - b)",
    "s.v = torch.lerp(g.abs(), s.v, 0.9)",
    "s.v += (1 - b) * (g * g - s.v)",
    "s.v -= (s.v - g**4) * b",
    "s.v = s.v - b * s.v + g.exp()",
    "s.v = torch.maximum(g, b * s.v)",
    "s.v = g.clamp(min=0) + w.relu() + torch.where(g > 0, g, 0.0)",
    "s.u = s.u + g.abs() ** b; s.v = torch.minimum(s.u, s.v) / g.square().mean()",
    "s.v = g * g if b > 1 else s.v * (1 - b)",
    "s.v = -b * g * g * -b",
]
UNPROVEN = [
    "s.v = b * s.v + (1 - b) * g",
    "s.v = s.v - b * g * g",
    "s.v = s.v - (1 - b) * (s.v - g * g).sign() * g * g",
    "s.v = g**3",
    "s.v = torch.minimum(s.v, g)",
    "s.v = torch.lerp(s.v, g * g, 1.5)",
    "s.v = -0.5 * g * g",
    "s.u = s.u + g; s.v = s.u",
    "s.v = s.v + g if b > 1 else s.v",
    "s.v = s.m * s.v",
]


def traced(body):
    scope = {"torch": torch}
    exec(f"def rule(w, g, s, *, b=0.9):\n    {body}\n    return w", scope)
    return scope["rule"], Rule(scope["rule"], STATES).trace({"b": 0.9}, 1, F32)[0]


def stays_nonnegative(rule, b):
    weight, grad, mean, *others = torch.randn(5, 200) * 10 ** (torch.rand(5, 200) * 4 - 2)
    state = SimpleNamespace(m=mean, v=others[0].abs(), u=others[1].abs())
    rule(weight, grad, state, b=b)
    return not (state.v < 0).any()


@over("body", *PROVEN)
def test_the_usual_forms_need_no_pass(body):
    rule, trace = traced(body)
    assert not trace.unproven
    for b in -0.5, 0.0, 0.2, 0.9, 1.0, 1.5:
        error = trace.guarding(["v"]).error_for({"b": b, "weight.numel": 200})
        assert error is None if 0 <= b <= 1 else error or stays_nonnegative(rule, b)
        assert trace.guarding([]).error_for({"b": b}) is None


@over("body", *UNPROVEN)
def test_what_can_go_negative_is_not_proven(body):
    assert "v" in traced(body)[1].unproven


@over("entry", *TABLE)
def test_every_built_in_rule_is_proven(entry):
    rule = entry.kind._rule
    options = {name: p.default for name, p in rule.parameters.items()} | entry.options
    options = {name: float(x) if type(x) is int else x for name, x in options.items()}
    assert not rule.trace(options, 2, F32)[0].unproven


def random_expression(pick, depth):
    if not depth:
        return pick(["s.v", "s.v", "s.u", "g", "(g * g)", "w.abs()"])
    x, y = (random_expression(pick, pick([0, depth - 1])) for _ in range(2))
    n = pick(["b", "(1 - b)", "(b - 1)", "0.5", "-2"])
    forms = ["{x} + {y}", "{x} - {y}", "{x} * {y}", "{n} * {x}", "{x} / {n}", "{x} * {n} * {x}"]
    forms += ["{x}.lerp({y}, {n})", "{x} - {n} * ({x} - {y})", "{x} + {n} * {x}", "{x}.tanh()"]
    forms += [
        "{x}.maximum({y})",
        "{x}.minimum({y})",
        "{x}.clamp(max={n})",
        "{x} if b > 0.5 else {y}",
    ]
    forms += ["torch.where({x} > {y}, {x}, {y})", "torch.where({x} > {y}, {y}, {x})"]
    return f"({pick(forms).format(x=x, y=y, n=n)})"


@pytest.mark.parametrize("seed", range(3))
def test_no_proof_is_wrong(seed):
    pick, checked = random.Random(seed).choice, 0
    for _ in range(60):
        rule, trace = traced(body := f"s.v = {random_expression(pick, 2)}")
        for b in () if trace.unproven else (-0.5, 0.3, 0.8, 1.5):
            if not trace.guarding(["v"]).error_for({"b": b}):
                assert stays_nonnegative(rule, b), (body, b)
                checked += 1
    assert checked > 30
