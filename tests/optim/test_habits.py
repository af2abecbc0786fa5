"""What people do to an optimizer in the middle of a run, and torch.optim takes in its stride.

The cases have values worked out by hand. Then each kind of habit is tried on every optimizer.
"""

import copy
import gc
import json
import warnings
import weakref
from collections import defaultdict
from functools import partial

import numpy
import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import hoststep
from tests.optim.catalogue import (
    BF16,
    F16,
    F32,
    F64,
    INT8,
    PUBLIC,
    assert_near,
    assert_near_weights,
    bits,
    copies,
    moments_of,
    over,
    parameters,
    random_weights,
    refused,
    resume,
    set_grad,
    snapshot,
    through_a_file,
    weight,
)
from tests.rules.catalogue import ready

pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with dupl")


@hoststep.optimizer(mean=hoststep.State(), peak=hoststep.State(per="row"))
def UsersRule(weight, grad, state, *, lr=1e-3, beta=0.9):
    state.mean = torch.lerp(grad, state.mean, beta)
    state.peak = torch.maximum(state.peak, grad.abs().amax(-1, keepdim=True))
    return weight - lr * state.mean / (state.peak + 1)


OURS = PUBLIC | {"UsersRule": UsersRule}
IN_TORCH = [name for name in OURS if hasattr(torch.optim, name)]
EXTRA = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5}, "Adagrad": {"lr_decay": 0.5}}
EXTRA |= {"Prodigy": {"d0": 0.3}}
SHAPES = [(5, 30), (3, 2)]
EVERYTHING = {"state_dtype": INT8, "ema_decay": 0.5}
every_optimizer = over("name", *OURS)
every_placement = over("offload", False, True)


def build(name, params=None, dtype=F32, library=None, **options):
    kind = getattr(library, name) if library else OURS[name]
    params = random_weights(dtype, SHAPES) if params is None else params
    return ready(kind(params, **{"lr": 0.05} | EXTRA.get(name, {}) | options))


def train(optimizer, *seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for param in parameters(optimizer):
            param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)
            if isinstance(optimizer, torch.optim.SparseAdam):
                param.grad = param.grad.to_sparse(1)
        optimizer.step()
    return optimizer


def reloaded(optimizer, **options):
    return resume(optimizer, partial(build, type(optimizer).__name__), **options)


def assert_same_weights(first, second, tolerance=1e-5):
    if type(first).__name__ == "Muon" and tolerance:  # It orthogonalises in bf16.
        tolerance = 3e-3
    assert_near_weights(first, second, tolerance)


def adam(values=(1.0,), dtype=F32, **options):
    """After one step, which has taken each weight from 1 to 0.9."""
    param = weight(values, 1, dtype)
    optimizer = hoststep.Adam([param], **{"lr": 0.1} | options)
    optimizer.step()
    return optimizer, param


def replace_weight(optimizer, index, change, known=None):
    """As Gaussian splatting grows and prunes: all state with the weight's rows, or the `known`."""
    params = optimizer.param_groups[0]["params"]
    old, state = params[index], optimizer.state.pop(params[index])
    for key in state if known is None else known:
        if getattr(state[key], "shape", ())[:1] == old.shape[:1]:
            state[key] = change(state[key], 0)
    params[index] = new = torch.nn.Parameter(change(old.detach(), 1))
    optimizer.state[new] = state
    return new


def grown(tensor, value):
    return torch.cat([tensor, torch.full_like(tensor[:1], value)])


def pruned(tensor, _):
    return tensor[1:].clone()


class ConfigList:
    """Like OmegaConf's ListConfig, it is no list and no tuple."""

    def __init__(self, *items):
        self._items = items

    def __len__(self):
        return len(self._items)

    def __getitem__(self, index):
        return self._items[index]


class Wrapper(torch.optim.Optimizer):
    """Like Lookahead, it shares the optimizer's state and groups, and loads by torch's method."""

    def __init__(self, inner):
        super().__init__([torch.zeros(1)], {})
        self.inner, self.state, self.param_groups = inner, inner.state, inner.param_groups

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.inner.state, self.inner.param_groups = self.state, self.param_groups


