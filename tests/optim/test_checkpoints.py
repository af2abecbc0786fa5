"""Saving and loading, as docs/checkpoints.md describes them."""

import contextlib
import copy
import itertools
import math
import signal
import sys

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import hoststep
from tests.optim.catalogue import (
    ADAGRAD,
    ADAM,
    ADAMW,
    BF16,
    C64,
    F16,
    F32,
    F64,
    INT8,
    LAMB,
    LION,
    SGD,
    assert_near,
    assert_near_weights,
    bits,
    copies,
    every_format,
    every_half,
    every_kind,
    every_narrow_state,
    every_torch_kind,
    give_gradients,
    moments_of,
    over,
    parameters,
    random_weights,
    refused,
    resume,
    snapshot,
    through_a_file,
    train,
    weight,
)
from tests.optim.fixtures.make import FOLDER, RECIPES

every_state_dtype = over("state_dtype", F32, BF16, INT8)


def assert_same_moments(actual, expected, state_dtype):
    """As near as `state_dtype` can hold them."""
    for index, param in enumerate(parameters(actual)):
        moments, wanted = moments_of(actual, index), moments_of(expected, index)
        assert moments.keys() == wanted.keys()
        for name in moments if param.numel() else ():
            rtol = {F32: 0, BF16: 2**-7, INT8: 0}[state_dtype]
            atol = wanted[name].abs().max().item() / 32 if state_dtype is INT8 else 0
            torch.testing.assert_close(moments[name], wanted[name], rtol=rtol, atol=atol)


