"""A rule and a placement for each group, and a budget that picks the placements."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hoststep
from hoststep._placement import budget
from tests.optim.catalogue import (
    BF16,
    INT8,
    assert_near_weights,
    copies,
    give_gradients,
    over,
    parameters,
    random_weights,
    snapshot,
    through_a_file,
    train,
    weight,
)

MIB = 1 << 20


def two_rules(params, rule=hoststep.Muon, **options):
    groups = [{"params": params[:2], "rule": rule, "lr": 0.02}, {"params": params[2:]}]
    return hoststep.AdamW(groups, lr=0.01, max_grad_norm=1.0, **options)


def model_weights():
    return random_weights(shapes=[(8, 6), (6, 16), (6,), (3, 4)])


@over("rule", hoststep.Lion, "Lion", "hoststep.lion")
@over("options", {}, {"offload": True})
def test_two_rules_share_one_norm_and_one_checkpoint(rule, options):
    params, others = model_weights(), model_weights()
    joint = two_rules(params, rule, **options)
    apart = [
        hoststep.Lion(others[:2], lr=0.02, weight_decay=0.01),
        torch.optim.AdamW(others[2:], lr=0.01),
    ]
    for step in range(4):
        if step == 2:
            saved, joint = through_a_file(joint.state_dict()), two_rules(params, rule, **options)
            joint.load_state_dict(saved)
        train(joint, [step])
        give_gradients(others, step)
        torch.testing.assert_close(joint.grad_norm, torch.nn.utils.clip_grad_norm_(others, 1.0))
        for optimizer in apart:
            optimizer.step()
    assert_near_weights(joint, torch.optim.SGD(others))


def test_a_group_inherits_only_what_every_rule_means_alike():
    groups = [{"params": [weight([1.0])], "rule": "Lion"}, {"params": [weight([1.0])]}]
    options = {"lr": 0.5, "weight_decay": 0.25, "state_dtype": INT8, "ema_decay": 0.5}
    optimizer = hoststep.AdamW(groups, betas=(0.1, 0.2), amsgrad=True, **options)
    lion, adam = optimizer.param_groups
    assert lion.items() >= (options | {"betas": (0.9, 0.99)}).items()
    assert not lion.keys() & {"eps", "amsgrad"}
    assert adam["betas"] == (0.1, 0.2) and "rule" not in adam


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"rule": "Adamm"}, "rule='Adamm'.*AdamW"),
        ({"rule": torch.optim.SGD}, "a hoststep optimizer's class"),
        ({"rule": "Muon", "betas": (0.9, 0.95)}, "betas.*Muon"),
        ({"rule": "Lion", "betas": (2, 2)}, "betas"),
        ({"rule": "Lion", "max_grad_norm": 2.0}, "whole optimizer"),
    ],
)
def test_a_group_that_makes_no_sense_is_refused(group, message):
    with pytest.raises(ValueError, match=message):
        hoststep.AdamW([{"params": [weight([[1.0]])], **group}])


def test_a_copy_keeps_its_rules():
    optimizer = train(two_rules(model_weights(), state_dtype=INT8, undo=True), [0])
    twin, before = copy.deepcopy(optimizer), snapshot(optimizer)
    assert snapshot(train(twin, [1])) == snapshot(train(optimizer, [1]))
    twin.rollback()
    assert snapshot(twin) == before


def ten_weights():
    return random_weights(shapes=[(512, 512)] * 10)


@pytest.fixture(scope="module")
def resident():
    return snapshot(train(hoststep.AdamW(ten_weights(), max_grad_norm=1.0), range(3)))


def test_offload_by_group(resident):
    params = ten_weights()
    groups = [{"params": params[:3], "offload": True}, {"params": params[3:]}]
    optimizer = hoststep.AdamW(groups, max_grad_norm=1.0)
    assert snapshot(train(optimizer, range(3))) == resident
    assert optimizer.memory() == {"device": 14 * MIB, "host": 6 * MIB}


@pytest.mark.parametrize(
    ("limit", "stays"), [("5MiB", 4), (6 * MIB, 6), ("0.0063 GB", 6), ("6291455", 4), (0, 0)]
)
def test_a_budget(limit, stays, resident):
    options = {"offload": True, "device_budget": limit, "max_grad_norm": 1.0}
    optimizer = hoststep.AdamW(ten_weights(), **options)
    expected = {"device": stays * MIB, "host": (20 - stays) * MIB}
    assert optimizer.memory() == expected
    assert snapshot(train(optimizer, range(3))) == resident
    assert optimizer.memory() == expected


@over("kind", hoststep.AdamW, hoststep.Lamb, hoststep.Adafactor, hoststep.Muon)
def test_a_run_resumes_and_goes_on_under_any_budget(kind):
    def make(params, **placement):
        options = {"state_dtype": INT8, "max_grad_norm": 1.0, "ema_decay": 0.5}
        return kind(params, **options, **placement)

    start = random_weights(BF16, [(20, 30), (9, 8), (40, 3)])
    expected = snapshot(train(make(copies(start)), range(4)))
    first = train(make(start, offload=True, device_budget=1000), [0])
    second = make(start, offload=True, device_budget=5000)
    second.load_state_dict(through_a_file(first.state_dict()))
    for step, limit in enumerate((5000, None, "1 kB"), 1):
        second.param_groups[0]["device_budget"] = limit
        train(second, [step])
    assert snapshot(second) == expected


def test_memory_is_what_the_state_takes():
    params = [*random_weights(BF16, [(20, 30), (9,)]), torch.ones(5)]
    for kind in hoststep.AdamW, hoststep.Adafactor:
        optimizer = kind(params, state_dtype=INT8, ema_decay=0.5)
        promised = optimizer.memory()
        give_gradients(params[:2], 0)
        optimizer.step()
        tensors = [
            tensor
            for state in optimizer.state.values()
            for key, tensor in state.items()
            if key not in ("step", "block_layout")
        ]
        assert promised == {"device": sum(tensor.nbytes for tensor in tensors), "host": 0}


def test_state_that_may_not_leave_counts_against_the_budget():
    params = ten_weights()
    groups = [{"params": params[:2], "offload": False}, {"params": params[2:]}]
    optimizer = hoststep.AdamW(groups, offload=True, release_grads=True, device_budget="7MiB")
    assert optimizer.memory()["device"] == 6 * MIB
    sum(param.sum() for param in params).backward()
    assert [type(param.grad) is torch.Tensor for param in params].count(True) == 3


@over("limit", -1, "lots", "5 MiBs", True, "1..5GB")
def test_a_budget_that_is_no_size_is_refused(limit):
    with pytest.raises(ValueError, match="device_budget"):
        hoststep.SGD([weight([1.0])], offload=True, device_budget=limit)


def test_a_budget_needs_offload():
    with pytest.raises(ValueError, match="needs offload=True"):
        hoststep.SGD([weight([1.0])], device_budget="auto")


@given(st.lists(st.integers(0, 50), max_size=8), st.integers(0, 200))
def test_no_other_choice_fills_a_budget_better(sizes, room):
    subsets = (itertools.combinations(sizes, count) for count in range(len(sizes) + 1))
    best = max(total for subset in itertools.chain(*subsets) if (total := sum(subset)) <= room)
    assert sum(sizes[place] for place in budget.fullest(sizes, room)) == best


def test_auto_brings_home_what_fits_and_gives_it_back(resident, monkeypatch):
    options = {"offload": True, "device_budget": "auto", "max_grad_norm": 1.0}
    optimizer = hoststep.AdamW(ten_weights(), **options)
    stays, peak = [optimizer.memory()["device"]], 0
    monkeypatch.setattr(budget, "memory_of", lambda _: (100 * MIB, peak))
    for step, others in enumerate((80, 89, 95)):
        peak = max(peak, others * MIB + stays[-1])
        stays.append(train(optimizer, [step]).memory()["device"])
    assert stays == [0, 0, 10 * MIB, 4 * MIB]
    assert snapshot(optimizer) == resident
    assert all(optimizer.state[param] for param in parameters(optimizer))


@over("options", {}, {"max_grad_norm": 1.0})
def test_auto_settles_in_a_loop_that_only_steps_in_backward(options, monkeypatch):
    params, plain = ten_weights(), hoststep.AdamW(ten_weights(), **options)
    optimizer = hoststep.AdamW(params, offload=True, device_budget="auto", **options)
    stays, peak = [0], 0
    monkeypatch.setattr(budget, "memory_of", lambda _: (100 * MIB, peak))
    for others in (80, 89, 95, 95):
        peak = max(peak, others * MIB + stays[-1])
        with optimizer.step_in_backward():
            sum(param.square().sum() for param in params).backward()
        sum(param.square().sum() for param in parameters(plain)).backward()
        plain.step()
        plain.zero_grad()
        stays.append(optimizer.memory()["device"])
    assert stays == [0, 0, 10 * MIB, 4 * MIB, 4 * MIB]
    assert snapshot(optimizer) == snapshot(plain)