@every_placement
class TestCases:
    def test_a_schedule_overshoots(self, offload):
        optimizer, param = adam(offload=offload)
        optimizer.param_groups[0]["lr"] = -0.001
        optimizer.step()
        assert_near(param, 0.901)
        assert reloaded(optimizer).param_groups[0]["lr"] == -0.001
        with pytest.raises(ValueError, match="Invalid lr"):
            hoststep.Adam([param], lr=-0.001)

    @over("state_dtype", None, INT8)
    def test_state_in_another_dtype(self, state_dtype, offload):
        optimizer, param = adam(dtype=BF16, state_dtype=state_dtype, offload=offload)
        for key in ("exp_avg", "exp_avg_sq"):
            optimizer.state[param][key] = torch.zeros_like(param)
        resumed = reloaded(optimizer, state_dtype=state_dtype)
        set_grad(parameters(resumed)[0], 1)
        for each in (optimizer, resumed):
            each.step()
            assert_near(each.master_weights()[0], 0.8256, 1e-4)

    @over("options", {}, {"rounding": "stochastic", "state_dtype": BF16}, {"ema_decay": 0.5})
    def test_a_weight_grows(self, options, offload):
        optimizer, _ = adam([1.0, 1.0], BF16, offload=offload, **options)
        replace_weight(optimizer, 0, grown, known=["exp_avg", "exp_avg_sq"])
        for each in (optimizer, reloaded(optimizer, **options)):
            set_grad(parameters(each)[0], 1)
            each.step()
            assert_near(each.master_weights()[0], [0.8, 0.8, 0.9256], 5e-3)
        if "ema_decay" in options:
            assert_near(optimizer.ema_weights()[0], [0.85, 0.85, 0.9628], 2e-3)

    @pytest.mark.parametrize(("name", "key"), [("Adagrad", "summary"), ("Adam", "momentum_buffer")])
    @over("steps", 0, 1)
    def test_keys_of_the_users_own(self, name, key, steps, offload):
        optimizer = train(build(name, dtype=BF16, offload=offload), *range(steps))
        own = optimizer.state[parameters(optimizer)[0]][key] = torch.tensor([1.001])
        optimizer.param_groups[0].update(alpha=0.5, k=5, momentum=0.9)
        resumed = train(reloaded(optimizer), 1)
        assert train(optimizer, 1).state[parameters(optimizer)[0]][key] is own
        assert bits(resumed.state[parameters(resumed)[0]][key]) == bits(torch.tensor([1.001]))
        assert snapshot(resumed) == snapshot(optimizer)

    def test_numbers_from_a_config_library(self, offload):
        betas = ConfigList(numpy.float32(0.5), 0.999)
        optimizer, param = adam(
            lr=numpy.array(0.1), betas=betas, seed=numpy.int64(3), offload=numpy.bool_(offload)
        )
        assert_near(param, 0.9)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        group = through_a_file(optimizer.state_dict())["param_groups"][0]
        assert [group[key] for key in ("lr", "initial_lr", "betas")] == [0.1, 0.1, [0.5, 0.999]]
        assert json.loads(json.dumps(group)) == group

    def test_saving_before_the_first_step(self, offload):
        model = torch.nn.ParameterList([weight([1.0])])
        optimizer = hoststep.Adagrad(model.parameters(), lr=0.1, lr_decay=0.5, offload=offload)
        assert "sum" in get_optimizer_state_dict(model, optimizer)["state"]["0"]
        set_grad(model[0], 1)
        optimizer.step()
        assert_near(model[0], 0.9)

    @over("options", {}, {"undo": True}, EVERYTHING)
    def test_dropped_state_is_freed_at_once(self, options, offload):
        optimizer, param = adam([1.0] * 1000, BF16, offload=offload, **options)
        optimizer.step()
        memory = [weakref.ref(t.untyped_storage()) for t in optimizer.state[param].values()]
        gc.disable()
        try:
            assert all(each() is not None for each in memory)
            optimizer.state.clear()
            assert [each for each in memory if each() is not None] == []
        finally:
            gc.enable()

    @over("dtype", F32, BF16)
    def test_a_gradient_with_no_storage(self, dtype, offload):
        param = weight([1.0], dtype=dtype)
        optimizer = hoststep.AdamW([param], lr=0.1, weight_decay=0.1, offload=offload)
        param.sgn().sum().backward()
        assert param.grad._is_zerotensor()
        optimizer.step()
        assert_near(optimizer.master_weights()[0], 0.99)

    @over("name", "int8", "torch.int8")
    def test_a_dtype_from_a_config_file(self, name, offload):
        named, typed = (
            train(build("Adam", state_dtype=each, offload=offload), 0) for each in (name, INT8)
        )
        assert bits(named.state_dict()) == bits(typed.state_dict())