class TestResuming:
    @every_kind
    @every_format
    def test_it_is_bitwise(self, kind, dtype, options):
        params = random_weights(dtype)
        optimizer = kind(params, seed=5, weight_decay=0.1, **options)
        for seed in range(3):
            give_gradients(params[1:], seed)  # The first has no state yet.
            optimizer.step()
        resumed = resume(optimizer, kind, lr=1.0, **options)
        assert snapshot(resumed) == snapshot(optimizer)
        assert snapshot(train(resumed, range(3, 6))) == snapshot(train(optimizer, range(3, 6)))

    @over("dtype", F64, C64)
    @over("state_dtype", None, BF16, INT8)
    def test_float64_and_complex(self, dtype, state_dtype):
        optimizer = train(ADAM(random_weights(dtype), state_dtype=state_dtype), range(2))
        resumed = resume(optimizer, ADAM, state_dtype=state_dtype)
        assert snapshot(train(resumed, [2])) == snapshot(train(optimizer, [2]))

    @every_format
    def test_going_back_in_the_same_optimizer(self, dtype, options):
        optimizer = train(ADAMW(random_weights(dtype), **options), range(2))
        weights, saved = copies(parameters(optimizer)), copy.deepcopy(optimizer.state_dict())
        before, expected = bits(saved), snapshot(train(optimizer, range(2, 4)))
        for _ in range(2):
            for param, old in zip(parameters(optimizer), weights, strict=True):
                param.data.copy_(old)
            optimizer.load_state_dict(saved)
            assert snapshot(train(optimizer, range(2, 4))) == expected
        assert bits(saved) == before

    @every_format
    def test_the_weights_may_be_loaded_after_the_optimizer(self, dtype, options):
        optimizer = train(ADAMW(random_weights(dtype), **options), range(2))
        resumed = ADAMW(random_weights(dtype, seed=9), **options)
        resumed.load_state_dict(optimizer.state_dict())
        for param, saved in zip(parameters(resumed), parameters(optimizer), strict=True):
            param.data.copy_(saved)
        assert snapshot(train(resumed, [2])) == snapshot(train(optimizer, [2]))

    @every_format
    def test_its_own_live_state_loads_after_a_rollback(self, dtype, options):
        optimizer = train(ADAMW(random_weights(dtype), undo=True, **options), range(2))
        optimizer.rollback()
        before = snapshot(optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        assert snapshot(optimizer) == before

    def test_an_empty_checkpoint_clears_the_state(self):
        optimizer = ADAM(random_weights())
        empty = through_a_file(optimizer.state_dict())
        train(optimizer, [0]).load_state_dict(empty)
        assert not optimizer.state

    def test_which_options_come_from_where(self):
        of_run = {"lr": 0.5, "amsgrad": True, "maximize": True, "seed": 3, "max_grad_norm": 2.0}
        of_storage = {"state_dtype": BF16, "rounding": "nearest", "undo": True, "offload": True}
        resumed = resume(train(ADAM(random_weights(), **of_run), [0]), ADAM, **of_storage)
        assert (of_run | of_storage).items() <= resumed.param_groups[0].items()
        resumed.add_param_group({"params": [weight([1.0])]})
        assert resumed.param_groups[1]["max_grad_norm"] == 2 and train(resumed, [1]).grad_norm > 0

    def test_every_group_has_the_version(self):
        optimizer = ADAM([{"params": [param]} for param in random_weights()])
        saved = optimizer.state_dict()
        assert saved.keys() == {"state", "param_groups"}
        assert [group["hoststep_format"] for group in saved["param_groups"]] == [1] * 4

    def test_state_of_the_users_own_survives(self):
        optimizer = train(ADAM(random_weights(BF16), state_dtype=INT8), [0])
        extra = {"average": torch.tensor([1.001]), "note": "text"}
        optimizer.state[parameters(optimizer)[2]].update(extra)
        optimizer.state["epoch"] = {"count": 3}
        for portable in (False, True):
            resumed = train(resume(optimizer, ADAM, portable), [1])
            assert bits(extra).items() <= bits(resumed.state[parameters(resumed)[2]]).items()
            assert resumed.state["epoch"] == {"count": 3}

    def test_hooks(self):
        source, optimizer, seen = train(ADAM(random_weights()), [0]), ADAM(random_weights()), []
        source.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
        optimizer.register_load_state_dict_post_hook(lambda _: seen.append(len(optimizer.state)))
        for portable in (False, True):
            optimizer.load_state_dict(source.state_dict(portable=portable))
        assert seen == [4, 4]
        assert bits(list(optimizer.state.values())) == bits(list(source.state.values()))


class TestWithTorch:
    @every_torch_kind
    @over("direction", "from torch", "to torch")
    @over("dtype", F32, F64, C64)
    @over("steps", 0, 3)
    def test_training_carries_on(self, kind, direction, dtype, steps):
        first, second = (
            (kind.in_torch, kind) if direction == "from torch" else (kind, kind.in_torch)
        )
        names = {"lr", "betas", "amsgrad", "maximize", "lr_decay", "dampening", "weight_decay"}
        options = {name: kind.others[name] for name in names & kind.others.keys()}
        source = train(first(random_weights(dtype), **options), range(steps))
        resumed = resume(source, second)
        assert_near_weights(train(resumed, range(5, 8)), train(source, range(5, 8)), 1e-5)

    @every_torch_kind
    def test_state_has_torchs_keys_and_forms(self, kind):
        ours, theirs = (train(make(random_weights()), [0]) for make in (kind, kind.in_torch))
        for mine, other in zip(ours.state.values(), theirs.state.values(), strict=True):
            assert mine.keys() == other.keys() | {"step"}
            for key, value in other.items():
                assert (mine[key].dtype, mine[key].shape) == (value.dtype, value.shape)

    @every_half
    def test_torchs_16_bit_moments_are_widened(self, dtype):
        theirs = train(ADAM.in_torch(random_weights(dtype), eps=1e-3), range(2))
        ours = resume(theirs, ADAM)
        for mine, other in zip(ours.state.values(), theirs.state.values(), strict=True):
            assert bits(mine["exp_avg_sq"]) == bits(other["exp_avg_sq"].float())
        assert bits(ours.master_weights()) == bits([p.float() for p in parameters(theirs)])

    def test_a_residual_that_went_through_torch_is_dropped(self):
        theirs = resume(train(ADAM(random_weights(BF16)), range(2)), ADAM.in_torch)
        ours = resume(train(theirs, [2]), ADAM)
        assert bits(ours.master_weights()) == bits([p.float() for p in parameters(theirs)])

    def test_an_old_checkpoint_with_plain_counts_and_few_options(self):
        theirs = train(ADAMW.in_torch(random_weights(), weight_decay=0.1), range(2))
        saved = through_a_file(theirs.state_dict())
        kept = ("params", "lr", "betas", "eps", "weight_decay", "amsgrad")
        saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in kept}]
        for state in saved["state"].values():
            state["step"] = 2
        ours = ADAMW(copies(parameters(theirs)))
        ours.load_state_dict(saved)
        assert_near_weights(train(ours, [2]), train(theirs, [2]))

    def test_a_lion_checkpoint_without_counts(self):
        source = train(LION(random_weights()), range(2))
        saved, resumed = through_a_file(source.state_dict()), LION(copies(parameters(source)))
        for state in saved["state"].values():
            del state["step"]
        resumed.load_state_dict(saved)
        assert_near_weights(train(resumed, [2]), train(source, [2]), 0)

    @every_torch_kind
    @every_narrow_state
    def test_a_portable_checkpoint_is_torchs(self, kind, state_dtype):
        ours = train(kind(random_weights(), state_dtype=state_dtype), range(3))
        before = snapshot(ours)
        theirs = resume(ours, kind.in_torch, portable=True)
        assert snapshot(ours) == before
        for state in ours.state_dict(portable=True)["state"].values():
            assert state.keys() == {"step", *kind.moments}
            assert all(value.dtype is F32 for value in state.values())
        assert_near_weights(train(theirs, [3]), train(ours, [3]))

    def test_a_portable_checkpoint_of_sgd_whose_momentum_is_off_for_now(self):
        optimizer = train(SGD(random_weights(), state_dtype=INT8), [0])
        expected = bits(moments_of(optimizer, 2))
        optimizer.param_groups[0]["momentum"] = 0
        assert bits(moments_of(optimizer, 2)) == expected

    @over("kind", ADAM, ADAGRAD)
    def test_torch_cannot_mistake_codes_for_values(self, kind):
        ours = train(kind(random_weights(), state_dtype=INT8), [0])
        with pytest.raises(KeyError):
            train(resume(ours, kind.in_torch), [1])


