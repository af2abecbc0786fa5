"""FSDP2 keeps weights gathered after a forward. The average and a rollback must reach them."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import hoststep
from hoststep._step import in_backward
from tests.engines.training import (
    BF16,
    assert_close,
    assert_equal,
    loss_on,
    make_model,
    mesh,
    shard,
    snapshot,
    train,
    whole,
)


def _halved():
    """One step has taken its weight from 1 to 0.5."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    fully_shard(model, mesh=mesh())
    optimizer = hoststep.SGD(model.parameters(), lr=0.5, ema_decay=0.5, undo=True)
    (model(torch.ones(1)).square() / 2).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


@torch.no_grad()
def _evaluate(model):
    return model(torch.ones(1)).item()


def _the_case(with_model, prefetch):
    model, optimizer = _halved()
    bystander, _ = _halved()
    assert _evaluate(model) == _evaluate(bystander) == 0.5
    if prefetch:
        model.reshard()
        model.unshard(async_op=True)
    with optimizer.ema_applied(model if with_model else None):
        assert _evaluate(model) == 0.75
    assert type(bystander.weight) is nn.Parameter  # It is still gathered.
    assert _evaluate(model) == 0.5
    optimizer.rollback()
    assert _evaluate(model) == 1


@pytest.mark.parametrize("size", [1, 2])
def test_a_forward_sees_the_average_then_the_weights_then_the_rollback(ranks, size):
    for with_model, prefetch in [(True, False), (False, False), (False, True)]:
        ranks.run(size, _the_case, with_model, prefetch)


def _teacher(model, optimizer):
    student = loss_on(model, 2, dist.get_rank())
    with optimizer.ema_applied(model), torch.no_grad():
        loss_on(model, 7, 0)
    student.backward()
    optimizer.step()
    optimizer.zero_grad()


def _cast(model, optimizer):
    with optimizer.ema_applied(model), torch.no_grad():
        loss_on(model, 7, 0)
        model.half()
    train(model, optimizer, [2])


def _training_goes_on(interlude, options):
    def started():
        model = shard(make_model(), **options)
        optimizer = hoststep.AdamW(model.parameters(), lr=0.1, ema_decay=0.5)
        train(model, optimizer, range(2))
        return model, optimizer

    (model, optimizer), undisturbed = started(), started()
    interlude(model, optimizer)
    train(model, optimizer, [3])
    train(*undisturbed, [2, 3])
    assert_equal(snapshot(optimizer), snapshot(undisturbed[1]))
    if "mp_policy" not in options:
        plain = make_model()
        for param, average in zip(plain.parameters(), optimizer.ema_weights(), strict=True):
            param.data = whole(average)
        with optimizer.ema_applied(), torch.no_grad():
            assert_close(loss_on(model, 9, 0), loss_on(plain, 9, 0))


@pytest.mark.parametrize("interlude", [_teacher, _cast])
def test_training_goes_on_as_if_the_average_had_not_been_applied(ranks, interlude):
    mixed = {"mp_policy": MixedPrecisionPolicy(BF16)}
    for options in ({}, {"reshard_after_forward": False}, mixed):
        ranks.run(2, _training_goes_on, interlude, options)


def _idle_shards(options):
    model = shard(make_model(BF16))
    optimizer = hoststep.AdamW(model.parameters(), lr=0.1, ema_decay=0.5, undo=True, **options)
    train(model, optimizer, [0])
    before = snapshot(optimizer)
    pairs = zip(optimizer.ema_weights(), optimizer.master_weights(), strict=True)
    expected = [((whole(average) + whole(master)) / 2) for average, master in pairs]
    optimizer.step()
    assert_close(list(map(whole, optimizer.ema_weights())), expected)
    with optimizer.ema_applied(model):
        assert_equal(list(map(whole, model.parameters())), [e.to(BF16) for e in expected])
    optimizer.rollback()
    assert_equal(snapshot(optimizer), before)


@pytest.mark.parametrize("options", [{}, {"offload": True}], ids=str)
def test_the_averages_of_shards_with_no_gradient_move_on(ranks, options):
    ranks.run(2, _idle_shards, options)


class _Detaching(nn.Linear):
    def forward(self, x, detached=False):
        return x @ (self.weight.detach() if detached else self.weight)


class _Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.unit = _Detaching(4, 4, bias=False), _Detaching(4, 4, bias=False)

    def forward(self, x, differentiated):
        x = self.first(x)
        with torch.set_grad_enabled(differentiated):
            earlier = self.unit(x, detached=True)
        return self.unit(x + earlier).square().sum()


def _twice(differentiated, in_block):
    torch.manual_seed(0)
    model = _Twice()
    for unit in (model.first, model.unit, model):
        fully_shard(unit, mesh=mesh())
    optimizer = hoststep.SGD(model.parameters(), lr=0.5)
    loss = model(torch.ones(2, 4), differentiated)
    if in_block:
        with mock.patch.object(in_backward, "BATCH_ELEMENTS", 1), optimizer.step_in_backward():
            loss.backward()
    else:
        loss.backward()
        optimizer.step()
    return torch.cat([whole(param) for param in model.parameters()])


def _a_unit_is_called_twice():
    assert torch.equal(_twice(False, in_block=True), _twice(False, in_block=False))
    # One weight alone waits for the next gradient, so backward still finds its old values.
    assert torch.equal(_twice(True, in_block=True), _twice(True, in_block=False))
    model = nn.Sequential(_Twice(), _Detaching(4, 4, bias=False))
    for unit in (model[0].first, model[0].unit, model[1]):
        fully_shard(unit, mesh=mesh())
    optimizer = hoststep.SGD(model.parameters(), lr=0.5)
    x = model[0].unit(model[0].first(torch.ones(2, 4)), detached=True)
    loss = model[1](model[0].unit(x)).sum()
    with (
        mock.patch.object(in_backward, "BATCH_ELEMENTS", 1),
        pytest.raises(RuntimeError, match="unit was called more than once"),
        optimizer.step_in_backward(),
    ):
        loss.backward()


@pytest.mark.parametrize("size", [1, 2])
def test_a_step_in_backward_never_gathers_weights_that_it_has_updated(ranks, size):
    ranks.run(size, _a_unit_is_called_twice)