def overshoot(optimizer):
    group = optimizer.param_groups[0]
    group |= dict.fromkeys({"lr", "weight_decay", "momentum", "dampening"} & group.keys(), -0.01)
    if "betas" in group and "train_mode" not in group:  # Schedule-free's beta1 is no momentum.
        group["betas"] = -0.01, *group["betas"][1:]


def cast_state(optimizer):
    """torch itself needs it back in the weight's dtype."""
    for state in optimizer.state.values():
        for key, dtype in zip(sorted(state), [F64, BF16, F64, BF16], strict=False):
            if torch.is_tensor(state[key]) and state[key].dim():
                state[key] = state[key].to(dtype)
                if not hasattr(optimizer, "rule"):
                    state[key] = state[key].float()


def transpose_state(optimizer):
    for state in optimizer.state.values():
        for key, value in state.items():
            if getattr(value, "ndim", 0) == 2:
                state[key] = value.T.contiguous().T


def scale_in_place(optimizer):
    for value in optimizer.state[parameters(optimizer)[0]].values():
        if getattr(value, "ndim", 0):
            value.mul_(0.5)


def widen_the_model(optimizer):
    """torch itself needs its state cast too, as its load does."""
    for param in parameters(optimizer):
        param.data, param.grad = param.data.double(), None
    if not hasattr(optimizer, "rule"):
        optimizer.load_state_dict(optimizer.state_dict())


def list_twice(optimizer):
    optimizer.param_groups[0]["params"].append(parameters(optimizer)[0])


def use_numpy(optimizer):
    optimizer.param_groups[0]["lr"] = numpy.float32(0.125)


HABITS = {
    "overshoot": overshoot,
    "cast state": cast_state,
    "transpose state": transpose_state,
    "scale state in place": scale_in_place,
    "grow": lambda optimizer: replace_weight(optimizer, 0, grown),
    "prune": lambda optimizer: replace_weight(optimizer, 0, pruned),
    "forget one": lambda optimizer: optimizer.state.pop(parameters(optimizer)[0]),
    "forget all": lambda optimizer: setattr(optimizer, "state", defaultdict(dict)),
    "list twice": list_twice,
    "numpy": use_numpy,
    "wrapper": lambda o: Wrapper(o).load_state_dict(through_a_file(o.state_dict())),
}


@over("name", *IN_TORCH)
@over("habit", *HABITS)
def test_a_habit_gives_torchs_result(name, habit):
    options = {"lr_decay": 0} if name == "Adagrad" else {}
    ours, theirs = (
        train(build(name, library=by, **options), 0, 1) for by in (hoststep, torch.optim)
    )
    for optimizer in (ours, theirs):
        HABITS[habit](optimizer)
    if name == "Adagrad":  # torch's makes its state only in the constructor.
        for param in parameters(theirs):
            theirs.state[param] = theirs.state[param] or {
                "step": torch.tensor(0.0),
                "sum": torch.zeros_like(param),
            }
    assert_same_weights(train(ours, 2, 3), train(theirs, 2, 3))


