"""`step_in_backward()` gives the bits of backward, step and zero_grad, or says why it cannot."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from hoststep import SGD, Adam, AdamW, Lamb
from hoststep._placement.offload.gradients import HostGradient
from hoststep._placement.offload.released import ReleasedGradient
from hoststep._step import in_backward
from tests.distributed.ranks import launch
from tests.offload import strict, test_equality
from tests.offload.loops import Model, assert_as_plain, moments, ones, push
from tests.offload.support import (
    BUCKET,
    accelerator,
    offloaded,
    on_host,
    outcome,
    plain,
    random_backward,
    released,
    resident,
)
from tests.optim.catalogue import PUBLIC
from tests.rules.catalogue import ready


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(in_backward, "BATCH_ELEMENTS", BUCKET)


@pytest.fixture(
    params=[
        (resident, "cpu"),
        (offloaded, "cpu"),
        (offloaded, "stand-in"),
        (released, "stand-in"),
        pytest.param((offloaded, "gpu"), marks=pytest.mark.gpu),
        pytest.param((released, "gpu"), marks=pytest.mark.gpu),
    ],
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def setting(request, _all_pinned):
    """A way to build an optimizer, and a place for the weights."""
    build, name = request.param
    if name == "stand-in":
        with strict.Machine():
            yield build, strict.PLACE
    else:
        yield build, torch.device("cpu") if name == "cpu" else accelerator()


def peek(param):
    """A weight's values, which the block hides once it has updated them."""
    with torch.DisableTorchFunctionSubclass():
        return getattr(param, "_local_tensor", param).tolist()


@contextlib.contextmanager
def stepping(optimizer, build, **arguments):
    if build is plain:
        yield
        optimizer.step(**arguments)
        optimizer.zero_grad()
    else:
        with optimizer.step_in_backward(**arguments):
            yield
    assert all(p.grad is None for group in optimizer.param_groups for p in group["params"])


def test_a_weight_used_twice(setting):
    build, place = setting
    (param,) = params = ones(place, 1)
    with build(SGD, params, place, lr=0.1).step_in_backward():
        (param * param * param).sum().backward()
    assert param.item() == pytest.approx(0.7) and param.grad is None


@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}], ids=str)
def test_a_norm_that_cannot_be_known_yet(option):
    params = ones("cpu", 1)
    message = f"{next(iter(option))} needs .* every gradient.*offload=True"
    with pytest.raises(ValueError, match=message), Adam(params, **option).step_in_backward():
        push(params, [1])
    assert params[0].item() == 1


def test_with_offload_clipping_is_exact(place, monkeypatch):
    monkeypatch.delattr(ReleasedGradient, "on_device")
    params = ones(place, 1, 1)
    # With a tensor among its options, the step at the end of the block reads the groups again.
    optimizer = offloaded(Adam, params, place, lr=torch.tensor(0.1), max_grad_norm=1.0)
    with optimizer.step_in_backward():
        push(params, [3, 4])
        assert all(type(param.grad) is not torch.Tensor for param in params)
    assert optimizer.grad_norm == 5 and params[0].grad is None
    assert moments(optimizer, params) == pytest.approx([0.06, 0.08], rel=1e-5)
    push(params, [3, 4])
    assert type(params[0].grad) is torch.Tensor


def usual(model, optimizer, step, block):
    with block():
        model(extra=step != 1, reentrant=False if step == 2 else None).backward()


def accumulate_first(model, optimizer, step, block):
    model().backward()
    with block():
        model(extra=False).backward()


def freeze_after_accumulating(model, optimizer, step, block):
    model.requires_grad_(True)
    model().backward()
    model.extra.bias.requires_grad_(False)
    with block():
        model().backward()


def alternate_with_step(model, optimizer, step, block):
    with block() if step % 2 else stepping(optimizer, plain):
        model(reentrant=True, passes=1).backward()


def roll_back(model, optimizer, step, block):
    with block(loss_scale=4.0):
        model(extra=step != 0).backward()
    if step in (0, 2):
        optimizer.rollback()


def change_the_model(model, optimizer, step, block):
    model.body[2].bias.requires_grad_(step > 0)
    if step == 2:
        model.load_state_dict(Model(model.place).state_dict())
    if step == 3:
        model.half()
    with block():
        model().backward()


LOOPS = [
    usual,
    accumulate_first,
    freeze_after_accumulating,
    alternate_with_step,
    roll_back,
    change_the_model,
]