class TestConversions:
    @every_kind
    @over("saved_as", F32, BF16, INT8)
    @every_state_dtype
    def test_between_state_dtypes(self, kind, saved_as, state_dtype):
        source = train(kind(random_weights(), state_dtype=saved_as), range(3))
        resumed = resume(source, kind, state_dtype=state_dtype)
        assert_same_moments(resumed, source, state_dtype)
        built = train(kind(random_weights(), state_dtype=state_dtype), range(4))
        for param, other in zip(parameters(train(resumed, [3])), parameters(built), strict=True):
            forms = (
                {key: getattr(value, "dtype", value) for key, value in state.items()}
                for state in (resumed.state[param], built.state[other])
            )
            assert next(forms) == next(forms) and resumed.state[param]["step"] == 4

    @every_narrow_state
    def test_from_torch_to_narrow_state(self, state_dtype):
        theirs = train(ADAMW.in_torch(random_weights(), lr=0.01), range(5))
        ours = resume(theirs, ADAMW, state_dtype=state_dtype)
        assert_same_moments(ours, resume(theirs, ADAMW), state_dtype)
        assert_near_weights(train(ours, [5]), train(theirs, [5]), 1e-3)

    @over("saved_as", "compensated", "stochastic", "nearest")
    @over("rounding", "compensated", "stochastic", "nearest")
    def test_between_roundings(self, saved_as, rounding):
        source = train(ADAM(random_weights(BF16), rounding=saved_as), range(2))
        resumed = resume(source, ADAM, rounding=rounding)
        exact = saved_as == rounding == "compensated"
        expected = source.master_weights() if exact else [p.float() for p in parameters(source)]
        assert bits(resumed.master_weights()) == bits(expected)
        for state in train(resumed, [2]).state.values():
            assert ("weight_residual" in state) == (rounding == "compensated")

    @pytest.mark.parametrize(
        ("saved_as", "dtype"), [(BF16, F32), (F32, F16), (F32, F64), (F64, F32)]
    )
    def test_onto_weights_of_another_dtype(self, saved_as, dtype):
        source, resumed = train(ADAM(random_weights(saved_as)), [0]), ADAM(random_weights(dtype))
        resumed.load_state_dict(source.state_dict())
        for index in range(4):
            for name, moment in moments_of(resumed, index).items():
                assert bits(moment) == bits(moments_of(source, index)[name].to(moment.dtype))
        assert all(param.isfinite().all() for param in parameters(train(resumed, [1])))

    @every_state_dtype
    @over("dtype", BF16, C64)
    @over("saved_in", torch.contiguous_format, torch.channels_last)
    @over("resumed_in", torch.contiguous_format, torch.channels_last)
    @over("file", "keeps strides", "is contiguous")
    def test_between_memory_formats(self, state_dtype, dtype, saved_in, resumed_in, file):
        (param,) = random_weights(dtype, [(4, 8, 6, 7)])
        param.data = param.data.contiguous(memory_format=saved_in)
        source = ADAM([param], lr=0.01, state_dtype=state_dtype)
        for _ in range(3):
            # Blocks get scales of their own, so a code read with another's would show.
            param.grad = torch.randn_like(param) * torch.arange(1, 9).view(8, 1, 1)
            source.step()
        saved = through_a_file(source.state_dict())
        if file == "is contiguous":  # As safetensors and torch.distributed.checkpoint leave it.
            state = saved["state"][0]
            state |= {k: v.contiguous() for k, v in state.items() if torch.is_tensor(v)}
        moved = torch.nn.Parameter(param.detach().clone(memory_format=resumed_in))
        resumed = ADAM([moved], state_dtype=state_dtype)
        resumed.load_state_dict(saved)
        exact = saved_in is resumed_in or state_dtype is not INT8
        assert_same_moments(resumed, source, F32 if exact else INT8)
        after = [train(optimizer, [3]).master_weights()[0] for optimizer in (resumed, source)]
        assert_near(*after, 0 if exact else 1e-3)