@over("change", {"momentum": 0.0}, {"dampening": 0.5})
def test_a_warm_up_may_pass_through_what_nesterov_is_not_built_with(change):
    ours, theirs = (build("SGD", library=by, nesterov=True) for by in (hoststep, torch.optim))
    for optimizer in (ours, theirs):
        optimizer.param_groups[0].update(change)
        train(optimizer, 0, 1).param_groups[0].update(momentum=0.9, dampening=0)
    assert_same_weights(train(ours, 2, 3), train(theirs, 2, 3))


def test_a_model_that_is_cast_takes_its_state_along():
    ours, theirs = (train(build("Adam", library=each), 0, 1) for each in (hoststep, torch.optim))
    for optimizer in (ours, theirs):
        widen_the_model(optimizer)
    assert_same_weights(train(ours, 2), train(theirs, 2))
    assert {state["exp_avg"].dtype for state in ours.state.values()} == {F64}


@every_optimizer
@over("habit", *HABITS)
def test_after_a_habit_the_checkpoint_and_offload_give_the_same_bits(name, habit):
    optimizer, offloaded = (train(build(name, offload=each), 0, 1) for each in (False, True))
    for each in (optimizer, offloaded):
        HABITS[habit](each)
    resumed = reloaded(optimizer)
    expected = snapshot(train(optimizer, 2, 3))
    assert snapshot(train(resumed, 2, 3)) == snapshot(train(offloaded, 2, 3)) == expected
    assert all(param.isfinite().all() for param in parameters(optimizer))


@every_optimizer
class TestEveryOptimizer:
    def test_saving_before_the_first_step_changes_nothing(self, name):
        model = torch.nn.ParameterList(random_weights(F32, SHAPES))
        optimizer = build(name, model.parameters())
        assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 2
        resumed, expected = reloaded(optimizer), snapshot(train(build(name), 0, 1))
        assert snapshot(train(optimizer, 0, 1)) == snapshot(train(resumed, 0, 1)) == expected

    def test_a_gradient_with_no_storage_is_one_of_zeros(self, name):
        optimizer, control = (train(build(name), 0) for _ in range(2))
        for param, other in zip(parameters(optimizer), parameters(control), strict=True):
            param.grad, other.grad = None, torch.zeros_like(other)
            param.sgn().sum().backward()
        optimizer.step(), control.step()
        assert snapshot(optimizer) == snapshot(control)

    def test_a_state_dtype_that_is_changed_converts_as_a_load_would(self, name):
        optimizer = train(build(name), 0)
        for seed, state_dtype in enumerate([INT8, F32], 1):
            resumed = reloaded(optimizer, state_dtype=state_dtype)
            optimizer.param_groups[0]["state_dtype"] = state_dtype
            later = reloaded(optimizer, state_dtype=state_dtype)
            expected = snapshot(train(resumed, seed))
            assert snapshot(train(optimizer, seed)) == snapshot(train(later, seed)) == expected

    def test_int8_state_survives_the_cast_of_torchs_load(self, name):
        source = train(build(name, state_dtype=INT8), 0, 1)
        optimizer = build(name, copies(parameters(source)), state_dtype=INT8)
        torch.optim.Optimizer.load_state_dict(optimizer, through_a_file(source.state_dict()))
        resumed, expected = reloaded(optimizer, state_dtype=INT8), snapshot(train(source, 2))
        assert snapshot(train(optimizer, 2)) == snapshot(train(resumed, 2)) == expected

    def test_loading_and_stepping_under_inference_mode(self, name):
        source = train(build(name, state_dtype=INT8), 0)
        optimizer = build(name, copies(parameters(source)), state_dtype=INT8, offload=True)
        with torch.inference_mode():
            optimizer.load_state_dict(through_a_file(source.state_dict()))
            train(optimizer, 1).master_weights()
        assert snapshot(train(optimizer, 2)) == snapshot(train(source, 1, 2))
        assert not any(t.is_inference() for s in optimizer.state.values() for t in s.values())

    def test_keys_that_json_has_made_text(self, name):
        source = train(build(name), 0)
        saved, optimizer = source.state_dict(), build(name, copies(parameters(source)))
        saved["state"] = {str(key): state for key, state in saved["state"].items()}
        saved["param_groups"] = json.loads(json.dumps(saved["param_groups"]))
        optimizer.load_state_dict(saved)
        assert snapshot(train(optimizer, 1)) == snapshot(train(source, 1))

    def test_another_optimizers_checkpoint_is_refused_unless_it_has_the_same_state(self, name):
        source = train(build(name), 0)

        def forms(optimizer):
            return {key: t.shape for key, t in optimizer.state[parameters(optimizer)[0]].items()}

        for other in OURS:
            if forms(optimizer := train(build(other), 1)) != forms(source):
                with refused(optimizer, "cannot load the checkpoint|Invalid"):
                    optimizer.load_state_dict(source.state_dict())

    def test_freed_storage_is_an_error_wherever_it_would_be_read(self, name):
        for key in train(build(name, state_dtype=INT8), 0).state_dict()["state"][0].keys() - {
            "noise_ordinal"
        }:
            optimizer = train(build(name, state_dtype=INT8), 0)
            saved, before = optimizer.state_dict(), bits(parameters(optimizer))
            saved["state"][0][key].untyped_storage().resize_(0)
            with pytest.raises(ValueError, match="freed"):
                optimizer.step()
            with pytest.raises(ValueError, match="freed"):
                build(name).load_state_dict(saved)
            assert bits(parameters(optimizer)) == before


