"""Random rules, compiled, against the same functions run on real tensors."""

import random

import torch

from tests.optim.catalogue import F32, F64, assert_near, over
from tests.rules.catalogue import Eager
from tests.rules.random_rules import random_rule


def starting_state(param, per):
    lines = {"row": -1, "column": -2}
    shape = param.sum(lines[per], keepdim=True).shape if per in lines else param.shape
    return torch.full(() if per == "tensor" else shape, 0.25, dtype=param.dtype)


@over("seed", *range(40))
def test_a_random_rule_computes_what_its_function_does(seed):
    source, kind, states = random_rule(seed)
    print(source, states)
    pick = random.Random(seed).choice
    shapes = [(5, 7), (3, 4, 5), (1, 6), (6, 1)]
    shapes += [] if "-2" in source or "column" in states.values() else [(9,), (9,)]
    shape = pick([pick(shapes), pick(shapes), (5, 64), (3, 2, 64)])
    values = torch.randn(shape, dtype=F64 if 64 in shape else pick([F32, F32, F64]))
    param = torch.nn.Parameter(values.transpose(0, pick([0, -1])))
    options = {"flag": pick([False, True]), "mode": pick("ab")}
    optimizer = kind([param], **options)
    eager = Eager(kind, param, {name: starting_state(param, per) for name, per in states.items()})
    for step in range(6):
        options |= {"lr": 0.3 / (1 + step), "beta": pick([0.2, 0.9]), "betas": (step / 9, 0.7)}
        eager.options = options | {"decay": 0.1 * (step > 1)}
        optimizer.param_groups[0].update(eager.options)
        param.grad = torch.randn(param.shape, dtype=param.dtype)
        optimizer.step()
        assert_near(param, eager.step(param.grad), 2e-5)
        for name in states:
            expected = getattr(eager.state, name)
            assert_near(optimizer.state[param].get(name, expected * 0 + 0.25), expected, 2e-5)
