"""Totals, state for all weights, opaque state and several results, beside the shared options."""

import copy

import pytest
import torch

import hoststep
from hoststep import State
from tests.optim.catalogue import (
    BF16,
    F32,
    F64,
    assert_near,
    bits,
    give_gradients,
    over,
    parameters,
    random_weights,
    refused,
    resume,
    snapshot,
    train,
    weight,
)
from tests.rules.model import Model

squares = deviations = count = hoststep.total
TOTALS = "squares", "deviations", "count"
STATES = {
    "mean": State(),
    "peaks": State(per="row", nonnegative=True),
    "size": State(per="optimizer", init=0.5),
    "gram": State(opaque=True),
}


@hoststep.torch_call(results=2)
def mixed(values, gram):
    matrix = values.reshape(-1, values.shape[-1])
    gram = matrix.T @ matrix + (0 if gram is None else gram / 2)
    return values @ gram / (1 + gram.norm()), gram


@hoststep.optimizer(**STATES)
def Everything(weight, grad, state, *, lr=0.1, every=2):
    rms = (squares(grad.square()) / count(grad.numel())).sqrt()
    state.size = 0.5 * state.size + 0.5 * rms
    if weight.dim() < 2:
        return weight - lr * grad / state.size
    state.mean = 0.9 * state.mean + grad / (1 + deviations((grad.abs() - rms).abs()).log1p())
    state.peaks = torch.maximum(state.peaks, grad.abs().amax(-1, keepdim=True))
    direction = state.mean
    if state.step % every == 1:
        direction, state.gram = mixed(direction, state.gram)
    return weight - lr * direction / (state.size + state.peaks)


def build(dtype=F32, **options):
    first, *others = random_weights(dtype, [(9, 31), (130,), (2, 3, 5), (20, 7)])
    others[-1] = torch.nn.Parameter(others[-1].detach().T)
    groups = [{"params": [first]}, {"params": others, "lr": 0.03, "every": 3}]
    return Everything(groups, **options)


def everything_of(optimizer):
    return snapshot(optimizer), [group["size"] for group in optimizer.param_groups]


def test_a_sum_over_all_weights():
    @hoststep.optimizer()
    def Normalized(weight, grad, state, *, lr=0.1):
        return weight - lr * grad / hoststep.total(grad.square()).sqrt()

    params = [weight([1.0], 3), weight([1.0], 4), weight([1.0])]
    Normalized([{"params": [param]} for param in params]).step()
    assert_near(torch.cat(params), [0.94, 0.92, 1])


def test_a_total_is_of_one_rule_and_of_the_gradient_that_the_rule_sees():
    @hoststep.optimizer()
    def Summed(weight, grad, state, *, lr=1.0):
        return weight - lr * hoststep.total(grad)

    params = [weight([0.0], grad) for grad in (4, 8, 8)]
    groups = [{}, {"maximize": True}, {"rule": hoststep.SGD}]
    groups = [{"params": [param]} | group for param, group in zip(params, groups, strict=True)]
    Summed(groups, max_grad_norm=3).step(loss_scale=2.0)
    assert_near(torch.cat(params), [1, 1, -2])


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (F32, {}, 2e-6),
        (F64, {}, 1e-12),
        (BF16, {"state_dtype": BF16}, 1e-3),
        (F32, {"state_dtype": torch.int8}, 3e-3),
    ],
)
def test_against_the_function_while_gradients_come_and_go(dtype, options, tolerance):
    optimizer = build(dtype, **options)
    params = parameters(optimizer)
    model = Model(Everything, STATES, params, TOTALS)
    for step, absent in enumerate([(3,), (), (0,), (0, 2, 3), (), ()]):
        give_gradients(params, step, absent)
        optimizer.step()
        model.step([param.grad for param in params], [{}, *[{"lr": 0.03, "every": 3}] * 3])
        for actual, expected in zip(optimizer.master_weights(), model.weights, strict=True):
            assert_near(actual, expected, tolerance)
        sizes = [group["size"] for group in optimizer.param_groups]
        assert sizes == [pytest.approx(model.states[0].size.item(), rel=1e-6)] * 2
    assert_near(optimizer.state[params[0]]["gram"], model.states[0].gram, 100 * tolerance)


NARROW = {"dtype": BF16, "state_dtype": torch.int8}