@over("name", *IN_TORCH)
def test_torchs_checkpoint_with_odd_values(name):
    theirs = train(build(name, library=torch.optim, lr=torch.tensor(0.05)), 0, 1)
    overshoot(theirs)
    saved = copy.deepcopy(theirs.state_dict())
    saved["param_groups"][0] |= {"capturable": True, "fused": True, "maximize": 0, "name": "body"}
    for state, count in zip(saved["state"].values(), [2, torch.tensor([2])], strict=True):
        state |= {"step": count} if "step" in state else {}
    ours = build(name, copies(parameters(theirs)))
    ours.load_state_dict(saved)
    assert_same_weights(train(ours, 2), train(theirs, 2))
    assert reloaded(ours).param_groups[0]["name"] == "body"


@over("momentum", 0, 0.9)
def test_torchs_sgd_checkpoint_with_an_absent_or_sparse_buffer(momentum):
    theirs = build("SGD", library=torch.optim, momentum=momentum)
    first, second = parameters(theirs)
    first.grad, theirs.state[second]["momentum_buffer"] = torch.ones_like(first).to_sparse(1), None
    theirs.step()
    ours = build("SGD", copies(parameters(theirs)))
    ours.load_state_dict(theirs.state_dict())
    theirs.state[first] = {k: v.to_dense() for k, v in theirs.state[first].items()}
    assert_same_weights(train(ours, 1, 2), train(theirs, 1, 2))


@over("dtype", F32, BF16)
@over("options", {}, {"state_dtype": BF16, "rounding": "stochastic"}, {"ema_decay": 0.5})
def test_every_value_in_adams_float_state_but_the_count_has_the_weights_shape(dtype, options):
    optimizer = train(build("Adam", dtype=dtype, **options), 0)
    for each in (optimizer, reloaded(optimizer, **options), copy.deepcopy(optimizer)):
        for param, state in each.state.items():
            assert {value.shape for key, value in state.items() if key != "step"} == {param.shape}


