"""Inside `step_in_backward()`, nothing silently meets a weight that has been updated too soon."""

import contextlib
import copy
import types
import warnings

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import hoststep
from hoststep import SGD
from hoststep._step import in_backward
from tests.offload.loops import ones, push
from tests.offload.support import BUCKET, offloaded, on_host, outcome, resident
from tests.offload.test_step_in_backward import _small_batches, chain, peek, setting  # noqa: F401
from tests.optim.catalogue import PUBLIC


def on_cpu(a, w, b):
    with save_on_cpu():
        return a * w.detach()[:1] * w[:1] * b


class Stashing(torch.autograd.Function):
    """Keeps a tensor on its context, where autograd does not check it."""

    @staticmethod
    def forward(context, hidden, box):
        context.box = box
        return hidden * box[0][:1]

    @staticmethod
    def backward(context, grad):
        return grad * context.box[0].data[:1], None


def frozen_for_a_while(a, w, b):
    hidden = (a * w.requires_grad_(False)).mean()
    return hidden * w.requires_grad_(True)[:1] * b


ALIASES = {
    ".data": lambda a, w, b: a * w.data[:1] * w[:1] * b,
    "detach()": lambda a, w, b: a * w.detach()[:1] * w[:1] * b,
    "save_on_cpu": on_cpu,
    "a stashed alias": lambda a, w, b: Stashing.apply(a, [w.data]) * w[:1] * b,
}
READS = {
    "a recomputed detach()": lambda a, w, b: (
        checkpoint(lambda x: x * w.detach()[:1], a, use_reentrant=False) * w[:1] * b
    ),
    "the same, reentrant": lambda a, w, b: (
        checkpoint(lambda x: x * w.detach()[:1], a, use_reentrant=True) * w[:1] * b
    ),
    "a stashed weight": lambda a, w, b: Stashing.apply(a, [w]) * w[:1] * b,
    "frozen for a while": frozen_for_a_while,
}


@pytest.mark.filterwarnings("ignore:step_in_backward.. updated most")
@pytest.mark.parametrize("loss", ALIASES)
def test_a_weight_waits_while_another_tensor_has_its_memory(loss, setting):  # noqa: F811
    build, place = setting
    a, w, b = params = ones(place, 1, BUCKET, 1)
    with build(SGD, params, place, lr=0.5).step_in_backward():
        ALIASES[loss](a, w, b).sum().backward()
    assert [on_host(param)[0].item() for param in params] == [0.5] * 3


@pytest.mark.parametrize("loss", READS)
def test_a_later_read_of_the_weight_itself_raises(loss, setting):  # noqa: F811
    build, place = setting
    a, w, b = params = ones(place, 1, BUCKET, 1)
    optimizer = build(SGD, params, place, lr=0.5, undo=True)
    message = "(?s)(would meet the new values|modified by an inplace).*taken back"
    with pytest.raises(RuntimeError, match=message), optimizer.step_in_backward():
        READS[loss](a, w, b).sum().backward()
    assert all(type(param) is torch.Tensor and on_host(param).eq(1).all() for param in params)


LOOKS = {
    "a second forward": lambda model: model[-1](torch.ones(BUCKET)),
    "a norm for the log": lambda model: model[-1].weight.norm(),
    "a write": lambda model: model[-1].weight.data.clamp_(-0.01, 0.01),
    "state_dict": lambda model: model.state_dict(),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("build", [resident, offloaded])
@pytest.mark.parametrize("look", LOOKS)
def test_values_are_hidden_until_the_block_ends_and_sizes_are_not(look, build):
    model = nn.Sequential(nn.Linear(1, BUCKET), nn.Linear(BUCKET, 1))
    optimizer, weight = build(SGD, model.parameters(), "cpu"), model[-1].weight
    with optimizer.step_in_backward():
        model(torch.ones(1)).backward()
        assert isinstance(weight, nn.Parameter) and weight.requires_grad
        assert (weight.shape, weight.numel(), weight.dtype) == ((1, BUCKET), BUCKET, torch.float32)
        with pytest.raises(RuntimeError, match="would meet the new values"):
            LOOKS[look](model)
    assert type(weight) is nn.Parameter
    LOOKS[look](model)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:step_in_backward.. updated most")
def test_compiled_autograd_may_look_at_a_hidden_weights_layout():
    from torch._dynamo import compiled_autograd

    def train(block):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, BUCKET), nn.Tanh(), nn.Linear(BUCKET, BUCKET))
        optimizer, loss = SGD(model.parameters(), lr=0.1), model(torch.ones(8)).sum()
        enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable
        with block(optimizer), enable(torch.compile(backend="eager")):
            loss.backward()
        optimizer.step()  # After the block, no gradient is left for it.
        return outcome(optimizer)

    assert train(SGD.step_in_backward) == train(contextlib.nullcontext)


def set_lr(optimizer):
    optimizer.param_groups[0]["lr"] = 0.0


CHANGES = {
    "zero_grad": (lambda o: o.zero_grad(), "dropped or replaced"),
    "zero_grad in place": (lambda o: o.zero_grad(set_to_none=False), "already used"),
    "lr": (set_lr, "lr.* was changed"),
    "lr in place": (lambda o: o.param_groups[0]["lr"].zero_(), "lr.* was changed"),
    "betas in place": (lambda o: o.param_groups[0]["betas"].reverse(), "betas.* was changed"),
    "a weight leaves": (lambda o: o.param_groups[0]["params"].pop(), "params.* was changed"),
    "a group leaves": (lambda o: o.param_groups.pop(), "param groups was changed"),
    "state is cleared": (lambda o: o.state.clear(), "optimizer.state inside"),
    "state is replaced": (lambda o: setattr(o, "state", {}), "state was changed"),
}