@pytest.mark.filterwarnings("error:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_loops_under_a_scheduler(loop, setting):
    def train(build, place):
        model = Model(place, torch.bfloat16)
        options = {"state_dtype": torch.int8, "undo": loop is roll_back}
        optimizer = build(AdamW, model.parameters(), place, **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
        for step in range(4):
            loop(model, optimizer, step, partial(stepping, optimizer, build))
            scheduler.step()
            yield optimizer

    assert_as_plain(train, *setting)


@pytest.mark.parametrize("build", [resident, offloaded, released])
@pytest.mark.parametrize("kind", PUBLIC.values())
def test_every_optimizer(kind, build):
    def train(build, place):
        tables = [
            nn.Embedding(*shape, sparse="Sparse" in kind.__name__)
            for shape in ((40, 16), (9, 4), (9, 30))
        ]
        optimizer = ready(build(kind, [table.weight for table in tables], place))
        for _ in range(3):
            with stepping(optimizer, build):
                sum(table(torch.randperm(9)[:5]).square().sum() for table in tables).backward()
            yield optimizer

    # Prodigy adds up terms of all weights before it updates any.
    refused = pytest.raises(ValueError, match="every gradient")
    with refused if kind.__name__ == "Prodigy" and build is resident else contextlib.nullcontext():
        assert_as_plain(train, build, torch.device("cpu"))


@pytest.mark.parametrize("options", test_equality.OPTIONS)
@pytest.mark.parametrize("kind", [AdamW, Lamb])
def test_each_option_with_awkward_layouts(kind, options, device):
    dtype, shared = test_equality.OPTIONS[options]

    def train(build, place):
        params = test_equality.awkward_weights(dtype, place)
        optimizer = build(kind, params, place, lr=0.1, **shared)
        for step in range(3):
            with stepping(optimizer, build):
                random_backward(params[:-1] if step == 1 else params)
            yield optimizer

    assert_as_plain(train, offloaded, device)
    if device.type == "cpu" and not shared.keys() & {"max_grad_norm", "skip_nonfinite"}:
        assert_as_plain(train, resident, device)


def chain(params, broken_at=None):
    """Backward reaches the last weight first. It raises before it reaches `broken_at`."""

    def fail(_):
        raise MemoryError("no room")

    hidden = params[0].new_ones(())
    for index, param in enumerate(params):
        hidden = (hidden * param).mean()
        if index == broken_at:
            hidden.register_hook(fail)
    return hidden


def test_cpu_gradients_are_freed_as_backward_goes():
    params, storages, most = ones("cpu", *[BUCKET] * 8), [], []

    def note(param):
        storages.append(StorageWeakRef(param.grad.untyped_storage()))
        most.append(sum(not storage.expired() for storage in storages))

    for param in params:
        param.register_post_accumulate_grad_hook(note)
    with Adam(params).step_in_backward():
        chain(params).backward()
    assert len(most) == 8 and max(most) <= 2


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_no_gradient_outlives_the_block_on_the_host(place, max_grad_norm, monkeypatch):
    monkeypatch.delattr(HostGradient, "move_out")
    params = ones(place, *[BUCKET] * 3, 5)
    optimizer = offloaded(Adam, params, place, max_grad_norm=max_grad_norm)
    for _ in range(2):
        with optimizer.step_in_backward():
            chain(params).backward()
    assert optimizer.state[params[0]]["step"] == 2


def test_small_tensors_are_updated_together():
    params, seen = ones("cpu", *[BUCKET // 4] * 12), []
    for param in params:
        param.register_hook(lambda _: seen.append(sum(peek(p)[0] != 1 for p in params)))
    with Adam(params).step_in_backward():
        chain(params).backward()
    assert seen == [0] * 4 + [4] * 4 + [8] * 4


@pytest.mark.parametrize("undo", [False, True])
def test_backward_raises_halfway(setting, undo):
    build, place = setting
    params = ones(place, *[BUCKET] * 6)
    optimizer = build(SGD, params, place, lr=1.0, momentum=0.5, undo=undo)
    with optimizer.step_in_backward():
        chain(params).backward()
    before = outcome(optimizer)
    message = "(?s)no room.*partly applied.*" + ("taken back" if undo else "4 of")
    with pytest.raises(MemoryError, match=message), optimizer.step_in_backward():
        chain(params, broken_at=1).backward()
    after = outcome(optimizer)
    changed = [old != new for old, new in zip(before["weights"], after["weights"], strict=True)]
    assert changed == [False] * 2 + [not undo] * 4
    assert (after == before) == undo and all(param.grad is None for param in params)
    with optimizer.step_in_backward():
        chain(params).backward()
    assert outcome(optimizer)["weights"][0] != before["weights"][0]


def test_an_error_before_any_update_is_left_as_it_is(setting):
    build, place = setting
    params = ones(place, BUCKET, BUCKET)
    with (
        pytest.raises(MemoryError, match=r"^no room$"),
        build(SGD, params, place).step_in_backward(),
    ):
        chain(params, broken_at=1).backward()
    assert all(on_host(param).eq(1).all() for param in params)


def backward_twice(model, between=lambda: None):
    model().backward()
    between()
    model.head.bias.sum().backward()


MISUSES = {
    "reentrant checkpointing": lambda model: model(reentrant=True).backward(),
    "a second backward": backward_twice,
    "zero_grad between two": lambda model: backward_twice(model, model.zero_grad),
    "clipping": lambda model: (model().backward(), nn.utils.clip_grad_norm_(model.parameters(), 1)),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_gradient_that_is_wanted_again_raises(misuse, setting):
    build, place = setting
    model = Model(place)
    optimizer = build(AdamW, model.parameters(), place, undo=True)
    before = outcome(optimizer)
    with pytest.raises(RuntimeError, match="already used"), optimizer.step_in_backward():
        MISUSES[misuse](model)
    assert outcome(optimizer) == before


@pytest.mark.parametrize("call", ["step", "rollback", "step_in_backward", "load_state_dict"])
def test_the_optimizer_cannot_be_used_inside_the_block(call):
    optimizer = Adam(ones("cpu", 1), undo=True)
    arguments = [optimizer.state_dict()] if call == "load_state_dict" else []
    with optimizer.step_in_backward(), pytest.raises(RuntimeError, match="inside step_in_backward"):
        getattr(optimizer, call)(*arguments).__enter__()


def test_a_post_hook_runs_and_a_pre_hook_is_refused():
    params, seen = ones("cpu", 1), []
    optimizer = SGD(params, lr=0.5)
    optimizer.register_step_post_hook(lambda *_: seen.append(params[0].item()))
    with optimizer.step_in_backward():
        push(params, [1])
    assert seen == [0.5]
    optimizer.register_step_pre_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="pre-hook"), optimizer.step_in_backward():
        push(params, [1])


def test_weights_that_share_memory_wait_until_backward_has_ended():
    def train(build, place):
        memory = torch.rand(BUCKET) + 0.5
        params = [nn.Parameter(m) for m in (torch.ones(BUCKET), memory, memory, memory + 1)]
        optimizer = build(SGD, params, place, lr=10.0)
        for _ in range(2):
            with stepping(optimizer, build):
                chain(params).backward()
            yield optimizer

    assert_as_plain(train, resident, torch.device("cpu"))


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_users_own_step_in_a_hook_raises_if_it_clips(max_grad_norm):
    (param,) = params = ones("cpu", 1)
    optimizer = Adam(params, lr=0.1, max_grad_norm=max_grad_norm)
    param.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    refused = pytest.raises(RuntimeError, match="step_in_backward")
    with refused if max_grad_norm else contextlib.nullcontext():
        push(params, [1])
    assert param.item() == pytest.approx(1 if max_grad_norm else 0.9)


def _under_ddp(rank):
    in_backward.BATCH_ELEMENTS = 1
    for build in (resident, offloaded):
        model = nn.parallel.DistributedDataParallel(Model("cpu"))
        optimizer = build(AdamW, model.parameters(), "cpu")
        before = copy.deepcopy(outcome(optimizer))
        with pytest.raises(RuntimeError, match="DDP"), optimizer.step_in_backward():
            model().backward()
        assert outcome(optimizer) == before

    def train(build, place):
        model = nn.parallel.DistributedDataParallel(Model(place))
        optimizer = build(AdamW, model.parameters(), place, max_grad_norm=0.5)
        torch.manual_seed(torch.distributed.get_rank())
        for _ in range(3):
            with stepping(optimizer, build):
                model().backward()
            yield optimizer

    assert_as_plain(train, offloaded, torch.device("cpu"))


def test_ddp_is_refused_before_any_update_unless_the_gradients_wait_for_a_norm():
    launch(_under_ddp, 2, backend="gloo")


def _under_fsdp2(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    in_backward.BATCH_ELEMENTS, mesh = 1, init_device_mesh("cpu", (2,))

    def train(kind, build):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        optimizer, last = kind(model.parameters(), lr=0.1), model[2].weight
        for _ in range(2):
            before = peek(last)
            with stepping(optimizer, build):
                model(
                    torch.full((2, 5), torch.distributed.get_rank() + 1.0)
                ).square().sum().backward()
                assert (peek(last) == before) == (build is plain)
        return [param.full_tensor().tolist() for param in model.parameters()]

    for kind in (AdamW, Lamb):
        assert train(kind, resident) == train(kind, plain)


def test_fsdp2_hands_over_gradients_that_are_already_reduced():
    launch(_under_fsdp2, 2, backend="gloo")