class TestWrappers:
    @every_placement
    @over("options", {}, EVERYTHING, {"state_dtype": INT8, "amsgrad": True})
    def test_state_that_was_cast_to_bf16(self, options, offload):
        source = train(build("Adam", dtype=BF16, **options), 0, 1)
        optimizer = build("Adam", copies(parameters(source)), offload=offload, **options)
        Wrapper(optimizer).load_state_dict(through_a_file(source.state_dict()))
        assert bits(optimizer.master_weights()) == bits([p.float() for p in parameters(source)])
        for name, moment in moments_of(optimizer).items():
            torch.testing.assert_close(moment.float(), moments_of(source)[name], rtol=0.03, atol=0)
        resumed = reloaded(optimizer, **options)
        for each in (source, optimizer, resumed):
            train(each, 2)
        assert_same_weights(optimizer, source, 1e-2)
        assert_same_weights(resumed, source, 1e-2)

    def test_int8_scales_that_were_cast_to_fp16_are_refused(self):
        optimizer, _ = adam(dtype=F16, state_dtype=INT8)
        Wrapper(optimizer).load_state_dict(optimizer.state_dict())
        with refused(optimizer, "own load_state_dict"):
            optimizer.step()

    def test_a_step_after_a_load_under_inference_mode_rolls_back(self):
        optimizer = train(build("Adam", undo=True), 0)
        with torch.inference_mode():
            Wrapper(optimizer).load_state_dict(through_a_file(optimizer.state_dict()))
        before = snapshot(optimizer)
        train(optimizer, 1).rollback()
        optimizer.load_state_dict(optimizer.state_dict())
        assert snapshot(optimizer) == before


class TestInt8StateOfAWeightThatIsPruned:
    def trained(self, state_dtype):
        param = weight(torch.zeros(256))
        param.grad = torch.tensor([1.0, 100.0]).repeat_interleave(128)
        optimizer = hoststep.SGD([param], lr=1, momentum=0.5, state_dtype=state_dtype)
        optimizer.step()
        return optimizer, optimizer.state[param]

    def test_codes_that_have_left_their_scales_are_refused(self):
        optimizer, _ = self.trained(INT8)
        set_grad(replace_weight(optimizer, 0, pruned), 0)
        with refused(optimizer, "portable=True"):
            optimizer.step()

    def test_its_decoded_moments_can_be_pruned(self):
        (optimizer, state), (control, _) = self.trained(INT8), self.trained(F32)
        state.update(optimizer.state_dict(portable=True)["state"][0])
        for each in (optimizer, control):
            set_grad(replace_weight(each, 0, pruned, known=["momentum_buffer"]), 0)
            each.step()
        assert_same_weights(optimizer, control, 0.1)  # Under the wrong scale it is 50 away.


