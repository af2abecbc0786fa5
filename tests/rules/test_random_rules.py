"""Random rules, compiled, against the same functions run on real tensors."""

import random

import pytest
import torch

from tests.optim.catalogue import F32, F64, assert_near, over
from tests.rules.model import Model
from tests.rules.random_rules import Kind, random_rule

MORE = (pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (*range(10, 36), 48, 49))


@pytest.mark.filterwarnings("ignore:a variable that Random reads from outside")
@over("seed", *range(10), *MORE)
def test_a_random_rule_computes_what_its_function_does(seed):
    rule = random_rule(seed)
    print(rule.source, rule.states)
    pick = random.Random(seed).choice
    shapes = [(5, 7), (3, 4, 5), (1, 6), (6, 1), (5, 64), (3, 2, 64)]
    has_columns = "-2" in rule.source or any(x.per == "column" for x in rule.states.values())
    shapes = [pick(shapes + [(9,), (9,)] * (not has_columns)) for _ in range(1 + bool(rule.totals))]
    dtype = F64 if any(64 in shape for shape in shapes) else pick([F32, F32, F64])
    params = [torch.randn(shape, dtype=dtype).transpose(0, pick([0, -1])) for shape in shapes]
    params = list(map(torch.nn.Parameter, params))
    options = {"flag": pick([False, True]), "mode": pick("ab"), "kind": pick(list(Kind))}
    optimizer = rule.kind([{"params": [param]} for param in params], **options)
    model = Model(rule.kind, rule.states, params, rule.totals)
    for step in range(6):
        options |= {"lr": 0.3 / (1 + step), "beta": pick([0.2, 0.9]), "betas": (step / 9, 0.7)}
        for group, param in zip(optimizer.param_groups, params, strict=True):
            group.update(options := options | {"decay": 0.1 * (step > 1)})
            param.grad = torch.randn(param.shape, dtype=param.dtype)
        for change in rule.changes if step == 4 else ():
            if pick([False, True]):
                change(rule.scope)
        optimizer.step()
        model.step([param.grad for param in params], [options] * len(params))
        for param, expected, state in zip(params, model.weights, model.states, strict=True):
            assert_near(param, expected, 2e-5)
            found = optimizer.state[param] | optimizer.param_groups[0]
            for name in rule.states:
                if (value := getattr(state, name)) is not None:
                    assert_near(torch.as_tensor(found.get(name, value * 0 + 0.25)), value, 2e-5)