@over("formats", {}, NARROW)
class TestTheSameBits:
    @over("placement", {}, {"device_budget": 1200}, {"release_grads": True, "max_grad_norm": 1e9})
    def test_under_offload(self, formats, placement):
        offloaded = build(**formats, offload=True, **placement)
        expected = everything_of(train(build(**formats), range(4)))
        assert everything_of(train(offloaded, range(4))) == expected

    @pytest.mark.parametrize(("offload", "steps"), [(False, 0), (True, 0), (False, 1), (True, 2)])
    def test_after_a_resume_or_a_copy(self, formats, offload, steps):
        optimizer = train(build(**formats, offload=offload), range(steps))
        options = {"offload": offload, "state_dtype": formats.get("state_dtype")}
        others = resume(optimizer, Everything, **options), copy.deepcopy(optimizer)
        expected = everything_of(train(optimizer, range(3, 6)))
        assert [everything_of(train(other, range(3, 6))) for other in others] == [expected] * 2

    @over("offload", False, True)
    @over("steps", 0, 2)
    def test_after_a_rollback(self, formats, offload, steps):
        optimizer = train(build(**formats, offload=offload, undo=True), [*range(steps), 99])
        optimizer.rollback()
        expected = everything_of(train(build(**formats), [*range(steps), 5, 6]))
        assert everything_of(train(optimizer, [5, 6])) == expected

    def test_after_a_step_that_is_skipped(self, formats):
        optimizer = train(build(**formats, skip_nonfinite=True), range(2))
        before = everything_of(optimizer)
        parameters(optimizer)[1].grad[7] = torch.inf
        optimizer.step()
        assert everything_of(optimizer) == before


def test_a_checkpoint_does_not_follow_later_steps_of_opaque_state():
    optimizer = train(build(), range(1))
    saved = copy.copy(optimizer.state_dict()["state"][0])
    before = bits(saved["gram"])
    assert bits(train(optimizer, range(2)).state_dict()["state"][0]["gram"]) != before
    assert bits(saved["gram"]) == before


def test_a_group_that_joins_later_finds_the_state_of_the_optimizer():
    @hoststep.optimizer(seen=State(per="optimizer"), turns=State(per="group"))
    def Counting(weight, grad, state):
        state.seen += hoststep.total(1)
        state.turns += 1
        return weight * 0 + 10 * state.seen + state.turns

    optimizer = Counting([weight([0.0], 1), weight([0.0], 1)])
    optimizer.step()
    optimizer.add_param_group({"params": [weight([0.0], 1)]})
    optimizer.step()
    assert torch.cat(parameters(optimizer)).tolist() == [52, 52, 51]


def test_one_call_feeds_another_with_any_shape():
    factors = hoststep.torch_call(results=3)(lambda x: torch.linalg.svd(x, full_matrices=False))
    product = hoststep.torch_call(lambda u, s, vh, power: u * s**power @ vh)

    @hoststep.optimizer()
    def Spectral(weight, grad, state, *, power=0.5):
        return weight - product(*factors(grad), power)

    param = weight(torch.zeros(5, 3), torch.randn(5, 3))
    expected = Spectral.rule(param, param.grad, None)
    Spectral([param]).step()
    assert_near(param, expected, 1e-5)


@over("result", lambda x: x, lambda x: (x,) * 3, lambda x: (x[:1], x), lambda x: (x, 3))
def test_wrong_results_change_nothing(result):
    call = hoststep.torch_call(lambda x, _: result(x), results=2)

    @hoststep.optimizer(kept=State(opaque=True), steps=State(per="optimizer"))
    def Wrong(weight, grad, state):
        state.steps += 1
        direction, state.kept = call(grad, state.kept)
        return weight - direction

    with refused(optimizer := Wrong([weight([1.0, 2.0], 1)]), "must return"):
        optimizer.step()
    assert optimizer.param_groups[0]["steps"] == 0


@over("offload", False, True)
class TestNonnegativeState:
    def test_a_value_that_goes_negative_is_refused_only_when_it_does(self, offload):
        @hoststep.optimizer(v=State(nonnegative=True))
        def Summing(weight, grad, state):
            state.v = state.v + grad
            return weight - state.v

        params = [weight(torch.zeros(200), 2) for _ in range(2)]
        optimizer = Summing(params, state_dtype=torch.int8, offload=offload)
        optimizer.step()
        params[1].grad[150] = -1
        optimizer.step()
        assert params[1][149:151].tolist() == [-6, -3]
        params[1].grad[150] = -3
        with refused(optimizer, "nonnegative"):
            optimizer.step()

    def test_options_that_break_the_proof_are_refused_only_with_int8(self, offload):
        for dtype in torch.int8, torch.float32:
            optimizer = hoststep.RMSprop([weight([1.0], 1)], state_dtype=dtype, offload=offload)
            optimizer.step()
            optimizer.param_groups[0]["alpha"] = 1.001
            if dtype is torch.int8:
                with refused(optimizer, "square_avg is declared nonnegative"):
                    optimizer.step()
            else:
                optimizer.step()

    def test_a_negative_start(self, offload):
        @hoststep.optimizer(v=State(nonnegative=True, init="start"))
        def Starting(weight, grad, state, *, start=0.0):
            state.v += grad.square()
            return weight - state.v

        with pytest.raises(ValueError, match="nonnegative"):
            Starting([weight([1.0], 1)], start=-5, state_dtype=torch.int8, offload=offload).step()