class TestWhateverIsSavedLoads:
    def test_int8_state_whose_count_was_scale_in_place(self):
        optimizer, param = adam(state_dtype=INT8, ema_decay=0.5)
        optimizer.state[param]["step"].zero_().add_(5)
        before = snapshot(optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        assert snapshot(optimizer) == before

    def test_a_tensor_of_the_users_that_is_part_of_a_graph(self):
        optimizer, param = adam()
        optimizer.state[param]["slow"] = [param.clone()]
        optimizer.load_state_dict(optimizer.state_dict())
        assert_near(optimizer.state[param]["slow"][0], 0.9)

    def test_a_groups_own_keys_keep_their_types(self):
        optimizer, _ = adam()
        optimizer.param_groups[0].update(mask=numpy.ones(2), layers=range(3))
        optimizer.load_state_dict(optimizer.state_dict())
        kinds = [type(optimizer.param_groups[0][key]) for key in ("mask", "layers")]
        assert kinds == [numpy.ndarray, range]

    @pytest.mark.parametrize(
        ("name", "option", "values"),
        [
            ("SGD", "momentum", [0, 0.9, 0, 0.5]),
            ("RMSprop", "momentum", [0, 0.9, 0, 0.5]),
            ("Adam", "amsgrad", [True, False, True]),
            ("Adam", "ema_decay", [None, 0.5, None, 0.9]),
        ],
    )
    @over("state_dtype", F32, INT8)
    def test_an_option_that_has_just_been_switched(self, name, option, values, state_dtype):
        optimizer = train(build(name, state_dtype=state_dtype, **{option: values[0]}), 0)
        for seed, value in enumerate(values[1:], 1):
            optimizer.param_groups[0][option] = value
            resumed = reloaded(optimizer, state_dtype=state_dtype)
            assert snapshot(train(resumed, seed)) == snapshot(train(optimizer, seed))


class TestLoads:
    @pytest.mark.parametrize(
        ("rekey", "cause"),
        [
            (lambda states: {"fc.weight": states[0]}, "state under 'fc.weight'"),
            (lambda states: {key + 10: state for key, state in states.items()}, "state under 10"),
            (lambda states: states | {"0": states[1]}, "both 0 and '0'"),
        ],
    )
    def test_state_that_would_be_lost_is_refused(self, rekey, cause):
        optimizer, saved = train(build("Adam"), 0), train(build("Adam", lr=1), 1).state_dict()
        with refused(optimizer, cause):
            optimizer.load_state_dict(saved | {"state": rekey(saved["state"])})
        assert optimizer.param_groups[0]["lr"] == 0.05

    @pytest.mark.parametrize(("guard", "on"), [("max_grad_norm", 1), ("skip_nonfinite", True)])
    def test_a_guard_that_is_switched_off_warns(self, guard, on):
        optimizer, saved = build("AdamW", **{guard: on}), build("AdamW").state_dict()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.load_state_dict(build("AdamW", library=torch.optim).state_dict())
            with pytest.raises(UserWarning):
                optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0][guard] == on
        with pytest.warns(UserWarning, match=guard):
            optimizer.load_state_dict(saved)
        assert not optimizer.param_groups[0][guard]

    def test_an_average_starts_if_the_checkpoint_kept_none(self):
        optimizer = reloaded(adam()[0], ema_decay=0.5)
        set_grad(parameters(optimizer)[0], 1)
        optimizer.step()
        assert_near(optimizer.ema_weights()[0], 0.85)

    def test_an_average_that_the_checkpoint_had_switched_off_warns(self):
        source, _ = adam(ema_decay=0.5)
        source.param_groups[0]["ema_decay"] = None
        with pytest.warns(UserWarning, match="ema_decay"):
            reloaded(source, ema_decay=0.5)


def enter(context):
    with context:
        pass


ENTRY_POINTS = {
    "step": (lambda o: o.step(), ["weight", "weight_residual", "exp_avg_codes", "weight_ema"]),
    "rollback": (
        lambda o: o.rollback(),
        ["weight", "weight_residual", "exp_avg_codes", "exp_avg_sq_scales", "weight_ema", "step"],
    ),
    "master_weights": (lambda o: o.master_weights(), ["weight", "weight_residual"]),
    "ema_weights": (lambda o: o.ema_weights(), ["weight_ema"]),
    "ema_applied": (lambda o: enter(o.ema_applied()), ["weight", "weight_ema"]),
    "portable": (
        lambda o: o.state_dict(portable=True),
        ["exp_avg_codes", "exp_avg_scales", "block_layout"],
    ),
}


@every_placement
@over("size", 0, 2)
@over("entry", *ENTRY_POINTS)
def test_freed_or_short_storage_is_an_error_at_every_entry_point(entry, size, offload):
    call, keys = ENTRY_POINTS[entry]
    for key in keys:
        optimizer = train(build("Adam", dtype=BF16, undo=True, offload=offload, **EVERYTHING), 0, 1)
        spoilt, sound = parameters(optimizer)
        before = bits([sound, optimizer.state[sound]])
        (optimizer.state[spoilt] | {"weight": spoilt})[key].untyped_storage().resize_(size)
        with pytest.raises(ValueError, match=r"parameter 0 .*freed"):
            call(optimizer)
        assert bits([sound, optimizer.state[sound]]) == before


def test_a_moments_storage_that_is_freed_after_it_became_the_backup():
    optimizer, param = adam(torch.ones(1 << 16), undo=True)
    storage = optimizer.state[param]["exp_avg"].untyped_storage()
    optimizer.step()
    storage.resize_(0)
    with pytest.raises(ValueError, match="freed"):
        optimizer.rollback()
    assert_near(param, 0.8)
    before = snapshot(optimizer)
    optimizer.step()
    assert_near(param, 0.7)
    optimizer.rollback()
    assert snapshot(optimizer) == before
