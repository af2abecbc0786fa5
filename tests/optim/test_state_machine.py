"""Seeded random lives of an optimizer, checked after every event against a plain float64 model."""

import copy
import math

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from hoststep._step import parameter
from tests.optim.catalogue import (
    BF16,
    F16,
    F32,
    INT8,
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


class Life(RuleBasedStateMachine):
    """Gradients keep their signs and stay away from zero, so every rule is well conditioned."""

    def __init__(self, kind, dtypes, options):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.dtypes = kind, dtypes
        self.options = {"undo": True, "skip_nonfinite": True, "max_grad_norm": LIMIT} | options
        self.narrow = "state_dtype" in options
        self.models, self.past, self.saved = [], None, None

    @property
    def params(self):
        return parameters(self.optimizer)

    def pick(self, index):
        index %= len(self.models)
        return self.params[index], self.models[index]

    def new_group(self, shapes, **options):
        dtype = self.dtypes[len(self.models) % len(self.dtypes)]
        params = [weight(torch.rand(shape) + 1, dtype=dtype) for shape in shapes]
        self.models += [Model(self.kind, param, **options) for param in params]
        return {"params": params, **options}

    @initialize(shapes=SHAPES)
    def build(self, shapes):
        self.optimizer = self.kind([self.new_group(shapes)], **self.options)

    @precondition(lambda self: len(self.models) < 6)
    @rule(shapes=SHAPES, maximize=st.booleans())
    def add_group(self, shapes, maximize):
        self.optimizer.add_param_group(self.new_group(shapes, lr=0.02, maximize=maximize))
        self.saved = None

    @rule(
        absent=st.sets(st.integers(0, 6), max_size=2),
        scale=st.sampled_from([1, 64]),
        count=st.integers(1, 3),
    )
    def step(self, absent, scale, count):
        for _ in range(count):
            for index, param in enumerate(self.params):
                grad = scale * (torch.rand(param.shape) + 0.5)
                param.grad = None if index in absent else grad.to(param.dtype)
            self.past = copy.deepcopy(self.models), snapshot(self.optimizer)
            self.optimizer.step(loss_scale=scale)
            pairs = zip(self.models, self.params, strict=True)
            grads = [(model, real64(p.grad) / scale) for model, p in pairs if p.grad is not None]
            norm = math.sqrt(sum(grad.square().sum() for _, grad in grads))
            for model, grad in grads:
                model.step(grad * min(1, LIMIT / (norm + 1e-6)))
            assert_near(self.optimizer.grad_norm, norm)
            assert not self.optimizer.step_skipped
            if self.narrow:
                self.adopt_rounded_moments()

    def adopt_rounded_moments(self):
        for index, model in enumerate(self.models):
            for name, moment in moments_of(self.optimizer, index).items():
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
            model.weight, model.moments, model.count = old.weight, old.moments, old.count
        assert snapshot(self.optimizer)[: len(before)] == before

    @rule(lr=st.sampled_from([0.0, 0.01, 0.05]), decay=st.sampled_from([0.0, 0.001]))
    def schedule(self, lr, decay):
        for options in (*self.optimizer.param_groups, *(model.options for model in self.models)):
            options.update(lr=lr, weight_decay=decay)

    @rule()
    def save(self):
        weights = [param.detach() for param in self.params]
        self.saved = through_a_file((weights, self.optimizer.state_dict()))
        self.saved_models = copy.deepcopy(self.models)

    @precondition(lambda self: self.saved)
    @rule(afresh=st.booleans())
    def load(self, afresh):
        weights, checkpoint = self.saved
        for param, saved in zip(self.params, weights, strict=True):
            param.data = saved.clone()
        if afresh:
            groups = [{"params": group["params"]} for group in self.optimizer.param_groups]
            self.optimizer = self.kind(groups, **self.options)
        self.optimizer.load_state_dict(checkpoint)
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
            self.optimizer.load_state_dict(self.optimizer.state_dict())  # Forms the blocks anew.
            self.past = None
            self.adopt_rounded_moments()

    @rule(index=INDEX)
    def move_state(self, index):
        state = self.optimizer.state.get(self.pick(index)[0], {})
        for key, old in state.items():
            if torch.is_tensor(old):
                state[key] = old.clone()
                old.fill_(77)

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
        masters = self.optimizer.master_weights()
        for index, (param, model) in enumerate(zip(self.params, self.models, strict=True)):
            assert_near(masters[index], model.weight, 1e-5)
            assert self.optimizer.state.get(param, {}).get("step", 0) == model.count
        decoded = self.optimizer.state_dict(portable=True)["state"]
        for index, model in enumerate(self.models):
            assert decoded.get(index, {}).keys() - {"step"} == model.moments.keys()
            for name, moment in model.moments.items():
                torch.testing.assert_close(real64(decoded[index][name]), moment, rtol=1e-5, atol=0)


@every_kind
@pytest.mark.parametrize(
    ("dtypes", "options"),
    [([F32, BF16, F16], {}), ([BF16], {"state_dtype": INT8})],
    ids=["mixed weights", "int8 state"],
)
def test_lives(kind, dtypes, options, monkeypatch):
    monkeypatch.setattr(parameter, "_WORTH_TRADING", 100)  # Both ways of keeping backups run.
    run_state_machine_as_test(
        lambda: Life(kind, dtypes, options),
        settings=settings(max_examples=8, stateful_step_count=30),
    )
