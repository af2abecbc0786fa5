"""Offload for some of an optimizer's weights, and for shards, gives the bits of no offload."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from hoststep import SGD, AdamW, Lamb
from hoststep._placement.offload import buckets
from hoststep._placement.offload.released import ReleasedGradient
from hoststep._step import in_backward
from tests.distributed.ranks import launch
from tests.offload import strict
from tests.offload.loops import ones, push
from tests.offload.support import BUCKET, on_host, outcome
from tests.offload.test_step_in_backward import peek

PLACEMENTS = [
    {"offload": False, "release_grads": False},
    {"offload": True, "release_grads": False},
    {"offload": True, "release_grads": True},
]


def wander(seed, place, placements, empty=True):
    """Groups change their placement at any point of a loop. Without `placements`, they do not."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [(30, 600), (40, 0 if empty else 1), (50, 200), (7,)]
    params = [[torch.randn(n).to(place).requires_grad_() for n in own] for own in sizes]
    clips = seed % 2 == 1
    groups = [{"params": own, **(placements[-1] if placements else {})} for own in params]
    optimizer = AdamW(groups, lr=0.1, max_grad_norm=1.0 if clips else None)
    budgeted = placements is PLACEMENTS and seed % 3 == 0

    def change():
        index, pick, budget = chance.randrange(1, 4), chance.random(), chance.randrange(6000)
        if placements:
            optimizer.param_groups[index].update(placements[int(pick * len(placements))])
        for group in optimizer.param_groups if budgeted else ():
            group["device_budget"] = budget

    def backward():
        used = [p for own in params for p in own if chance.random() < 0.8] or params[0]
        torch.autograd.backward(used, [torch.randn(p.shape).to(place) for p in used])

    for _ in range(8):
        change()
        if chance.random() < 0.5:
            backward()
            change()
        if chance.random() < 0.4 and placements:
            with optimizer.step_in_backward():
                backward()
        else:
            backward()
            optimizer.step()
            optimizer.zero_grad()
        yield outcome(optimizer)


@pytest.mark.parametrize("seed", range(12))
def test_placements_that_change_give_the_plain_result(seed, monkeypatch):
    monkeypatch.setattr(in_backward, "BATCH_ELEMENTS", 50)
    assert list(wander(seed, "cpu", PLACEMENTS)) == list(wander(seed, "cpu", None))


@pytest.mark.usefixtures("_all_pinned")
@pytest.mark.parametrize(("seed", "schedule"), [(0, "late"), (1, "late"), (2, "download"), (4, 1)])
def test_released_and_kept_gradients_in_one_bucket_on_the_stand_in(seed, schedule, monkeypatch):
    monkeypatch.setattr(in_backward, "BATCH_ELEMENTS", 50)
    with strict.Machine(schedule):
        found = list(wander(seed, strict.PLACE, PLACEMENTS[1:], empty=False))
    assert found == list(wander(seed, "cpu", None, empty=False))


def test_weights_that_leave_free_their_buffers_and_no_gradient_is_lost():
    params = ones("cpu", BUCKET, BUCKET)
    groups = [{"params": [param]} for param in params]
    optimizer = SGD(groups, lr=1.0, offload=True, release_grads=True)
    push(params, [2, 3])
    mirrors = optimizer._stepper.offload._buffers.mirrors.values()
    buffers = [StorageWeakRef(m.grad.tensor.untyped_storage()) for m in mirrors]
    del mirrors
    optimizer.param_groups[0].update(offload=False, release_grads=False)
    optimizer.step()
    assert all(buffer.expired() for buffer in buffers)
    assert [type(param.grad) for param in params] == [torch.Tensor, ReleasedGradient]
    assert [on_host(param)[0].item() for param in params] == [-1, -2]


def _on_shards(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    buckets.BUCKET_ELEMENTS, in_backward.BATCH_ELEMENTS = BUCKET, 1
    mesh = init_device_mesh("cpu", (2,))

    def build(by_fsdp):
        torch.manual_seed(0)
        if not by_fsdp:
            model = nn.Sequential(nn.Linear(30, 20), nn.Tanh(), nn.Linear(20, 2))
            return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        # The first weight's shards span buckets and are uneven. One of the last's is empty.
        model = nn.Sequential(nn.Linear(30, 21), nn.Tanh(), nn.Linear(21, 1))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        return model

    def train(by_fsdp, kind, way, **options):
        model = build(by_fsdp)
        optimizer, last = kind(model.parameters(), lr=0.1, **options), model[2].weight
        torch.manual_seed(torch.distributed.get_rank() * by_fsdp)
        for step in range(3):
            if step == 1:
                model(torch.randn(2, 30)).square().sum().backward()
            before = peek(last)
            with optimizer.step_in_backward() if way == "block" else contextlib.nullcontext():
                model(torch.randn(2, 30)).square().sum().backward()
                if way == "block" and kind is AdamW and not options:
                    assert peek(last) != before or not before
                    with pytest.raises(RuntimeError, match="would meet the new values"):
                        last.to_local()
            if way != "block":
                is_released = isinstance(last.grad._local_tensor, ReleasedGradient)
                assert is_released == options.get("release_grads", False)
                if way == "clip":
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad(set_to_none=step != 0)
        return [param.full_tensor().tolist() for param in model.parameters()]

    for by_fsdp in (True, False):
        for kind, way, shared in (
            (AdamW, "clip", {}),
            (AdamW, "step", {"max_grad_norm": 0.1}),
            (AdamW, "block", {}),
            (Lamb, "block", {}),
        ):
            expected = train(by_fsdp, kind, way.replace("block", "step"), **shared)
            for placement in [{}] * (way == "block") + PLACEMENTS[1:]:
                found = train(by_fsdp, kind, way, **shared, **placement)
                assert found == expected, (by_fsdp, kind, way, placement)


def test_uneven_and_empty_shards_under_fsdp2_and_tensor_parallelism():
    launch(_on_shards, 2, backend="gloo")
