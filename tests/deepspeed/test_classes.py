"""The six classes, with no DeepSpeed present. `test_stock.py` compares them with its own."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch

from hoststep.deepspeed import (
    DeepSpeedCPUAdagrad,
    DeepSpeedCPUAdam,
    FusedAdam,
    FusedLamb,
    FusedLion,
)
from tests.deepspeed.formulas import BF16, F16, F32, assert_same_bits, every_class
from tests.optim.catalogue import parameters, random_weights, resume, train
from tests.spies import watch_launches

SHAPES = [(5, 7), (33,), (0,), ()]


def make_weights(dtype=F32):
    return random_weights(dtype, SHAPES)


def trained(optimizer, steps):
    return parameters(train(optimizer, steps))


def ones(length=2, grad=1.0):
    weight = torch.ones(length, requires_grad=True)
    weight.grad = torch.full((length,), grad)
    return weight


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (DeepSpeedCPUAdam, torch.optim.AdamW),
        (partial(DeepSpeedCPUAdam, adamw_mode=False), torch.optim.Adam),
        (FusedAdam, torch.optim.AdamW),
        (partial(FusedAdam, adam_w_mode=False), torch.optim.Adam),
        (DeepSpeedCPUAdagrad, torch.optim.Adagrad),
    ],
)
def test_groups_follow_torch(ours, theirs):
    def run(kind):
        first, *rest = make_weights()
        groups = [{"params": [first], "lr": 0.03}, {"params": rest}]
        return trained(kind(groups, lr=0.1, weight_decay=0.1), range(5))

    torch.testing.assert_close(run(ours), run(theirs))


@every_class
def test_a_step_is_one_launch_and_leaves_deepspeeds_state(kind, monkeypatch):
    runs = watch_launches(monkeypatch)
    optimizer = kind([{"params": make_weights(dtype)} for dtype in (F32, F16, BF16)])
    assert not optimizer.state
    weights = trained(optimizer, range(2))
    assert len(runs) == 2
    moments = {"exp_avg", "exp_avg_sq"}
    moments -= {"Lion": {"exp_avg_sq"}, "grad": {"exp_avg"}}.get(kind.__name__[-4:], set())
    for weight in weights:
        state = optimizer.state[weight]
        assert set(state) == {"step", *moments}
        assert state["step"] == 2
        assert type(state["step"]) is int
        dtype = weight.dtype if kind.__name__.startswith("Fused") else F32
        assert {state[name].dtype for name in moments} == {dtype}
        assert weight._version == 2


@pytest.mark.parametrize("kind", [DeepSpeedCPUAdam, FusedAdam])
def test_each_tensor_counts_its_own_steps(kind):
    early, late = ones(), ones()
    optimizer = kind([early, late], lr=0.1)
    for late.grad in (None, None, torch.ones(2)):
        optimizer.step()
    assert [early[0].item(), late[0].item()] == pytest.approx([0.7, 0.9])


def through_state_dict(optimizer):
    return resume(optimizer, type(optimizer))


@every_class
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    "duplicate", [through_state_dict, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
def test_a_resumed_run_has_the_same_bits(kind, dtype, duplicate):
    optimizer = kind(make_weights(dtype), lr=0.1, weight_decay=0.1)
    trained(optimizer, range(2))
    resumed = duplicate(optimizer)
    assert_same_bits(trained(resumed, range(2, 5)), trained(optimizer, range(2, 5)))
    assert_same_bits([resumed.state_dict()["state"]], [optimizer.state_dict()["state"]])


def test_a_checkpoint_that_means_something_else_is_refused():
    for kind, other, message in [
        (DeepSpeedCPUAdam, partial(torch.optim.Adam, amsgrad=True), "amsgrad"),
        (FusedAdam, partial(torch.optim.Adam, maximize=True), "maximize"),
        (DeepSpeedCPUAdagrad, torch.optim.Adagrad, "no exp_avg_sq"),
    ]:
        source, optimizer = other([ones()]), kind([ones()])
        source.step()
        with pytest.raises((RuntimeError, ValueError), match=message):
            optimizer.load_state_dict(source.state_dict())
        assert not optimizer.state


@pytest.mark.parametrize("kind", [DeepSpeedCPUAdam, DeepSpeedCPUAdagrad, FusedAdam, FusedLamb])
def test_amsgrad_raises(kind):
    with pytest.raises(RuntimeError, match="amsgrad"):
        kind([ones()], amsgrad=True)
    with pytest.raises(RuntimeError, match="amsgrad"):
        kind([{"params": [ones()], "amsgrad": True}])


@every_class
@pytest.mark.parametrize("change", [{"dtype": torch.float64}, {"device": "meta"}])
def test_one_bad_weight_leaves_every_weight_and_count(kind, change):
    good, bad = ones(), torch.ones(2, **change, requires_grad=True)
    bad.grad = torch.ones_like(bad)
    optimizer = kind([good, bad])
    with pytest.raises((TypeError, ValueError), match="parameter 1"):
        optimizer.step()
    assert good.eq(1).all()
    assert not optimizer.state


@every_class
def test_a_closure_has_gradients_enabled(kind):
    weight = ones()

    def closure():
        weight.grad = None
        loss = -weight.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert kind([weight]).step(closure) == -2
    assert weight.gt(1).all()


@pytest.mark.parametrize("kind", [FusedAdam, FusedLion])
def test_the_fused_classes_own_arguments(kind):
    weight = ones()
    with pytest.raises(RuntimeError, match="only a closure"):
        kind([weight]).step(scale=2.0)
    kind([weight], set_grad_none=False).zero_grad()
    assert weight.grad.eq(0).all()
    kind([weight]).zero_grad()
    assert weight.grad is None


def test_adagrad_takes_sparse_gradients():
    def run(kind):
        table, dense = torch.ones(4, 3, requires_grad=True), ones()
        optimizer = kind([table, dense], lr=0.1)
        for rows in ([1, 1, 3], [1], []):
            values = torch.arange(3.0 * len(rows)).view(-1, 3)
            indices = torch.tensor([rows], dtype=torch.int64)
            table.grad = torch.sparse_coo_tensor(indices, values, (4, 3), check_invariants=True)
            optimizer.step()
        return table, dense

    torch.testing.assert_close(run(DeepSpeedCPUAdagrad), run(torch.optim.Adagrad))


def test_grad_scale_and_bf16_copy_give_the_bits_of_a_plain_step():
    plain = DeepSpeedCPUAdam(make_weights(), lr=0.1)
    pieces = DeepSpeedCPUAdam(make_weights(), lr=0.1)
    assert pieces.copy_supported()
    assert pieces.grad_scale_supported()
    buffer, received = torch.empty(16, dtype=BF16), []
    plan = (16, lambda _, start, count: buffer[:count], lambda *a: received.append(a[3].clone()))
    for step in range(2):
        for weight, model in zip(parameters(pieces), trained(plain, [step]), strict=True):
            weight.grad = model.grad * 4
        received.clear()
        pieces.step(grad_scale=0.25, bf16_copy=plan)
    assert_same_bits(parameters(pieces), parameters(plain))
    assert_same_bits([pieces.state_dict()["state"]], [plain.state_dict()["state"]])
    assert [len(piece) for piece in received] == [16, 16, 3, 16, 16, 1, 1]
    flat = torch.cat([weight.detach().flatten() for weight in parameters(plain)])
    assert torch.equal(torch.cat(received), flat.bfloat16())


def test_subgroups_have_their_own_state_and_survive_a_checkpoint():
    weight = ones()
    optimizer = DeepSpeedCPUAdam([weight], lr=0.1)
    for subgroup in (0, 0, 5):
        optimizer.step_subgroup(subgroup)
    assert {key: state["step"] for key, state in optimizer.state.items()} == {0: 2, 5: 1}
    saved, optimizer = optimizer.state_dict(), DeepSpeedCPUAdam([weight])
    optimizer.load_state_dict(saved)
    for subgroup, expected in [(5, 0.8), (0, 0.9), (0, 1.0)]:
        optimizer.rollback_subgroup(subgroup)
        assert weight[0].item() == pytest.approx(expected, rel=1e-5)
    for subgroup in (0, 9):
        with pytest.raises(RuntimeError, match="no step to roll back"):
            optimizer.rollback_subgroup(subgroup)
    optimizer.step()
    with pytest.raises(RuntimeError, match="both have state"):
        optimizer.state_dict()


def test_subgroup_calls_that_cannot_work_raise_and_keep_the_count():
    with pytest.raises(ValueError, match="2 have gradients"):
        DeepSpeedCPUAdam([ones(), ones()]).step_subgroup(0)
    optimizer = DeepSpeedCPUAdam([ones(grad=math.inf)])
    optimizer.step_subgroup(0)
    with pytest.raises(RuntimeError, match="inf or NaN"):
        optimizer.rollback_subgroup(0)
    assert optimizer.state[0]["step"] == 1


def test_fused_lamb_by_hand():
    weight, zero = torch.tensor([3.0, 4.0], requires_grad=True), torch.zeros(2, requires_grad=True)
    optimizer = FusedLamb([weight, zero], lr=0.1)
    optimizer.step(grads=[torch.ones(2), torch.ones(2)])
    # u is 0.1 / sqrt(0.001) and the step's size is lr over that, so a weight moves by lr * r.
    ratio = 5 / math.sqrt(2 * 10)
    assert optimizer.get_lamb_coeffs() == pytest.approx([ratio, 1])
    assert weight.tolist() == pytest.approx([3 - 0.1 * ratio, 4 - 0.1 * ratio])
    assert zero.tolist() == pytest.approx([-0.1, -0.1])


@pytest.mark.parametrize("grad_norms", [None, [40.0], [[40.0, 40.0]]])
def test_fused_lamb_clips_a_whole_group(grad_norms):
    weights = [ones(1, 24.0), ones(1, 32.0)]
    optimizer = FusedLamb(weights, max_grad_norm=1)
    optimizer.step(scale=8, grad_norms=grad_norms)
    means = [optimizer.state[weight]["exp_avg"].item() for weight in weights]
    assert means == pytest.approx([0.06, 0.08])


@pytest.mark.parametrize(
    "arguments",
    [
        {"grads": [torch.ones(2)]},
        {"output_params": [[torch.ones(2)] * 2] * 2},
        {"grad_norms": [1.0, 1.0]},
        {"scale": 0},
    ],
)
def test_fused_lamb_refuses_lists_that_do_not_fit(arguments):
    optimizer = FusedLamb([ones(), ones()])
    with pytest.raises(ValueError, match=next(iter(arguments))):
        optimizer.step(**arguments)
    assert not optimizer.state


@pytest.mark.gpu
@pytest.mark.skipif(not torch.xpu.is_available(), reason="needs an XPU")
@pytest.mark.parametrize("kind", [FusedAdam, FusedLion, FusedLamb])
def test_the_fused_classes_on_an_xpu(kind):
    weights = [weight.detach().to("xpu").requires_grad_() for weight in make_weights()]
    expected = trained(kind(make_weights()), range(3))
    torch.testing.assert_close(trained(kind(weights), range(3)), expected, check_device=False)
