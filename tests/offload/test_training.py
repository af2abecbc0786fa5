"""Ordinary training loops give the same bits with offload as without."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

from hoststep import AdamW, Lamb
from hoststep._placement.offload import buckets
from tests.distributed.ranks import launch
from tests.offload.loops import Model
from tests.offload.support import (
    BUCKET,
    assert_same,
    assert_same_runs,
    offloaded,
    outcome,
    plain,
    random_backward,
    released,
)


def accumulate(model, optimizer, step):
    for _ in range((3, 3, 3, 1, 3, 4)[step]):
        model().backward()


def clip(model, optimizer, step):
    model().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e9 if step == 3 else 0.1)


def leave_unused(model, optimizer, step):
    model(extra=step in (1, 2, 5)).backward()


def recompute(model, optimizer, step):
    model(reentrant=True).backward()


def freeze_and_thaw(model, optimizer, step):
    model.body[0].requires_grad_(step not in (2, 3))
    model.body[2].bias.requires_grad_(step > 2)
    model().backward()


def load_weights(model, optimizer, step):
    if step in (0, 2):
        model.load_state_dict(Model("cpu").state_dict())
    model().backward()
    if step == 4:
        model.head.bias.data = model.head.bias.data.flip(0)


def change_dtype_and_layout(model, optimizer, step):
    if step == 2:
        model.extra.weight.data = model.extra.weight.data.t().contiguous().t()
    if step == 4:
        model.half()
    model().backward()


def discard_a_backward(model, optimizer, step):
    model().backward()
    if step == 3:
        optimizer.zero_grad(set_to_none=False)


def skip_backward(model, optimizer, step):
    if step not in (0, 3):
        model().backward()


LOOPS = [
    accumulate,
    clip,
    leave_unused,
    recompute,
    freeze_and_thaw,
    load_weights,
    change_dtype_and_layout,
    discard_a_backward,
    skip_backward,
]


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
@pytest.mark.parametrize("kind", [AdamW, Lamb])
def test_loops_under_a_scheduler(kind, loop, device):
    def train(build):
        model = Model(device, torch.bfloat16)
        optimizer = build(kind, model.parameters(), device)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=7)
        for step in range(6):
            optimizer.zero_grad()
            loop(model, optimizer, step)
            optimizer.step()
            scheduler.step()
            yield optimizer

    assert_same(train)


@pytest.mark.parametrize(
    ("dtype", "unscale"), [(torch.float32, False), (torch.float32, True), (torch.float16, False)]
)
@pytest.mark.parametrize("other", [offloaded, released])
def test_grad_scaler(dtype, unscale, other, device):
    def train(build):
        model = Model(device, dtype)
        optimizer = build(AdamW, model.parameters(), device)
        scaler = torch.amp.GradScaler(device.type, init_scale=64.0)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(model() * (torch.inf if step == 2 else 1)).backward()
            if unscale:
                scaler.unscale_(optimizer)
            # The host rounds a released gradient's norm differently from a GPU.
            if unscale and (other is offloaded or device.type == "cpu"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            yield optimizer
        assert scaler.get_scale() == 32
        assert optimizer.state[model.head.bias]["step"] == 4

    assert_same_runs(train(plain), train(other))


def saved_and_loaded(value, device):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location=device, weights_only=False)


@pytest.mark.parametrize("state_dtype", [None, torch.int8])
@pytest.mark.parametrize("saved_by", [plain, offloaded])
def test_a_resumed_run_equals_an_unbroken_one(saved_by, state_dtype, device):
    def train(build):
        model = Model(device, torch.bfloat16)
        first = plain if build is plain else saved_by
        optimizer = first(AdamW, model.parameters(), device, state_dtype=state_dtype)
        for step in range(6):
            if build is offloaded and step in (2, 4):
                model_before = model
                model, saved = saved_and_loaded((model, optimizer.state_dict()), device)
                if step == 2:
                    optimizer = build(AdamW, model.parameters(), device, state_dtype=state_dtype)
                else:
                    model = model_before  # Into the optimizer that is running.
                optimizer.load_state_dict(saved)
            optimizer.zero_grad()
            model().backward()
            optimizer.step()
            yield optimizer

    assert_same(train)


def test_a_deep_copy_trains_apart_from_its_original(device):
    def train(build):
        model = Model(device)
        optimizer = build(AdamW, model.parameters(), device)
        for step in range(5):
            if build is offloaded and step == 2:
                original, before = optimizer, outcome(optimizer)
                model, optimizer = copy.deepcopy((model, optimizer))
            optimizer.zero_grad()
            model().backward()
            optimizer.step()
            yield optimizer
        assert build is plain or outcome(original) == before

    assert_same(train)


def test_a_first_step_in_inference_mode_and_a_group_added_later(device):
    def train(build):
        params = [nn.Parameter(torch.randn(size).to(device)) for size in (300, 5, 400)]
        optimizer = build(AdamW, params[:2], device)
        for step in range(4):
            if step == 2:
                optimizer.add_param_group({"params": params[2:], "lr": 0.5})
            random_backward(params)
            with torch.inference_mode(step == 0 and build is offloaded):
                optimizer.step()
            yield optimizer

    assert_same(train)


def test_backward_through_updated_weights_raises(device):
    param = torch.ones(3, device=device, requires_grad=True)
    loss = (param * param).sum()
    loss.backward(retain_graph=True)
    AdamW([param], offload=True).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_and_dropped_weights_are_not_kept_alive(device):
    params = [torch.ones(300, device=device, requires_grad=True) for _ in range(2)]
    optimizer = AdamW(params, offload=True)
    for _ in range(2):
        random_backward(params)
        optimizer.step()
    grad, dropped = weakref.ref(params[0].grad), weakref.ref(params[1])
    optimizer.zero_grad()
    assert grad() is None
    del optimizer.state[params.pop()], optimizer.param_groups[0]["params"][1]
    random_backward(params)
    optimizer.step()
    gc.collect()
    assert dropped() is None


def _train_under_ddp(rank):
    buckets.BUCKET_ELEMENTS = BUCKET
    for views in (False, True):

        def train(build, views=views):
            model = nn.parallel.DistributedDataParallel(
                Model("cpu"), gradient_as_bucket_view=views, find_unused_parameters=True
            )
            optimizer = AdamW(model.parameters(), lr=0.01, offload=build is offloaded)
            torch.manual_seed(torch.distributed.get_rank())
            for step in range(7):
                optimizer.zero_grad()
                with model.no_sync():
                    model(extra=step != 2).backward()
                model(extra=step != 2).backward()
                optimizer.step()
                yield optimizer
            mine = nn.utils.parameters_to_vector(model.parameters()).detach()
            torch.distributed.broadcast(first := mine.clone(), 0)
            assert torch.equal(mine, first)

        assert_same(train)


def test_ddp_on_two_ranks():
    launch(_train_under_ddp, 2, backend="gloo")
