"""`train()` and `eval()` of AdamWScheduleFree, and what they meet."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import hoststep
from tests.optim.catalogue import (
    BF16,
    F32,
    FORMATS,
    assert_near,
    bits,
    copies,
    over,
    parameters,
    refused,
    resume,
    snapshot,
    train,
    weight,
)
from tests.rules.catalogue import BY_NAME, matrices, ready

MAKE = BY_NAME["AdamWScheduleFree"]


def two_steps(**options):
    """z is 0.8, x is 0.85 and y is 0.845."""
    param = weight([1.0], 1)
    optimizer = MAKE([param], lr=0.1, **options)
    optimizer.step()
    optimizer.step()
    return param, optimizer


@over("name", *FORMATS)
def test_eval_gives_the_average_and_train_gives_back_every_bit(name):
    dtype, options = FORMATS[name]
    plain = train(MAKE(matrices(dtype), **options), range(6))
    optimizer = train(MAKE(matrices(dtype), offload="bf16" in name, **options), range(3))
    before, ys = snapshot(optimizer), optimizer.master_weights()
    with torch.inference_mode():
        optimizer.eval()
        optimizer.eval()
    for param, y, master in zip(parameters(optimizer), ys, optimizer.master_weights(), strict=True):
        assert_near(master, (y.double() - 0.1 * optimizer.state[param]["z"]) / 0.9)
        assert torch.equal(param, master.to(dtype))
    evaluated = [resume(optimizer, MAKE, **options), copy.deepcopy(optimizer)]
    optimizer.train()
    assert snapshot(optimizer) == before
    for other in (optimizer, resume(optimizer, MAKE, **options), *evaluated):
        other.train()
        assert snapshot(train(other, range(3, 6))) == snapshot(plain)


def test_nothing_steps_in_eval_mode():
    fresh = hoststep.AdamWScheduleFree([weight([1.0], 1)])
    param, optimizer = two_steps(undo=True)
    optimizer.eval()
    optimizer.add_param_group({"params": [weight([1.0], 1)]})
    for action in (optimizer.step, optimizer.rollback, optimizer.step_in_backward().__enter__):
        with refused(optimizer, r"optimizer\.train\(\)"):
            action()
    with refused(fresh, r"optimizer\.train\(\)"):
        fresh.step()
    assert_near(param, 0.85)


def test_a_step_can_be_taken_back_after_an_evaluation():
    param, optimizer = two_steps(undo=True)
    optimizer.eval()
    optimizer.train()
    optimizer.rollback()
    assert_near(param, 0.9)
    assert optimizer.param_groups[0]["k"] == 1


def test_weights_that_change_in_eval_mode_become_the_average():
    param, optimizer = two_steps()
    optimizer.eval()
    param.data.fill_(2)
    assert optimizer.master_weights()[0] == 2
    optimizer.train()
    assert_near(param, 0.9 * 2 + 0.1 * 0.8)


def test_modes_do_not_change_inside_other_blocks():
    param, optimizer = two_steps(ema_decay=0.5)
    with optimizer.ema_applied(), refused(optimizer, "inside ema_applied"):
        optimizer.train()
        optimizer.eval()
    optimizer.eval()
    with optimizer.ema_applied(), refused(optimizer, "inside ema_applied"):
        optimizer.train()
    optimizer.train()
    assert_near(param, 0.845)
    param.grad = None
    with refused(optimizer, "inside step_in_backward"), optimizer.step_in_backward():
        optimizer.eval()


def test_autocast_and_autograd_see_the_change():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight = weight([[1.0]], 1)
    optimizer = MAKE(layer.parameters(), lr=4.0, betas=(0.5, 0.9))
    optimizer.step()
    optimizer.step()
    with torch.autocast("cpu"):
        assert layer(torch.ones(1)) == -6
        optimizer.eval()
        assert layer(torch.ones(1)) == -5
    loss = layer.weight.square().sum()
    optimizer.train()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_running_out_of_memory_half_way_leaves_train_mode(monkeypatch):
    optimizer = train(MAKE(matrices()), range(3))
    before, write, calls = snapshot(optimizer), torch.Tensor.copy_, []

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return write(*arguments)

    monkeypatch.setattr(torch.Tensor, "copy_", failing)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.eval()
    assert snapshot(optimizer) == before and optimizer.param_groups[0]["train_mode"]


def test_its_rule_needs_its_class_but_other_rules_may_join():
    first, second = matrices()
    with pytest.raises(ValueError, match="AdamWScheduleFree"):
        hoststep.AdamW([{"params": [first], "rule": "AdamWScheduleFree"}])
    optimizer = train(MAKE([{"params": [first], "rule": "Lion"}, {"params": [second]}]), range(3))
    before = copies([first, second])
    optimizer.eval()
    assert list(map(torch.equal, before, (first, second))) == [True, False]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("dtype", "saved_in", "loaded_in"),
    [(BF16, "eval", "train"), (F32, "eval", "eval"), (F32, "train", "eval")],
    ids=str,
)
def test_torch_distributed_resumes_across_modes(dtype, saved_in, loaded_in, tmp_path):
    def both(model, optimizer):
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    model, other = (torch.nn.Linear(5, 7, dtype=dtype) for _ in range(2))
    optimizer = train(MAKE(model.parameters()), range(3))
    getattr(optimizer, saved_in)()
    dcp.save(both(model, optimizer), checkpoint_id=tmp_path)
    resumed = hoststep.AdamWScheduleFree(other.parameters())
    getattr(resumed, loaded_in)()
    dcp.load(saved := both(other, resumed), checkpoint_id=tmp_path)
    set_state_dict(other, resumed, model_state_dict=saved["model"], optim_state_dict=saved["optim"])
    assert bits(other.state_dict()) == bits(model.state_dict())
    optimizer.train()
    resumed.train()
    assert snapshot(train(resumed, [3])) == snapshot(train(optimizer, [3]))


@over("name", "AdamWScheduleFree", "Prodigy")
def test_saving_before_the_first_step_fixes_no_starting_point(name):
    model = torch.nn.Linear(5, 7)
    optimizer = getattr(hoststep, name)(model.parameters(), lr=0.02)
    get_state_dict(model, optimizer)
    model.reset_parameters()
    plain = BY_NAME[name].kind(copies(parameters(optimizer)), lr=0.02)
    assert snapshot(train(ready(optimizer), range(3))) == snapshot(train(ready(plain), range(3)))