def last(saved):
    return saved["state"][3]


def group(saved):
    return saved["param_groups"][0]


DAMAGE = {
    "version 2": lambda saved: group(saved).update(hoststep_format=2),
    r"sizes \[3\]": lambda saved: group(saved)["params"].pop(),
    r"sizes \[4, 0\]": lambda saved: saved["param_groups"].append({"params": []}),
    "'state' and 'param_groups'": lambda saved: saved.pop("state"),
    "param_groups": lambda saved: saved.update(param_groups=None),
    "params": lambda saved: group(saved).pop("params"),
    "Invalid lr": lambda saved: group(saved).update(lr=math.nan),
    "parameter 3 .*must be a dict": lambda saved: saved["state"].update({3: [1]}),
    "parameter 3 .*step": lambda saved: last(saved).pop("step"),
    "parameter 3 .*'step'": lambda saved: last(saved).update(step=torch.tensor(-1.0)),
    "parameter 3 .*weight_residual.*shape": lambda saved: last(saved).update(
        weight_residual=torch.zeros(3, dtype=torch.int16)
    ),
    "parameter 0 .*max_exp_avg_sq": lambda saved: group(saved).update(amsgrad=True),
    "parameter 3 .*noise_ordinal": lambda saved: last(saved).update(noise_ordinal="3"),
    "parameter 3 .*block_layout": lambda saved: last(saved).pop("block_layout"),
    "parameter 3 .*exp_avg_sq_scales": lambda saved: last(saved).pop("exp_avg_sq_scales"),
    "parameter 3 .*exp_avg_scales.*shape": lambda saved: last(saved).update(
        exp_avg_scales=torch.ones(2)
    ),
    "parameter 3 .*exp_avg_codes.*dtype": lambda saved: last(saved).update(
        exp_avg_codes=last(saved)["exp_avg_codes"].float()
    ),
}
"""By the words that the error must have."""


