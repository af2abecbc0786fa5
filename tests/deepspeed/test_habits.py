"""What people do to DeepSpeed's classes in the middle of a run, and what a load refuses."""

import copy
import math

import numpy
import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from hoststep.deepspeed import (
    DeepSpeedCPUAdagrad,
    DeepSpeedCPUAdam,
    DeepSpeedCPULion,
    FusedAdam,
    FusedLamb,
    FusedLion,
    cpu_adam,
)
from tests.deepspeed.formulas import every_class
from tests.optim.catalogue import (
    BF16,
    F32,
    F64,
    assert_near,
    bits,
    copies,
    give_gradients,
    parameters,
    random_weights,
    refused,
    resume,
    set_grad,
    snapshot,
    through_a_file,
    train,
    weight,
)

pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with dupl")
SHAPES = [(5,), (4, 6)]


def build(kind, steps=2, shapes=SHAPES, **options):
    return train(kind(random_weights(F32, shapes), **{"lr": 0.1} | options), range(steps))


def reloaded(optimizer):
    return resume(optimizer, type(optimizer))


def change_moments(state, change):
    state.update({key: change(value) for key, value in state.items() if key.startswith("exp_avg")})


def test_probing_an_op_module():
    assert not hasattr(cpu_adam, "zenflow_adam_ctrl_size")


@pytest.mark.parametrize(
    ("kind", "torchs"),
    [
        (DeepSpeedCPUAdam, torch.optim.AdamW),
        (FusedAdam, torch.optim.AdamW),
        (DeepSpeedCPUAdagrad, torch.optim.Adagrad),
    ],
)
def test_schedules_overshoot_and_a_weight_is_listed_twice_as_in_torch(kind, torchs):
    ours, theirs = build(kind, weight_decay=0.1), build(torchs, weight_decay=0.1)
    for optimizer in (ours, theirs):
        optimizer.param_groups[0].update(lr=-0.01, weight_decay=-0.5)
        optimizer.param_groups[0]["params"].append(parameters(optimizer)[0])
    for each in (reloaded(ours), ours, theirs):
        train(each, [2, 3])
    torch.testing.assert_close(parameters(ours), parameters(theirs))
    with pytest.raises(ValueError, match="weight_decay"):
        build(kind, weight_decay=-0.5)


