"""`ema_decay`. The shared contracts cover resuming, skipping, rolling back and offload with it."""

import pytest
import torch

import hoststep
from tests.optim.catalogue import (
    BF16,
    C64,
    F16,
    F32,
    F64,
    INT8,
    assert_near,
    bits,
    copies,
    over,
    parameters,
    random_weights,
    refused,
    snapshot,
    through_a_file,
    train,
    weight,
)
from tests.rules.catalogue import dealt, matrices


@pytest.mark.parametrize(("entry", "dtype"), dealt([F32, BF16, F16, F64], 2), ids=str)
def test_it_follows_the_master_weights_and_changes_nothing_else(entry, dtype):
    optimizer, plain = entry(matrices(dtype), ema_decay=0.5), entry(matrices(dtype))
    averages = [param.detach().to(F64, copy=True) for param in parameters(optimizer)]
    assert bits(optimizer.ema_weights()) == bits(optimizer.master_weights())
    for seed, decay in enumerate([0.5, 0.9, 1.0, 0.0, 0.25]):
        optimizer.param_groups[0]["ema_decay"] = decay
        masters = train(optimizer, [seed]).master_weights()
        averages = [decay * a + (1 - decay) * m for a, m in zip(averages, masters, strict=True)]
        for found, expected in zip(optimizer.ema_weights(), averages, strict=True):
            assert found.dtype is (F64 if dtype is F64 else F32)
            assert_near(found, expected, 1e-14 if dtype is F64 else 1e-6)
    assert bits(masters) == bits(train(plain, range(5)).master_weights())


def test_a_slow_average_of_bf16_weights_with_int8_state_moves():
    param = weight(torch.ones(200), 1, BF16)
    optimizer = hoststep.Lion([param], lr=0.5, ema_decay=0.9999, state_dtype=INT8)
    optimizer.step()
    assert_near(optimizer.ema_weights()[0], 0.99995, 1e-7)


def test_complex_scalar_and_empty_weights():
    params = random_weights(C64)
    start = copies(params)
    optimizer = train(hoststep.Adam(params, lr=0.1, ema_decay=0.75), [0])
    for average, param, first in zip(optimizer.ema_weights(), params, start, strict=True):
        assert average.dtype is C64
        assert_near(average, 0.75 * first + 0.25 * param)


def test_each_group_has_its_own_decay_or_none():
    params = [weight([1.0], 1) for _ in range(3)] + [weight([1.0])]
    groups = [{"params": params[:1], "ema_decay": 0.9}, {"params": params[1:2], "ema_decay": None}]
    optimizer = hoststep.SGD([*groups, {"params": params[2:]}], lr=0.1, ema_decay=0.5)
    optimizer.step()
    assert_near(torch.cat(optimizer.ema_weights()), [0.99, 0.9, 0.95, 1])
    assert "weight_ema" not in optimizer.state[params[1]]
    with optimizer.ema_applied():
        assert_near(torch.cat(params), [0.99, 0.9, 0.95, 1])


def test_it_can_start_pause_and_go_on_during_a_run():
    optimizer = hoststep.SGD([weight([1.0], 1)], lr=0.1)
    optimizer.step()
    with pytest.raises(RuntimeError, match="pass ema_decay"):
        optimizer.ema_weights()
    for decay, expected in [(0.5, 0.85), (None, 0.85), (0.5, 0.725)]:
        optimizer.param_groups[0]["ema_decay"] = decay
        optimizer.step()
        assert_near(optimizer.ema_weights()[0], expected)


def test_a_checkpoint_of_torchs_leaves_the_average_switched_on():
    theirs = torch.optim.Adam([weight([1.0], 1)], lr=0.1)
    theirs.step()
    ours = hoststep.Adam([weight([0.9], 1)], ema_decay=0.5)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    ours.step()
    assert_near(ours.ema_weights()[0], 0.85)


@over("portable", False, True)
def test_it_is_saved_whole_for_16_bit_weights(portable):
    optimizer = train(hoststep.AdamW(matrices(BF16), lr=0.1, ema_decay=0.9), range(2))
    loaded = hoststep.AdamW(copies(parameters(optimizer)), state_dtype=INT8)
    loaded.load_state_dict(through_a_file(optimizer.state_dict(portable=portable)))
    assert bits(loaded.ema_weights()) == bits(optimizer.ema_weights())


def test_ema_weights_are_copies():
    optimizer = train(hoststep.SGD(matrices(), ema_decay=0.5), [0])
    before = snapshot(optimizer)
    optimizer.ema_weights()[0].zero_()
    assert snapshot(optimizer) == before


@over("dtype", F32, BF16)
@over("offload", False, True)
def test_applying_it_leaves_training_as_it_was(dtype, offload):
    watched, alone = (
        train(hoststep.AdamW(matrices(dtype), lr=0.1, ema_decay=0.5, offload=offload), range(2))
        for _ in range(2)
    )
    averages = [average.to(dtype) for average in watched.ema_weights()]
    with pytest.raises(KeyError), watched.ema_applied():
        assert bits(parameters(watched)) == bits(averages)
        raise KeyError
    assert snapshot(train(watched, [2])) == snapshot(train(alone, [2]))


def test_what_would_be_lost_is_refused_while_it_is_applied():
    optimizer = train(hoststep.SGD(matrices(), ema_decay=0.5, undo=True), [0])
    with optimizer.ema_applied():
        for action in (optimizer.step, optimizer.rollback, optimizer.ema_applied().__enter__):
            with refused(optimizer, r"inside ema_applied\(\)"):
                action()
    optimizer.rollback()
    assert not optimizer.state


@over("decay", -0.1, 1.1, float("nan"), "0.5")
def test_a_decay_outside_0_to_1_is_refused(decay):
    with pytest.raises(ValueError, match="ema_decay"):
        hoststep.SGD([weight([1.0])], ema_decay=decay)