class TestRefusals:
    def assert_refused_whole(self, make, saved, cause):
        optimizer, control = train(make(), range(2)), train(make(), range(2))
        with refused(optimizer, cause):
            optimizer.load_state_dict(saved)
        assert bits(optimizer.state_dict()) == bits(control.state_dict())
        assert snapshot(train(optimizer, [2])) == snapshot(train(control, [2]))

    @over("cause", *DAMAGE)
    def test_a_damaged_checkpoint(self, cause):
        def make(**options):
            return ADAM(random_weights(BF16), state_dtype=INT8, **options)

        saved = through_a_file(train(make(lr=0.5), [9]).state_dict())
        DAMAGE[cause](saved)
        self.assert_refused_whole(make, saved, cause)

    @every_kind
    @over("saved_as", F32, INT8)
    @over("shape", (5, 3, 6, 4), (360,), (1, 3, 4, 6))
    def test_another_models_checkpoint(self, kind, saved_as, shape):
        other = random_weights(shapes=[(), (0,), (130,), shape])
        saved = train(kind(other, state_dtype=saved_as), [9]).state_dict()
        self.assert_refused_whole(lambda: kind(random_weights()), saved, "parameter 3 .*shape")

    @over("saved_by", ADAM, ADAGRAD, LION, SGD)
    @over("state_dtype", F32, INT8)
    def test_another_optimizers_checkpoint(self, saved_by, state_dtype):
        saved = train(saved_by(random_weights(), state_dtype=state_dtype), [9]).state_dict()
        for kind in (ADAMW, ADAGRAD, LION, LAMB, SGD):
            if kind.moments != saved_by.moments:
                self.assert_refused_whole(lambda k=kind: k(random_weights()), saved, "saved by")

    @over("name", "RMSprop", "Adamax", "Adadelta")
    def test_a_checkpoint_of_an_optimizer_that_hoststep_lacks(self, name):
        saved = train(getattr(torch.optim, name)(random_weights()), [9]).state_dict()
        for kind in (ADAM, ADAGRAD, LAMB, LION, SGD):
            self.assert_refused_whole(lambda k=kind: k(random_weights()), saved, "group 0")

    def test_a_refusal_leaves_the_last_step_to_roll_back(self):
        optimizer = train(ADAM(random_weights(), undo=True), [0])
        before = snapshot(optimizer)
        with refused(train(optimizer, [1]), "sizes"):
            optimizer.load_state_dict(ADAM([weight([1.0])]).state_dict())
        optimizer.rollback()
        assert snapshot(optimizer) == before


class TestRuleNames:
    def mixed(self, rule):
        first, *rest = random_weights()
        return ADAMW([{"params": rest, "rule": rule}, {"params": [first]}])

    def test_a_groups_rule_is_saved_as_text_and_stays_as_it_was_given(self):
        saved = through_a_file(train(self.mixed(hoststep.Lion), [0]).state_dict())
        assert [each.get("rule") for each in saved["param_groups"]] == ["Lion", None]
        for rule in (hoststep.Lion, "lion"):
            (resumed := self.mixed(rule)).load_state_dict(saved)
            assert resumed.param_groups[0]["rule"] == rule
        with refused(other := self.mixed("SGD"), "group 0: it was saved by Lion"):
            other.load_state_dict(saved)

    @over("name", "Lamb", "RAdam", "SparseAdam")
    def test_a_rule_with_the_same_state_is_refused(self, name):
        saved = train(ADAM(random_weights()), [0]).state_dict()
        with refused(other := getattr(hoststep, name)(random_weights()), "saved by Adam"):
            other.load_state_dict(saved)