@every_class
class TestHabits:
    @pytest.mark.parametrize(
        ("change", "same_values"),
        [
            (lambda t: t.to(F64), torch.clone),
            (lambda t: t.to(BF16), lambda t: t.to(BF16).float()),
            (lambda t: t.flatten(), torch.clone),
            (lambda t: t.T.contiguous().T, torch.clone),
        ],
        ids=["float64", "bf16", "flat", "another layout"],
    )
    def test_moments_in_another_form(self, kind, change, same_values):
        optimizer, control = build(kind), build(kind)
        change_moments(optimizer.state[parameters(optimizer)[1]], change)
        change_moments(control.state[parameters(control)[1]], same_values)
        resumed, expected = reloaded(optimizer), snapshot(train(control, [2, 3]))
        assert snapshot(train(optimizer, [2, 3])) == snapshot(train(resumed, [2, 3])) == expected

    def test_a_transposed_moment_is_refused_at_every_step(self, kind):
        optimizer = build(kind)
        change_moments(optimizer.state[parameters(optimizer)[0]], lambda t: t.to(F64))
        change_moments(optimizer.state[parameters(optimizer)[1]], lambda t: t.T.contiguous())
        for _ in range(2):
            with refused(optimizer, r"parameter 1 .*shape \(6, 4\)"):
                optimizer.step()

    def test_freed_storage_is_an_error(self, kind):
        for dtype in (F32, F64):
            optimizer = build(kind)
            state, before = optimizer.state[parameters(optimizer)[1]], bits(parameters(optimizer))
            change_moments(state, lambda moment, dtype=dtype: moment.to(dtype))
            state.get("exp_avg_sq", state.get("exp_avg")).untyped_storage().resize_(8)
            with pytest.raises(ValueError, match="freed"):
                optimizer.step()
            with pytest.raises(ValueError, match="freed"):
                build(kind).load_state_dict(optimizer.state_dict())
            assert bits(parameters(optimizer)) == before

    def test_a_weight_grows_with_its_moments(self, kind):
        optimizer = build(kind, shapes=[(5,)])
        old = parameters(optimizer)[0]
        new = optimizer.param_groups[0]["params"][0] = weight(old.detach().repeat(2))
        optimizer.state[new] = optimizer.state.pop(old)
        change_moments(optimizer.state[new], lambda moment: moment.repeat(2))
        control = build(kind, shapes=[(5,)])
        new.grad = parameters(control)[0].grad.repeat(2)
        optimizer.step(), control.step()
        assert_near(new, parameters(control)[0].repeat(2))

    @pytest.mark.parametrize("steps", [0, 1])
    def test_keys_of_the_users_own(self, kind, steps):
        optimizer, own = build(kind, steps), {"slow": torch.tensor([1.001], dtype=F64)}
        optimizer.state[parameters(optimizer)[0]].update(own)
        optimizer.state["epoch"], optimizer.state[7] = 3, "note"
        optimizer.param_groups[0]["max_grad_norm"] = 0.0 if kind is FusedLamb else None
        resumed = train(reloaded(optimizer), [2])
        assert snapshot(resumed) == snapshot(train(optimizer, [2]))
        assert bits(own).items() <= bits(resumed.state[parameters(resumed)[0]]).items()
        assert (resumed.state["epoch"], resumed.state[7]) == (3, "note")

    def test_moments_given_before_the_first_step_are_kept(self, kind):
        source, optimizer = build(kind), build(kind, steps=0)
        for param, state in zip(parameters(optimizer), source.state.values(), strict=True):
            state["step"] = 0
            optimizer.state[param] = {k: v.clone() for k, v in state.items() if k != "step"}
        for each in (source, optimizer):
            train(each, [2])
        assert bits(list(optimizer.state.values())) == bits(list(source.state.values()))

    def test_numbers_from_a_config_library(self, kind):
        betas = {} if kind is DeepSpeedCPUAdagrad else {"betas": numpy.array([0.5, 0.75])}
        optimizer = build(kind, lr=numpy.array(0.1), **betas)
        control = build(kind, **{name: tuple(value.tolist()) for name, value in betas.items()})
        assert snapshot(train(reloaded(optimizer), [2])) == snapshot(train(control, [2]))

    def test_a_group_built_by_hand_takes_the_defaults(self, kind):
        optimizer = build(kind, steps=0)
        optimizer.param_groups = [{"params": parameters(optimizer), "lr": 0.1}]
        assert snapshot(train(optimizer, range(2))) == snapshot(build(kind))

    def test_a_gradient_with_no_storage(self, kind):
        optimizer, control = build(kind), build(kind)
        for param, other in zip(parameters(optimizer), parameters(control), strict=True):
            param.grad, other.grad = None, torch.zeros_like(other)
            param.sgn().sum().backward()
        optimizer.step(), control.step()
        assert snapshot(optimizer) == snapshot(control)

    def test_saving_before_the_first_step(self, kind):
        model = torch.nn.ParameterList(random_weights(F32, SHAPES))
        optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.1)
        assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 2
        assert snapshot(train(optimizer, range(2))) == snapshot(build(kind, weight_decay=0.1))

    def test_loads_by_other_routes(self, kind):
        source = build(kind)
        saved = through_a_file(source.state_dict())
        as_text, by_torch, inferring = (kind(copies(parameters(source))) for _ in range(3))
        as_text.load_state_dict(saved | {"state": {str(k): v for k, v in saved["state"].items()}})
        torch.optim.Optimizer.load_state_dict(by_torch, copy.deepcopy(saved))
        with torch.inference_mode():
            inferring.load_state_dict(saved)
        assert not any(
            t.is_inference()
            for t in inferring.state[parameters(inferring)[0]].values()
            if torch.is_tensor(t)
        )
        expected = snapshot(train(source, [2]))
        assert [snapshot(train(o, [2])) for o in (as_text, by_torch, inferring)] == [expected] * 3


def test_adagrads_sparse_step_with_a_cast_sum_and_a_weight_listed_twice():
    def run(kind):
        table = weight(torch.ones(3, 2))
        optimizer = kind([table, table], lr=0.1)
        for _ in range(2):
            table.grad = torch.tensor([[0.0, 0], [1, 2], [0, 0]]).to_sparse(1)
            optimizer.step()
            change_moments(optimizer.state[table], lambda total: total.to(F64))
        return table

    torch.testing.assert_close(run(DeepSpeedCPUAdagrad), run(torch.optim.Adagrad))


def spoil_moments(index, change):
    return lambda saved: change_moments(saved["state"][index], change)