@pytest.mark.parametrize("build", [resident, offloaded])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_backward_raises(change, build):
    params, (make, message) = ones("cpu", BUCKET, BUCKET, 1), CHANGES[change]
    optimizer = build(hoststep.Adam, params, "cpu", lr=torch.tensor(0.1), undo=True)
    optimizer.param_groups[0]["betas"] = [0.9, 0.99]
    with pytest.raises(RuntimeError, match=message), optimizer.step_in_backward():
        chain(params).backward()
        make(optimizer)
    assert all(param.eq(1).all() for param in params) and not optimizer.state


@pytest.mark.parametrize("build", [resident, offloaded])
def test_a_new_rate_before_backward_raises_before_any_update(build):
    params = ones("cpu", BUCKET, BUCKET)
    optimizer = build(SGD, params, "cpu", lr=0.1)
    with pytest.raises(RuntimeError, match=r"lr.* was changed.*block.$"):  # noqa: SIM117
        with optimizer.step_in_backward():
            set_lr(optimizer)
            push(params, [1, 1])
    assert all(param.eq(1).all() for param in params)


def test_zero_grad_before_backward_drops_what_was_accumulated(setting):  # noqa: F811
    build, place = setting
    params = ones(place, BUCKET, BUCKET)
    optimizer = build(SGD, params, place, lr=0.5)
    push(params, [100, 100])
    with optimizer.step_in_backward():
        optimizer.zero_grad()
        push(params, [1, 1])
    assert all(on_host(param).eq(0.5).all() for param in params)


def test_holding_most_weights_back_gives_a_warning():
    model = nn.ParameterList(torch.ones(in_backward.BATCH_ELEMENTS) for _ in range(3))
    optimizer, kept = SGD(model.parameters(), lr=1.0), model.state_dict()
    with pytest.warns(RuntimeWarning, match="state_dict"), optimizer.step_in_backward():
        push(model, [1] * 3)
    assert all(value.eq(0).all() for value in kept.values())
    del kept
    with warnings.catch_warnings(), optimizer.step_in_backward():
        warnings.simplefilter("error")
        push(model, [1] * 3)


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor", "Muon"])
def test_a_step_keeps_no_alias_that_would_hold_the_next_one_back(name):
    params = [nn.Parameter(torch.ones(16, BUCKET // 16)) for _ in range(3)]
    optimizer = PUBLIC[name](params, undo=True, ema_decay=0.5)
    for _ in range(2):
        before = list(map(peek, params))
        with optimizer.step_in_backward():
            push(params, [1] * 3)
            assert all(peek(param) != old for param, old in zip(params, before, strict=True))


def test_an_error_on_another_thread_ends_the_step(place):
    params = ones(place, *[BUCKET] * 4)
    optimizer = offloaded(SGD, params, place, momentum=0.5, undo=True)
    with optimizer.step_in_backward():
        chain(params).backward()
    optimizer.state[params[1]]["momentum_buffer"] = torch.zeros(3)
    before = outcome(optimizer)
    with pytest.raises(ValueError, match="parameter 1"), optimizer.step_in_backward():
        chain(params).backward()
    assert outcome(optimizer) == before


def test_a_rule_that_needs_every_gradient_cannot_hide_behind_a_lazy_weight():
    @hoststep.optimizer()
    def Normalised(weight, grad, state, *, lr=0.1):
        return weight - lr * grad / hoststep.total(grad.square()).sqrt()

    model = nn.LazyLinear(1)
    with pytest.raises(RuntimeError, match="every gradient"):  # noqa: SIM117
        with Normalised(model.parameters()).step_in_backward():
            model(torch.ones(1)).backward()


def test_a_pinned_shards_gradient_is_not_read_before_its_copy_has_ended(monkeypatch):
    from hoststep._placement import shards
    from hoststep._placement.offload.hooks import finished_gradient

    local, mesh = torch.zeros(3), types.SimpleNamespace(device_type="cuda")
    shard = types.SimpleNamespace(_local_tensor=local, device_mesh=mesh, placements=())
    stream = types.SimpleNamespace(synchronize=lambda: local.fill_(7))
    monkeypatch.setattr(shards, "is_sharded", lambda tensor: tensor is shard)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    for pinned in (False, True):
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _, pinned=pinned: pinned)
        assert finished_gradient(shard, shard).tolist() == [7 * pinned] * 3


def test_a_subclass_whose_own_step_would_be_left_out_is_refused():
    class Clamping(hoststep.SGD):
        def step(self):
            super().step()
            param.data.clamp_(min=0.75)

    class Aware(Clamping):
        @contextlib.contextmanager
        def step_in_backward(self):
            with super().step_in_backward():
                yield
            param.data.clamp_(min=0.75)

    param = torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="Clamping's own"), Clamping([param]).step_in_backward():
        param.sum().backward()
    with Aware([param], lr=0.5).step_in_backward():
        param.sum().backward()
    assert param.item() == 0.75