class TestOurOwnAlwaysLoad:
    @over("stepped", False, True)
    def test_with_keys_that_other_optimizers_use(self, stepped):
        source = train(LION(random_weights()), range(stepped))
        own = {"caution": True, "eps": 0.1, "step": 7}
        source.param_groups[0].update(own)
        source.state[parameters(source)[2]]["exp_avg_sq"] = torch.ones(130)
        resumed = resume(source, LION)
        assert snapshot(resumed) == snapshot(source)
        assert own.items() <= resumed.param_groups[0].items()

    @over("before", F32, INT8)
    @over("after", F32, INT8)
    def test_after_a_deepcopy(self, before, after):
        source = train(LION(random_weights(), state_dtype=before, ema_decay=0.5), range(2))
        source.param_groups[0]["state_dtype"] = after
        twin = copy.deepcopy(source)
        twin.load_state_dict(twin.state_dict())
        assert bits(twin.ema_weights()) == bits(source.ema_weights())
        assert_same_moments(twin, source, after)
        twin.add_param_group({"params": [weight([1.0])]})
        assert twin.param_groups[1].keys() == twin.param_groups[0].keys()

    @pytest.mark.parametrize("copier", [through_a_file, copy.deepcopy])
    def test_from_before_the_first_step(self, copier):
        model = torch.nn.ParameterList(random_weights())
        options = {"state_dtype": INT8, "initial_accumulator_value": 0.5}
        get_state_dict(model, source := ADAGRAD(model.parameters(), **options))
        saved = copier(source.state_dict())
        assert {type(value) for value in last(saved).values()} == {torch.Tensor, int}
        (resumed := ADAGRAD(copies(parameters(source)), state_dtype=INT8)).load_state_dict(saved)
        assert snapshot(train(resumed, [0])) == snapshot(train(source, [0]))

    @over("count", 2**24 - 1, 2**24 + 1)
    def test_with_a_long_runs_count(self, count):
        saved = through_a_file((optimizer := train(ADAM(random_weights()), [0])).state_dict())
        last(saved)["step"] = count
        optimizer.load_state_dict(saved)
        assert last(resume(train(optimizer, [1, 2]), ADAM).state_dict())["step"].item() == count + 2

    def test_after_a_load_that_was_interrupted_anywhere(self):
        old, new = (train(ADAM([weight([1.0])]), range(n)).state_dict() for n in (1, 2))
        optimizer, left = ADAM([weight([1.0])]), 0

        def interrupt(frame, event, _):
            nonlocal left
            if frame.f_code.co_name.endswith(("state_dict", "_whole")):
                left -= 1
                if left == 0:
                    signal.raise_signal(signal.SIGINT)
                return interrupt
            return None

        tracer, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
        for lines in itertools.count(1):
            left = lines
            with torch.enable_grad(), contextlib.suppress(KeyboardInterrupt):
                sys.settrace(interrupt)
                optimizer.load_state_dict(old)
                optimizer.state_dict(portable=True)
            sys.settrace(tracer)
            optimizer.load_state_dict(new)
            assert bits(optimizer.state_dict()) == bits(new)
            if left > 0:
                break
        signal.signal(signal.SIGINT, handler)
        assert lines > 20


