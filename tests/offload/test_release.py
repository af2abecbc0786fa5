"""With release_grads=True the loop stays as it is, and gives the same bits."""

import copy
import gc
import queue
import threading
import weakref

import pytest
import torch
from torch import nn

from hoststep import SGD, Adam, AdamW, Lamb
from hoststep._placement.offload import buckets, gradients
from hoststep._placement.offload import device as devices
from tests.distributed.ranks import launch
from tests.engines import test_trainer
from tests.engines.training import assert_equal, snapshot
from tests.offload import test_equality
from tests.offload.loops import Model, assert_as_plain, moments, ones, push
from tests.offload.support import BUCKET, on_host, plain, random_backward, released

CPU = torch.device("cpu")


@pytest.mark.parametrize("inside", [False, True], ids=["clip_grad_norm_", "max_grad_norm"])
def test_the_usual_loop(place, inside):
    params = ones(place, 1, 1)
    optimizer = released(Adam, params, place, lr=0.1, max_grad_norm=1.0 if inside else None)
    push(params, [5, 4])
    push(params[:1], [-2])
    norm = None if inside else nn.utils.clip_grad_norm_(params, 1.0)
    optimizer.step()
    assert (optimizer.grad_norm if inside else norm).item() == pytest.approx(5)
    assert moments(optimizer, params) == pytest.approx([0.06, 0.08], rel=1e-5)


@pytest.mark.parametrize("drop", ["None", "model", "model, to zeros", "optimizer, to zeros"])
def test_a_dropped_batch(place, drop):
    model = nn.ParameterList(map(nn.Parameter, ones(place, 300)))
    params = list(model)
    optimizer = released(Adam, params, place, lr=0.1)
    push(params, [100])
    if drop == "None":
        params[0].grad = None
    else:
        (model if "model" in drop else optimizer).zero_grad(set_to_none="zeros" not in drop)
    push(params, [1])
    optimizer.step()
    assert moments(optimizer, params) == pytest.approx([0.1])


def test_a_gradient_that_is_kept_keeps_its_values(place):
    params = ones(place, 600)
    optimizer = released(Adam, params, place, max_grad_norm=1e9)
    push(params, [3])
    kept, view = params[0].grad, params[0].grad[7:]
    optimizer.zero_grad()
    push(params, [5])
    view.mul_(2)
    assert on_host(kept).tolist() == [3] * 7 + [6] * 593
    assert on_host(params[0].grad).eq(5).all()
    params[0].grad = kept[7:8].expand(600)
    optimizer.step()
    assert moments(optimizer, params) == pytest.approx([0.6])


def test_a_gradient_that_is_dropped_is_not_copied(place, monkeypatch):
    monkeypatch.delattr(gradients.HostGradient, "move_out")
    params = ones(place, 600, 5)
    optimizer = released(Adam, params, place, max_grad_norm=1.0)
    for _ in range(3):
        push(params, [1, 1])
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.state[params[0]]["step"] == 3


def test_a_norm_beyond_fp16_is_infinite(place):
    params = ones(place, 100, dtype=torch.float16)
    _optimizer = released(Adam, params, place)
    params[0].backward(torch.full_like(params[0], 60000))
    assert params[0].grad.norm().item() == torch.inf


def test_gradients_set_by_hand_beside_released_ones(place):
    params = ones(place, 30, 30, 30, 30)
    optimizer = released(Adam, params, place)
    push(params, [1, 2, 3, 4])
    params[0].grad, params[1].grad = params[1].grad, params[0].grad
    params[2].grad = by_hand = torch.full((30,), 7.0, device=place)
    optimizer.step()
    assert moments(optimizer, params) == pytest.approx([0.2, 0.1, 0.7, 0.4])
    assert params[2].grad is by_hand
    assert [on_host(param.grad)[0].item() for param in params] == [2, 1, 7, 4]


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_gradient_that_is_part_of_a_graph_stays_in_it(device):
    (param,) = params = ones(device, 3)
    optimizer = released(SGD, params, device, lr=0.1)
    param.pow(3).sum().backward(create_graph=True)
    (second,) = torch.autograd.grad(param.grad.sum(), param)
    optimizer.step()
    assert second.tolist() == [6] * 3 and param.tolist() == pytest.approx([0.7] * 3)


