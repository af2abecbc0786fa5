"""Seeded random lives of an optimizer, checked after every event against a plain float64 model."""

import copy
import math

import numpy
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from hoststep._step import slot
from tests.optim.catalogue import (
    BF16,
    F16,
    F32,
    F64,
    INT8,
    KINDS,
    assert_near,
    every_kind,
    moments_of,
    parameters,
    refused,
    snapshot,
    through_a_file,
    weight,
)
from tests.optim.formulas import Model, real64

SHAPES = st.lists(st.sampled_from([(3, 5), (), (0,), (130,), (9, 31)]), min_size=1, max_size=2)
INDEX = st.integers(0, 20)
LIMIT = 12.0
NOTE = "summary"
"""A state key of the user's own."""


class Averaged(Model):
    """A weight with its average, which begins at the weight's first step under `ema_decay`,
    and ends at a step without it.
    """

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.average, self.averaged_steps = None, 0

    def step(self, grad):
        if self.options["ema_decay"] is None:
            self.average = None
        elif self.average is None:
            self.average = self.weight
        super().step(grad).move_average()

    def move_average(self):
        decay, t = self.options["ema_decay"], self.averaged_steps + 1
        if decay is not None and self.average is not None:
            decay = min(decay, (1 + t) / (10 + t)) if self.options.get("ema_warmup") else decay
            self.average = decay * self.average + (1 - decay) * self.weight


def moments_in(state):
    return {
        key: value
        for key, value in state.items()
        if key not in ("step", NOTE) and not key.startswith("weight_ema")
    }