DAMAGE = {
    r"parameter 1 .*shape \(6, 4\)": spoil_moments(1, lambda t: t.T.contiguous()),
    r"parameter 1 .*shape \(24,\)": spoil_moments(1, torch.flatten),
    r"parameter 0 .*shape \(4,\)": spoil_moments(0, lambda t: t[1:]),
    "parameter 1 .*floating-point": spoil_moments(1, lambda t: t.int()),
    "parameter 1 .*no exp_avg": spoil_moments(1, lambda t: None),
    "parameter 1 .*dense": spoil_moments(1, lambda t: t.to_sparse()),
    "parameter 1 .*'step'": lambda saved: saved["state"][1].update(step=-1),
    "parameter 1 .*dict": lambda saved: saved["state"].update({1: [1]}),
    "state under 'fc'": lambda saved: saved.update(state={"fc": saved["state"][0]}),
    "sizes": lambda saved: saved["param_groups"][0]["params"].pop(),
    "lr must": lambda saved: saved["param_groups"][0].update(lr=math.nan),
    "'state' and": lambda saved: saved.pop("state"),
}
"""By the words that the error must have."""


def assert_refused_whole(optimizer, saved, cause):
    before = bits(optimizer.state_dict())
    with refused(optimizer, cause):
        optimizer.load_state_dict(saved)
    assert bits(optimizer.state_dict()) == before


@every_class
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_checkpoint_is_refused_whole(kind, cause):
    saved = through_a_file(build(kind, steps=1, lr=0.5).state_dict())
    DAMAGE[cause](saved)
    assert_refused_whole(build(kind), saved, cause)


@pytest.mark.parametrize("kind", [FusedAdam, FusedLion])
def test_a_groups_count_that_is_no_number_is_refused_whole(kind):
    saved = build(kind, lr=0.5).state_dict()
    saved["param_groups"][0]["step"] = "many"
    assert_refused_whole(build(kind), saved, "many")


@pytest.mark.parametrize(
    ("kind", "saver"),
    [
        (DeepSpeedCPULion, DeepSpeedCPUAdam),
        (DeepSpeedCPUAdagrad, FusedAdam),
        (FusedAdam, FusedLion),
        (FusedAdam, lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9)),
    ],
)
def test_another_optimizers_checkpoint_is_refused_whole(kind, saver):
    assert_refused_whole(build(kind), build(saver, lr=0.5).state_dict(), "parameter 0")


def test_a_load_that_switches_off_lambs_clipping_warns():
    optimizer = build(FusedLamb, max_grad_norm=1.0)
    with pytest.warns(UserWarning, match="max_grad_norm"):
        optimizer.load_state_dict(build(FusedLamb).state_dict())


class TestSubgroups:
    """As in an engine, flat weights of several lengths take turns in one place."""

    def step(self, optimizer, subgroups):
        for subgroup in subgroups:
            optimizer.param_groups[0]["params"] = [param := weight(torch.ones(3 + subgroup))]
            give_gradients([param], subgroup)
            optimizer.step_subgroup(subgroup)
        optimizer.param_groups[0]["params"] = [weight([0.0])]
        return optimizer

    def started(self, subgroups=()):
        return self.step(DeepSpeedCPUAdam([weight([0.0])]), subgroups)

    @pytest.mark.parametrize(
        ("subgroups", "keys"),
        [([0], None), ([0, 1], None), ([0, 1], ("state", "param_groups"))],
        ids=["one", "two", "as DeepSpeed saves them"],
    )
    def test_they_resume(self, subgroups, keys):
        source, resumed = self.started(subgroups), self.started()
        saved = through_a_file(source.state_dict())
        resumed.load_state_dict({key: saved[key] for key in keys or saved})
        resumed.load_state_dict(resumed.state_dict())
        assert bits(self.step(resumed, subgroups).state) == bits(self.step(source, subgroups).state)

    def test_one_that_fits_the_weight_is_found_in_deepspeeds_checkpoint(self):
        param = weight([1.0], 1)
        source, resumed = DeepSpeedCPUAdam([param], lr=0.1), DeepSpeedCPUAdam([param])
        source.step_subgroup(0)
        resumed.load_state_dict({k: source.state_dict()[k] for k in ("state", "param_groups")})
        set_grad(param, -1)
        resumed.step_subgroup(0)
        assert_near(param, 0.9 + 0.1 / 19)

    def test_moments_of_two_lengths_are_refused_whole(self):
        saved = copy.deepcopy(self.started([0, 1]).state_dict())
        saved["state"][1]["exp_avg_sq"] = torch.ones(9)
        assert_refused_whole(self.started([0]), saved, "subgroup 1: .*shape")