@pytest.mark.parametrize("before", [0, 1])
def test_a_gradient_with_no_storage(device, before):
    (param,) = params = ones(device, 3)
    optimizer = released(AdamW, params, device, lr=0.1, weight_decay=0.1)
    for _ in range(before + 1):
        param.sgn().sum().backward()
    optimizer.step()
    assert param.tolist() == pytest.approx([0.99] * 3)


def test_it_needs_offload():
    with pytest.raises(ValueError, match=r"release_grads=True.*offload=True"):
        Adam(ones("cpu", 1), release_grads=True)


def test_graph_capture_is_refused(monkeypatch):
    params = ones("cpu", 3)
    _optimizer = released(Adam, params, "cpu")
    monkeypatch.setattr(devices.Device, "is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        push(params, [1])


def accumulate(model, optimizer, step):
    for _ in range((3, 1, 2, 2)[step]):
        model().backward()


def leave_unused(model, optimizer, step):
    model(extra=step in (1, 3)).backward()


def recompute(model, optimizer, step):
    model(reentrant=step % 2 == 0).backward()


def freeze_and_thaw(model, optimizer, step):
    model.body[0].requires_grad_(step != 2)
    model.body[2].bias.requires_grad_(step > 0)
    model().backward()


def zero_in_place(model, optimizer, step):
    model().backward()
    optimizer.zero_grad(set_to_none=False)
    model(extra=False).backward()


def step_twice(model, optimizer, step):
    model().backward()
    optimizer.step()
    model(extra=False).backward()


def load_weights(model, optimizer, step):
    model().backward()
    if step == 2:
        model.load_state_dict(Model(model.place).state_dict())


def change_dtype(model, optimizer, step):
    model().backward()
    if step == 2:
        model.half()
        model().backward()


LOOPS = [
    accumulate,
    leave_unused,
    recompute,
    freeze_and_thaw,
    zero_in_place,
    step_twice,
    load_weights,
    change_dtype,
]


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_loops(loop, place):
    def train(build, place):
        model = Model(place, torch.bfloat16)
        optimizer = build(AdamW, model.parameters(), place, lr=0.01, max_grad_norm=0.5)
        for step in range(4):
            loop(model, optimizer, step)
            assert build is plain or type(model.head.bias.grad) is not torch.Tensor
            optimizer.step()
            model.zero_grad()
            yield optimizer

    assert_as_plain(train, released, place)


@pytest.mark.parametrize("options", test_equality.OPTIONS)
@pytest.mark.parametrize("kind", [AdamW, Lamb])
def test_each_option_with_awkward_layouts(kind, options, device):
    dtype, shared = test_equality.OPTIONS[options]

    def train(build, place):
        params = test_equality.awkward_weights(dtype, place)
        optimizer = build(kind, params, place, lr=0.1, **shared)
        for step in range(4):
            optimizer.zero_grad()
            random_backward(params)
            random_backward(params[1:])
            if step == 2 and shared.get("skip_nonfinite"):
                params[2].grad.data[5, 5] = torch.inf
            optimizer.step(loss_scale=3.0 if step == 1 else 1.0)
            if step == 2 and shared.get("undo"):
                optimizer.rollback()
            yield optimizer

    assert_as_plain(train, released, device)


def test_sparse_gradients_beside_dense_ones(device):
    def train(build, place):
        table = nn.Embedding(100, 8, sparse=True).to(place)
        optimizer = build(SGD, table.parameters(), place, lr=0.5)
        for order in ("sparse", "sparse dense", "dense sparse"):
            optimizer.zero_grad()
            for kind in order.split():
                rows = table(torch.arange(20, device=place)) if kind == "sparse" else table.weight
                rows.sum().backward()
            optimizer.step()
            yield optimizer

    assert_as_plain(train, released, device)


def test_it_survives_a_load_a_copy_and_a_new_group(device):
    def train(build, place):
        params = [nn.Parameter(torch.randn(size).to(place)) for size in (300, 5, 400)]
        optimizer = build(AdamW, params[:2], place)
        for step in range(4):
            if step == 1:
                optimizer.add_param_group({"params": params[2:], "lr": 0.5})
            if step == 2 and build is released:
                params, optimizer = copy.deepcopy((params, optimizer))
            for param in params:
                param.grad = None
            random_backward(params)
            if step == 3:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                random_backward(params)
            assert build is plain or type(params[2 if step else 0].grad) is not torch.Tensor
            with torch.inference_mode(step == 0 and build is released):
                optimizer.step()
            yield optimizer

    assert_as_plain(train, released, device)


def test_a_checkpoint_does_not_decide_where_gradients_go():
    params = ones("cpu", 3)
    optimizer = released(Adam, params, "cpu")
    optimizer.load_state_dict(Adam(params).state_dict())
    push(params, [1])
    assert type(params[0].grad) is not torch.Tensor
    other = Adam(others := ones("cpu", 3))
    other.load_state_dict(optimizer.state_dict())
    push(others, [1])
    other.step()
    assert type(others[0].grad) is torch.Tensor


def test_hooks_go_with_their_optimizer_and_gradients_outlive_it(place):
    params = ones(place, 300)
    optimizer = released(Adam, params, place)
    push(params, [2])
    gone, optimizer = weakref.ref(optimizer), None
    gc.collect()
    assert gone() is None and not params[0]._post_accumulate_grad_hooks
    push(params, [1])
    successor = Adam(params, offload=True)
    successor.step()
    assert moments(successor, params) == pytest.approx([0.3])


@pytest.mark.parametrize("inside", [False, True], ids=["clip_grad_norm_", "max_grad_norm"])
def test_the_norm_is_summed_on_the_worker_as_the_last_gradients_land(inside, place, monkeypatch):
    sums, square_sums = queue.Queue(), gradients.square_sums

    def noted(flats):
        for total in (totals := square_sums(flats)):
            sums.put((threading.current_thread().name, total))
        return totals

    monkeypatch.setattr(gradients, "square_sums", noted)
    params = ones(place, 600, 25)
    optimizer = released(Adam, params, place, max_grad_norm=1.0 if inside else None)
    # With CPU weights, clip_grad_norm_ takes torch's own norm.
    expected = {("hoststep_0", 9.0 * size) for size in (600, 25) if inside or place != CPU}
    for step in range(3):
        optimizer.zero_grad()
        for _ in range(3):
            push(params, [1, 1])
        assert not step or {sums.get(timeout=60) for _ in expected} == expected
        norm = None if inside else nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        assert step or {sums.get(timeout=60) for _ in expected} == expected
        assert (optimizer.grad_norm if inside else norm).item() == 75 and sums.empty()


@pytest.mark.parametrize("bf16", [False, True])
def test_under_trainer(tmp_path, bf16):
    def train(**options):
        kinds = set()
        trainer = test_trainer._trainer(tmp_path, lambda p: AdamW(p, **options), bf16=bf16)
        weight = trainer.model.lm_head.weight
        trainer.optimizer.register_step_pre_hook(lambda *_: kinds.add(type(weight.grad)))
        trainer.train()
        assert (kinds == {torch.Tensor}) == (not options)
        return snapshot(trainer.optimizer)

    assert_equal(train(offload=True, release_grads=True), train())


def _train_under_ddp(rank):
    buckets.BUCKET_ELEMENTS = BUCKET
    for views in (False, True):

        def train(build, place, views=views):
            model = nn.parallel.DistributedDataParallel(
                Model(place), gradient_as_bucket_view=views, find_unused_parameters=True
            )
            optimizer = build(AdamW, model.parameters(), place, lr=0.01, max_grad_norm=0.5)
            torch.manual_seed(torch.distributed.get_rank())
            for step in range(5):
                optimizer.zero_grad(set_to_none=step != 3)
                with model.no_sync():
                    model(extra=step != 2).backward()
                model(extra=step not in (1, 2)).backward()
                optimizer.step()
                yield optimizer

        assert_as_plain(train, released, CPU)

    params = ones("cpu", 3)
    _optimizer = released(Adam, params, "cpu")
    push(params, [1])
    with pytest.raises(RuntimeError, match=r"allreduce.* is not supported"):
        torch.distributed.all_reduce(params[0].grad)


def test_ddp_on_two_ranks():
    launch(_train_under_ddp, 2, backend="gloo")