class TestOffload:
    @over("source", "a file", "a copy", "a running optimizer", "one that has just loaded")
    @over("state_dtype", F32, INT8)
    def test_a_checkpoint_that_the_caller_keeps_is_never_written(self, source, state_dtype):
        options = {"offload": True, "state_dtype": state_dtype, "ema_decay": 0.5}
        first = train(ADAM(random_weights(BF16), **options), range(2))
        if source == "one that has just loaded":
            first = resume(first, ADAM, **options)
        get = {"a file": through_a_file, "a copy": copy.deepcopy}.get(source, dict)
        saved, second = get(first.state_dict()), ADAM(copies(parameters(first)), **options)
        before = bits(saved)
        second.load_state_dict(saved)
        give_gradients(parameters(second), 2, absent=[2])  # Its average moves all the same.
        second.step()
        assert bits(saved) == before
        third = ADAM(copies(parameters(first)), **options)
        third.load_state_dict(saved)
        for optimizer in (first, third):
            give_gradients(parameters(optimizer), 2, absent=[2])
            optimizer.step()
            assert snapshot(optimizer) == snapshot(second)

    def test_a_checkpoint_that_the_caller_drops_is_never_copied(self):
        saved = through_a_file(train(ADAM(random_weights()), [0]).state_dict())
        optimizer, address = ADAM(random_weights(), offload=True), last(saved)["exp_avg"].data_ptr()
        optimizer.load_state_dict(saved)
        del saved
        assert last(train(optimizer, [1]).state_dict())["exp_avg"].data_ptr() == address


class TestTheAverage:
    @over("route", "in place", "set_state_dict")
    def test_it_starts_from_the_weights_that_training_starts_from(self, route):
        model = torch.nn.ParameterList([weight([100.0])])
        optimizer = hoststep.SGD(model.parameters(), lr=0.1, ema_decay=0.9)
        _, state = get_state_dict(model, optimizer)
        if route == "in place":
            model.load_state_dict({"0": torch.ones(1)})
        else:
            weights = {"0": torch.ones(1)}
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        assert_near(optimizer.ema_weights()[0], 1.0)
        model[0].grad = torch.ones(1)
        optimizer.step()
        assert_near(optimizer.ema_weights()[0], 0.99)

    @over("portable", False, True)
    def test_it_does_not_outlive_steps_that_torch_took(self, portable):
        param = weight([1.0], 1)
        ours, theirs = ADAM([param], ema_decay=0.5, ema_warmup=True), ADAM.in_torch([param])
        ours.step()
        theirs.load_state_dict(through_a_file(ours.state_dict(portable=portable)))
        before = bits(ours.ema_weights())
        ours.load_state_dict(through_a_file(theirs.state_dict()))
        assert bits(ours.ema_weights()) == before
        for _ in range(3):
            theirs.step()
        with pytest.warns(UserWarning, match="starts afresh"):
            ours.load_state_dict(through_a_file(theirs.state_dict()))
        assert_near(ours.ema_weights()[0], 0.6, 1e-5)
        assert ours.param_groups[0]["ema_step"] == 0


def test_negative_values_are_not_loaded_into_unsigned_codes():
    saved = through_a_file(train(ADAM(random_weights()), [0]).state_dict())
    last(saved)["exp_avg_sq"][0, 0, 0, 0] = -1
    with refused(narrow := ADAM(random_weights(), state_dtype=INT8), "exp_avg_sq.*negative"):
        narrow.load_state_dict(saved)


@over("name", *RECIPES)
def test_a_version_1_file_means_what_it_meant(name):
    kind, _, options = RECIPES[name]
    fixture = torch.load(FOLDER / f"{name}.pt", weights_only=True)
    optimizer = kind(copies(fixture["weights"]), **options)
    optimizer.load_state_dict(fixture["checkpoint"])
    assert bits(optimizer.state_dict()["state"]) == bits(fixture["checkpoint"]["state"])
    assert bits(optimizer.state_dict(portable=True)["state"]) == bits(fixture["portable"])
    assert bits(optimizer.master_weights()) == bits(fixture["masters"])
    for param, grad in zip(parameters(optimizer), fixture["next_gradients"], strict=True):
        param.grad = grad
    optimizer.step()
    # A later release may draw other noise, which moves a stochastic weight by one unit.
    tolerance = 2e-3 if options.get("rounding") == "stochastic" else 1e-6
    for actual, expected in zip(optimizer.master_weights(), fixture["next_masters"], strict=True):
        assert_near(actual, expected, tolerance)