class Life(RuleBasedStateMachine):
    """Gradients keep their signs and stay away from zero, so every rule is well conditioned."""

    def __init__(self, kind, dtypes, options):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.dtypes = kind, dtypes
        self.options = {"undo": True, "skip_nonfinite": True, "max_grad_norm": LIMIT} | options
        self.options = {"state_dtype": F32, "ema_decay": 0.5} | self.options
        self.models, self.past, self.saved = [], None, None

    @property
    def params(self):
        return parameters(self.optimizer)

    @property
    def narrow(self):
        return self.options["state_dtype"] is not F32

    def pick(self, index):
        index %= len(self.models)
        return self.params[index], self.models[index]

    def new_group(self, shapes, other=None, **options):
        """With `other`, it follows that kind's rule."""
        options |= {"rule": other.ours, **other.extra} if other else {}
        dtype = self.dtypes[len(self.models) % len(self.dtypes)]
        params = [weight(torch.rand(shape) + 1, dtype=dtype) for shape in shapes]
        self.models += [Averaged(other or self.kind, p, ema_decay=0.5, **options) for p in params]
        return {"params": params, **options}

    @initialize(shapes=SHAPES, warms_up=st.booleans())
    def build(self, shapes, warms_up):
        self.optimizer = self.kind([self.new_group(shapes, ema_warmup=warms_up)], **self.options)

    @precondition(lambda self: len(self.models) < 6)
    @rule(shapes=SHAPES, maximize=st.booleans(), other=st.sampled_from([None, *KINDS]))
    def add_group(self, shapes, maximize, other):
        group = self.new_group(shapes, other, lr=0.02, maximize=maximize)
        self.optimizer.add_param_group(group | {"state_dtype": self.options["state_dtype"]})
        self.saved = None

    @rule(
        absent=st.sets(st.integers(0, 6), max_size=2),
        scale=st.sampled_from([1, 64]),
        count=st.integers(1, 3),
        in_backward=st.booleans(),
    )
    def step(self, absent, scale, count, in_backward=False):
        for _ in range(count):
            for index, param in enumerate(self.params):
                grad = scale * (torch.rand(param.shape) + 0.5)
                param.grad = None if index in absent else grad.to(param.dtype)
            self.step_both(self.models, scale, in_backward)

    def step_in_backward(self, scale):
        """Backward makes the gradients that the weights now have."""
        pairs = [(param, param.grad) for param in self.params if param.grad is not None]
        self.optimizer.zero_grad()
        with self.optimizer.step_in_backward(loss_scale=scale):
            if pairs:
                torch.autograd.backward(*zip(*pairs, strict=True))

    def step_both(self, models, scale=1, in_backward=False):
        self.past = copy.deepcopy(self.models), snapshot(self.optimizer)
        pairs = list(zip(models, self.params, strict=True))
        grads = [
            (model, real64(p.grad.clone()) / scale) for model, p in pairs if p.grad is not None
        ]
        idle = {model for model, p in pairs if p.grad is None}
        # For the block to clip, the gradients must wait on the host.
        if in_backward and all(group["offload"] for group in self.optimizer.param_groups):
            self.step_in_backward(scale)
        else:
            self.optimizer.step(loss_scale=scale)
        norm = math.sqrt(sum(grad.square().sum() for _, grad in grads))
        for model, grad in grads:
            model.step(grad * min(1, LIMIT / (norm + 1e-6)))
        for model in self.models:
            if model in idle:
                model.move_average()
            model.averaged_steps += model.options["ema_decay"] is not None
        assert_near(self.optimizer.grad_norm, norm)
        assert not self.optimizer.step_skipped
        if self.narrow:
            self.adopt_rounded_moments()

    def step_all(self):
        self.step(absent=(), scale=1, count=1)

    def load_its_own(self):
        self.optimizer.load_state_dict(through_a_file(self.optimizer.state_dict()))
        self.past = None
        if self.narrow:
            self.adopt_rounded_moments()

    def adopt_rounded_moments(self, optimizer=None):
        for index, model in enumerate(self.models):
            for name, moment in moments_in(moments_of(optimizer or self.optimizer, index)).items():
                exact, model.moments[name] = model.moments[name], real64(moment)
                if exact.numel():
                    assert (moment - exact).abs().max() <= exact.abs().max() / 32

    @rule(index=INDEX)
    def overflow(self, index):
        param, _ = self.pick(index)
        if param.numel():
            param.grad = torch.full_like(param, math.inf)
            self.past = copy.deepcopy(self.models), snapshot(self.optimizer)
            self.optimizer.step()
            assert self.optimizer.step_skipped and snapshot(self.optimizer) == self.past[1]

    @rule()
    def roll_back(self):
        if self.past is None:
            with refused(self.optimizer, "no step to roll back"):
                self.optimizer.rollback()
            return
        self.optimizer.zero_grad()
        self.optimizer.rollback()
        (models, before), self.past = self.past, None
        for model, old in zip(self.models, models, strict=False):
            vars(model).update(vars(old), options=model.options)
        assert snapshot(self.optimizer)[: len(before)] == before

    @rule(
        lr=st.sampled_from([0.0, 0.01, 0.05, -0.001, numpy.array(0.02)]),
        decay=st.sampled_from([0.0, 0.001, -0.0001]),
    )
    def schedule(self, lr, decay):
        for group in self.optimizer.param_groups:
            group.update(lr=lr, weight_decay=decay)
        for model in self.models:
            model.options.update(lr=float(lr), weight_decay=decay)

    @rule(index=INDEX, decay=st.sampled_from([None, 0.0, 0.9, 1.0]))
    def change_the_averages_decay(self, index, decay):
        """The first group keeps an average, so that there is always one to read."""
        groups = self.optimizer.param_groups
        group = groups[index % len(groups)]
        if decay is not None or group is not groups[0]:
            group["ema_decay"] = decay
            for param, model in zip(self.params, self.models, strict=True):
                if any(param is member for member in group["params"]):
                    model.options["ema_decay"] = decay

    @rule(cast=st.booleans())
    def apply_the_average(self, cast):
        before, module = snapshot(self.optimizer), torch.nn.ParameterList(self.params)
        averages = self.optimizer.ema_weights()
        with self.optimizer.ema_applied(module):
            for param, average in zip(self.params, averages, strict=True):
                assert_near(param, average, 2**-8 if param.dtype is not F32 else 0)
            if cast:
                module.double()
        assert snapshot(self.optimizer) == before

    @rule(offloaded=st.sampled_from([(), (0,), (1, 2), range(6)]))
    def switch_offload(self, offloaded):
        for index, group in enumerate(self.optimizer.param_groups):
            group["offload"] = index in offloaded

    @rule()
    def save(self):
        weights = [param.detach() for param in self.params]
        self.saved = through_a_file((weights, self.optimizer.state_dict()))
        self.saved_models = copy.deepcopy(self.models)

    @precondition(lambda self: self.saved)
    @rule(afresh=st.booleans(), inferring=st.booleans(), spell=st.sampled_from([int, str]))
    def load(self, afresh, inferring, spell):
        weights, checkpoint = self.saved
        states = {spell(key): state for key, state in checkpoint["state"].items()}
        for param, saved in zip(self.params, weights, strict=True):
            param.data = saved.clone()
        if afresh:
            groups = [
                {key: group[key] for key in ("params", "rule") if key in group}
                for group in self.optimizer.param_groups
            ]
            self.optimizer = self.kind(groups, **self.options)
        with torch.inference_mode(inferring):
            self.optimizer.load_state_dict(checkpoint | {"state": states})
        self.models, self.past = copy.deepcopy(self.saved_models), None
        if self.narrow:
            self.adopt_rounded_moments()

    @rule()
    def become_a_copy(self):
        self.optimizer, self.past = copy.deepcopy(self.optimizer), None

    @rule(index=INDEX, transpose=st.booleans())
    def move_weight(self, index, transpose):
        param, _ = self.pick(index)
        old = param.data
        param.data = old.t().contiguous().t().clone() if transpose else old.contiguous().clone()
        old.fill_(math.nan)
        if self.narrow:
            self.load_its_own()  # Forms the blocks anew.

    @rule(index=INDEX)
    def move_state(self, index):
        state = self.optimizer.state.get(self.pick(index)[0], {})
        for key, old in state.items():
            if torch.is_tensor(old):
                state[key] = old.clone()
                old.fill_(77)

    def step_after_a_change(self):
        """The step converts state as a load would, so a load shows the model how it is rounded."""
        if self.narrow:
            twin = copy.deepcopy(self.optimizer)
            twin.load_state_dict(self.optimizer.state_dict())
            self.adopt_rounded_moments(twin)
        self.step_all()
        self.load_its_own()

    @rule(index=INDEX, dtype=st.sampled_from([BF16, F64]))
    def cast_moments(self, index, dtype):
        param, model = self.pick(index)
        decoded = moments_of(self.optimizer, index % len(self.models))
        for name in model.moments:
            self.optimizer.state[param][name] = cast = decoded[name].to(dtype)
            model.moments[name] = real64(cast).clone()
        self.step_after_a_change()

    @rule(name=st.sampled_from(["int8", "torch.int8", F32]))
    def change_state_dtype(self, name):
        self.options["state_dtype"] = name
        for group in self.optimizer.param_groups:
            group["state_dtype"] = name
        self.step_after_a_change()

    @rule(index=INDEX, grow=st.booleans())
    def resize(self, index, grow):
        """The user knows of the moments, and not of the residual."""

        def change(tensor, value):
            return torch.cat([tensor, torch.full_like(tensor[:1], value)]) if grow else tensor[1:]

        old, model = self.pick(index)
        if not (old.dim() and len(old)):
            return
        decoded = moments_of(self.optimizer, index % len(self.models))
        new = weight(change(old.detach(), 1.5), dtype=old.dtype)
        for group in self.optimizer.param_groups:
            group["params"] = [new if param is old else param for param in group["params"]]
        state = self.optimizer.state[new] = self.optimizer.state.pop(old, {})
        for name, moment in model.moments.items():
            state[name], model.moments[name] = change(decoded[name], 0), change(moment, 0)
        model.weight, model.average, self.saved = real64(new).clone(), None, None
        self.step_after_a_change()

    @rule(index=INDEX)
    def drop_state(self, index):
        param, model = self.pick(index)
        self.optimizer.state.pop(param, None)
        model.weight, model.moments, model.count = real64(param).clone(), {}, 0
        model.average = None
        self.step_all()

    @rule(index=INDEX)
    def keep_a_note(self, index):
        param, _ = self.pick(index)
        self.optimizer.state[param][NOTE] = torch.tensor([1.001], dtype=F64)
        self.step_after_a_change()
        assert self.optimizer.state[param][NOTE].item() == 1.001

    @rule()
    def load_through_torch(self):
        """It casts state to the weights' dtype, which loses nothing in fp32."""
        if all(param.dtype is F32 for param in self.params):
            saved = through_a_file(self.optimizer.state_dict())
            torch.optim.Optimizer.load_state_dict(self.optimizer, saved)
            self.step_after_a_change()

    @rule(index=INDEX)
    def step_with_no_storage(self, index):
        param, model = self.pick(index)
        if model.count:  # A first gradient of zero is ill conditioned.
            self.optimizer.zero_grad()
            param.sgn().sum().backward()
            self.step_both(self.models)

    @precondition(lambda self: not self.narrow)
    @rule()
    def step_one_twice(self):
        params = self.optimizer.param_groups[-1]["params"]
        params.append(params[-1])
        for param in self.params:
            param.grad = torch.ones_like(param)
        self.step_both([*self.models, self.models[-1]])
        params.pop()
        self.past = self.past[0], self.past[1][:-1]

    @rule(index=INDEX, fault=st.sampled_from(["gradient", "option", "scale", "checkpoint"]))
    def bad_call(self, index, fault):
        param, group = self.pick(index)[0], self.optimizer.param_groups[-1]
        lr, param.grad = group["lr"], torch.ones_like(param)
        with refused(self.optimizer, "shape|Invalid|version"):
            if fault == "gradient":
                param.grad.data = torch.ones(2, 2, dtype=param.dtype)
            elif fault == "option":
                group["lr"] = math.nan
            elif fault == "checkpoint":
                checkpoint = self.optimizer.state_dict()
                checkpoint["param_groups"][-1]["hoststep_format"] = 2
                self.optimizer.load_state_dict(checkpoint)
            self.optimizer.step(loss_scale=fault != "scale")
        group["lr"], param.grad = lr, None

    @invariant()
    def agrees_with_the_model(self):
        masters, averages = self.optimizer.master_weights(), self.optimizer.ema_weights()
        for index, (param, model) in enumerate(zip(self.params, self.models, strict=True)):
            assert_near(masters[index], model.weight, 1e-5)
            average = model.weight if model.average is None else model.average
            assert_near(averages[index], average, 1e-5)
            assert self.optimizer.state.get(param, {}).get("step", 0) == model.count
        decoded = self.optimizer.state_dict(portable=True)["state"]
        for index, model in enumerate(self.models):
            assert moments_in(decoded.get(index, {})).keys() == model.moments.keys()
            for name, moment in model.moments.items():
                torch.testing.assert_close(real64(decoded[index][name]), moment, rtol=1e-5, atol=0)


@every_kind
@pytest.mark.parametrize(
    ("dtypes", "options"),
    [([F32, BF16, F16], {}), ([BF16], {"state_dtype": INT8})],
    ids=["mixed weights", "int8 state"],
)
def test_lives(kind, dtypes, options, monkeypatch):
    monkeypatch.setattr(slot, "_WORTH_TRADING", 100)  # Both ways of keeping backups run.
    run_state_machine_as_test(
        lambda: Life(kind, dtypes, options),
        # Shrinking a life takes minutes, and the unshrunk one is short enough to read.
        settings=settings(max_examples=8, stateful_step_count=30, phases=[Phase.generate]),
    )
