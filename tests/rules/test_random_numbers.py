"""rand_like and randn_like in a rule."""

import math

import pytest
import torch

import hoststep
from hoststep import State
from tests.optim.catalogue import F32, F64, over, through_a_file, weight

COUNT = 1 << 16


@hoststep.optimizer(a=State(narrow=False), b=State(narrow=False), normal=State(narrow=False))
def Drawing(weight, grad, state):
    state.a, state.b = (torch.rand_like(grad) for _ in range(2))
    state.normal = torch.randn_like(grad)
    return weight + state.normal


def drawing(dtype=F32, count=COUNT, **options):
    return Drawing([weight(torch.zeros(count), 0, dtype) for _ in range(2)], **options)


def draws(optimizer):
    optimizer.step()
    states = [optimizer.state[param] for param in optimizer.param_groups[0]["params"]]
    return torch.stack([state[name] for state in states for name in ("a", "b", "normal")]).double()


def as_uniform(drawn):
    return torch.stack([torch.special.ndtr(x) if at % 3 == 2 else x for at, x in enumerate(drawn)])


def chi_square_score(cells, count):
    """In standard deviations from what truly random cells would give."""
    found, expected = torch.bincount(cells.long(), minlength=count), len(cells) / count
    return abs(((found - expected) ** 2).sum() / expected - (count - 1)) / math.sqrt(2 * count)


@over("dtype", F32, F64)
def test_the_distributions(dtype):
    drawn = draws(drawing(dtype))
    for values in as_uniform(drawn):
        assert values.min() >= 0 and values.max() < 1
        distance = (values.sort().values - torch.arange(COUNT) / COUNT).abs().max()
        assert distance * math.sqrt(COUNT) < 2.2  # Kolmogorov's test, at 1 in 8,000.
    assert chi_square_score(drawn[0] * 2**24 % 256, 256) < 4.5
    assert 3.8 < drawn[2::3].abs().max() < 6.7
    assert (drawn[0] * 2**24 % 1).any() == (dtype is F64)


def test_calls_tensors_steps_seeds_and_neighbours_are_independent():
    optimizer = drawing()
    streams = [draws(optimizer), draws(optimizer), draws(drawing(seed=1))[:3]]
    streams = as_uniform(torch.cat([*streams, draws(drawing(seed=2**32))[:3]]))
    streams = torch.cat([streams, *(streams[:1].roll(lag, 1) for lag in (1, 2, 16, 256, 4096))])
    digits = (streams * 32).floor()
    for place, one in enumerate(digits):
        assert all(chi_square_score(one * 32 + other, 1024) < 4.8 for other in digits[:place])


def test_one_element_over_many_steps():
    optimizer = drawing(count=1)
    values = as_uniform(torch.cat([draws(optimizer) for _ in range(600)])).view(600, 6)
    assert chi_square_score(values.flatten() * 32, 32) < 4
    assert torch.corrcoef(torch.cat([values[1:], values[:-1]], 1).T).triu(1).abs().max() < 0.18


@over("options", {}, {"offload": True}, {"state_dtype": "int8", "undo": True})
def test_a_seed_and_a_checkpoint_reproduce_them(options):
    whole, first = drawing(count=300, seed=7), drawing(count=300, seed=7, **options)
    assert torch.equal(draws(whole), draws(first))
    resumed = drawing(count=300, seed=7, **options)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert torch.equal(draws(whole), draws(resumed))


def test_a_draw_is_one_tensor_wherever_it_is_used():
    @hoststep.optimizer()
    def Centred(weight, grad, state):
        noise = torch.randn_like(grad)
        return (noise - noise.mean(-1, keepdim=True)) / noise.norm()

    Centred([param := weight(torch.zeros(300, 70).T, 0)]).step()
    assert param.sum(-1).abs().max() < 1e-5 and param.norm().item() == pytest.approx(1, abs=0.01)


def test_branches_that_draw_and_a_draw_for_a_whole_tensor():
    @hoststep.optimizer()
    def Coins(weight, grad, state):
        first = torch.rand_like(grad) < 0.5 if state.step % 2 else grad == 0
        return (first & (torch.rand_like(grad) < 0.5)) * 1.0 + torch.rand_like(grad.sum())

    params = [weight(torch.zeros(COUNT), 0) for _ in range(2)]
    optimizer, offsets = Coins(params), set()
    for expected in 0.25, 0.5, 0.25:
        optimizer.step()
        for param in params:
            offsets.add(param.min().item())
            assert (param.mean() - param.min()).item() == pytest.approx(expected, abs=0.01)
    assert len(offsets) == 6
