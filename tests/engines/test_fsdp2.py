"""FSDP2 and other DTensors, on real ranks, against one process."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import hoststep
import hoststep.distributed
from tests.engines.training import (
    BF16,
    INT8,
    OPTIMIZERS,
    assert_close,
    assert_equal,
    assert_same_on_all_ranks,
    build,
    loss_on,
    make_model,
    mesh,
    shard,
    snapshot,
    spread,
    train,
    whole,
)
from tests.rules.catalogue import BY_NAME


def _with_tensor_parallelism(model):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return shard(parallelize_module(model, mesh(2, 2)["inner"], plan), mesh(2, 2)["outer"])


SHARDINGS = {
    "fsdp": shard,
    "cpu-offload": lambda model: shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False)),
    "mixed-precision": lambda model: shard(model, mp_policy=MixedPrecisionPolicy(BF16)),
    "replicated": lambda model: shard(model, mesh(2, 1)),
    "hybrid": lambda model: shard(model, mesh(2, 2)),
}


def _beside_one_process(model, name, options):
    """Trains `model`, and whole copies of its weights on the same gradients."""
    copies = [nn.Parameter(whole(param)) for param in model.parameters()]
    make = partial(build, name) if isinstance(name, str) else name
    sharded, single = (make(params, **options) for params in (model.parameters(), copies))
    for step in range(3):
        loss_on(model, step, 0).backward()
        for param, copy in zip(model.parameters(), copies, strict=True):
            copy.grad = whole(param.grad)
        sharded.step()
        single.step()
        sharded.zero_grad()
    return sharded, single


def _trains_as_one_process(name, sharding, max_norm):
    model, reference = SHARDINGS[sharding](make_model()), make_model()
    optimizer = build(name, model.parameters(), max_grad_norm=max_norm)
    single = build(name, reference.parameters(), torch.optim)
    size = dist.get_world_size()
    for step in range(4):
        train(model, optimizer, [step])
        (sum(loss_on(reference, step, rank) for rank in range(size)) / size).backward()
        if max_norm:
            norm = nn.utils.clip_grad_norm_(reference.parameters(), max_norm)
            assert norm > max_norm
            assert_close(optimizer.grad_norm, norm)
            assert_same_on_all_ranks(optimizer.grad_norm)
        single.step()
        single.zero_grad()
    ours, theirs = snapshot(optimizer), snapshot(single)
    assert_close({key: ours[key] for key in theirs}, theirs)
    for param in model.parameters():
        for key, value in optimizer.state[param].items():
            assert key == "step" or value.placements == param.placements


@pytest.mark.parametrize(
    ("sharding", "max_norm"),
    [("fsdp", None), ("fsdp", 0.5), ("cpu-offload", 0.5), ("replicated", 0.5), ("hybrid", 0.5)],
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_one_process(ranks, name, sharding, max_norm):
    ranks.run(4 if sharding == "hybrid" else 2, _trains_as_one_process, name, sharding, max_norm)


def _has_uneven_and_empty_shards():
    rows = [param.to_local().shape[0] for param in shard(make_model()).parameters()]
    assert rows == [[19, 19, 6, 6, 1, 1], [18, 18, 5, 5, 0, 0]][dist.get_rank()]


def test_the_model_has_uneven_and_empty_shards(ranks):
    ranks.run(2, _has_uneven_and_empty_shards)


def _same_bits(name, sharding, dtype, options):
    sharded, single = _beside_one_process(SHARDINGS[sharding](make_model(dtype)), name, options)
    assert_equal(snapshot(sharded), snapshot(single))
    assert_equal(list(map(whole, sharded.master_weights())), single.master_weights())


@pytest.mark.parametrize(
    ("name", "size", "sharding", "dtype", "options"),
    [
        ("AdamW", 2, "mixed-precision", torch.float32, {}),
        ("Adam", 2, "fsdp", torch.float64, {"amsgrad": True}),
        ("AdamW", 2, "fsdp", BF16, {}),
        ("AdamW", 2, "cpu-offload", torch.float16, {}),
        ("Adagrad", 2, "fsdp", BF16, {"rounding": "nearest", "initial_accumulator_value": 0.1}),
        ("AdamW", 2, "fsdp", BF16, {"rounding": "stochastic", "state_dtype": BF16}),
        ("Lion", 3, "fsdp", BF16, {"rounding": "stochastic", "state_dtype": BF16}),
        ("AdamW", 4, "hybrid", BF16, {"rounding": "stochastic", "state_dtype": BF16}),
    ],
)
def test_formats_give_the_bits_of_one_process(ranks, name, size, sharding, dtype, options):
    ranks.run(size, _same_bits, name, sharding, dtype, options)


def _int8_state(name):
    sharded, single = _beside_one_process(shard(make_model()), name, {"state_dtype": INT8})
    ours, theirs = (o.state_dict(portable=True)["state"] for o in (sharded, single))
    for position, state in theirs.items():
        for key, moment in state.items():
            # Blocks start at the shard, so each side has its own three roundings.
            assert (whole(ours[position][key]) - moment).abs().max() <= moment.abs().max() / 16


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_int8_state_follows_one_process(ranks, name):
    ranks.run(2, _int8_state, name)


def _tensor_parallel(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(19, 38), nn.Tanh(), nn.Linear(38, 1))
    sharded, single = _beside_one_process(
        _with_tensor_parallelism(model), name, {"max_grad_norm": 0.5}
    )
    assert_close(sharded.grad_norm, single.grad_norm)
    assert_close(snapshot(sharded), snapshot(single))


@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_fsdp_with_tensor_parallelism(ranks, name):
    ranks.run(4, _tensor_parallel, name)


def _mixed_placements(backend):
    over = mesh()
    if backend == "hoststep":
        over = DeviceMesh.from_group(dist.new_group(backend=backend), "cpu")
    copies = [nn.Parameter(torch.randn(5, 7)) for _ in range(5)]
    placements = [Shard(0), Shard(1), Replicate(), Replicate(), None]
    params = []
    for copy, placement in zip(copies, placements, strict=True):
        copy.grad = torch.randn(5, 7)
        param, grad = (
            spread(tensor, over, [placement]) if placement else tensor.clone()
            for tensor in (copy.detach(), copy.grad)
        )
        params.append(nn.Parameter(param))
        params[-1].grad = grad
    params[3].grad = DTensor.from_local(copies[3].grad / 2, over, [Partial()])
    sharded, single = (hoststep.Lamb(p, lr=0.1, max_grad_norm=1.0) for p in (params, copies))
    for _ in range(2):
        sharded.step()
        single.step()
    assert_close(sharded.grad_norm, torch.stack([copy.grad for copy in copies]).norm())
    for param, copy, placement in zip(params, copies, placements, strict=True):
        expected = spread(copy.detach(), over, [placement]).to_local() if placement else copy
        assert_close(param.to_local() if placement else param, expected)


@pytest.mark.parametrize("backend", ["gloo", "hoststep"])
def test_each_element_counts_once_whatever_its_placement(ranks, backend):
    ranks.run(2, _mixed_placements, backend)


def _parameter(values, grad):
    param = nn.Parameter(spread(torch.tensor(values), mesh(), [Shard(0)]))
    param.grad = spread(torch.tensor(grad), mesh(), [Shard(0)])
    return param


def _sharded_norms():
    param = _parameter([3.0, 4.0], [1.0, 1.0])
    hoststep.Lamb([param], lr=0.1).step()
    assert_close(whole(param), torch.tensor([2.64645, 3.64645]))

    param = _parameter([1.0, 1.0], [3.0, 4.0])
    optimizer = hoststep.Adam([param], lr=0.1, max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm == 5
    assert_close(whole(optimizer.state[param]["exp_avg"]), torch.tensor([0.06, 0.08]))


def test_norms_are_of_the_whole_tensor(ranks):
    ranks.run(2, _sharded_norms)


def _outside_the_mesh():
    over = DeviceMesh("cpu", [0, 1])
    param = nn.Parameter(spread(torch.tensor([3.0, 4.0]), over, [Shard(0)]))
    param.grad = spread(torch.ones(2), over, [Shard(0)])
    hoststep.Lamb([param], lr=0.1).step()
    assert_close(param.to_local(), torch.tensor([[2.64645], [3.64645], []][dist.get_rank()]))


def test_a_rank_outside_the_mesh_takes_no_part(ranks):
    ranks.run(3, _outside_the_mesh)


def _skips_together(name, poison):
    model = shard(make_model())
    optimizer = build(name, model.parameters(), skip_nonfinite=True)
    train(model, optimizer, [0])
    before = snapshot(optimizer)
    loss_on(model, 1, dist.get_rank()).backward()
    if dist.get_rank() == 1:
        model[2].bias.grad.to_local()[-1] = poison
    optimizer.step()
    assert optimizer.step_skipped
    assert_equal(snapshot(optimizer), before)
    optimizer.zero_grad()
    train(model, optimizer, [2])
    assert not optimizer.step_skipped
    assert optimizer.state[model[0].weight]["step"] == 2


@pytest.mark.parametrize(("name", "poison"), [("AdamW", math.inf), ("Lamb", math.nan)])
def test_one_ranks_nonfinite_gradient_skips_every_rank(ranks, name, poison):
    ranks.run(2, _skips_together, name, poison)


class _Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += "c10d" in operation.namespace
        return operation(*args, **kwargs or {})


def _count_collectives(name, options, expected):
    for layers in (3, 12):
        model = shard(nn.Sequential(*(nn.Linear(19, 19) for _ in range(layers))))
        groups = [{"params": layer.parameters()} for layer in model]
        optimizer = getattr(hoststep, name)(groups, **options)
        for step in range(2):
            loss_on(model, step, 0).backward()
            with _Collectives() as collectives:
                optimizer.step()
            assert collectives.count == expected, collectives.count


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("AdamW", {}, 0),
        ("AdamW", {"state_dtype": INT8, "undo": True}, 0),
        ("AdamW", {"max_grad_norm": 1.0, "skip_nonfinite": True}, 1),
        ("Lamb", {}, 1),
        ("Lamb", {"max_grad_norm": 1.0, "skip_nonfinite": True}, 2),
    ],
)
def test_collectives_do_not_grow_with_the_model(ranks, name, options, expected):
    ranks.run(2, _count_collectives, name, options, expected)


def _rolls_back(name, dtype, state_dtype):
    model = shard(make_model(dtype))
    optimizer = build(name, model.parameters(), state_dtype=state_dtype, undo=True)
    for step in range(3):
        before = snapshot(optimizer)
        train(model, optimizer, [step])
        after = snapshot(optimizer)
        assert not torch.equal(after["0.weight"], before["0.weight"])
        optimizer.rollback()
        assert_equal(snapshot(optimizer), before)
        train(model, optimizer, [step])
        assert_equal(snapshot(optimizer), after)


@pytest.mark.parametrize(
    ("name", "dtype", "state_dtype"), [("AdamW", BF16, INT8), ("Lamb", torch.float32, None)]
)
def test_rollback(ranks, name, dtype, state_dtype):
    ranks.run(2, _rolls_back, name, dtype, state_dtype)


def _refusals():
    param = _parameter([1.0, 1.0], [1.0, 1.0])
    optimizer = hoststep.AdamW([param], lr=0.0)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.state[param]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match="sharded as the weight"):
        optimizer.step()
    assert_equal(whole(param), torch.ones(2))

    unreduced = nn.Parameter(DTensor.from_local(torch.ones(2), mesh(), [Partial()]))
    unreduced.grad = DTensor.from_local(torch.ones(2), mesh(), [Partial()])
    with pytest.raises(ValueError, match="Partial"):
        hoststep.AdamW([unreduced]).step()


def test_what_cannot_be_sharded_is_refused(ranks):
    ranks.run(2, _refusals)


@hoststep.optimizer(mean=hoststep.State())
def Normalised(weight, grad, state, *, lr=0.02):
    state.mean = 0.5 * state.mean + grad - grad.mean()
    agreeing = (weight * grad > 0).sum() / weight.numel()
    return weight - lr * state.mean * (agreeing + weight.norm() / weight.shape[0])


ONLY_FOR_MATRICES = "Muon", "Staged"
RULES = {name: BY_NAME[name] for name in BY_NAME if name not in [*OPTIMIZERS, *ONLY_FOR_MATRICES]}
RULES["Normalised"] = Normalised


def _rule_as_in_one_process(name):
    model = shard(make_model())

    def make(params, **options):
        optimizer = RULES[name](params, **options)
        if not isinstance(params, list):  # It makes the state at lr=0, and some starts at lr.
            get_optimizer_state_dict(model, optimizer)
        return optimizer

    sharded, single = _beside_one_process(model, make, {"ema_decay": 0.5})
    assert_close(snapshot(sharded), snapshot(single))
    assert_close(list(map(whole, sharded.ema_weights())), single.ema_weights())
    before = snapshot(sharded)
    with sharded.ema_applied():
        assert_close(list(map(whole, model.parameters())), single.ema_weights())
    assert_equal(snapshot(sharded), before)


@pytest.mark.parametrize("name", RULES)
def test_other_rules_and_their_averages_match_one_process(ranks, name):
    ranks.run(2, _rule_as_in_one_process, name)


def _fsdp1_refuses(name, options, use_orig_params):
    model = FullyShardedDataParallel(
        make_model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    with pytest.raises(ValueError, match="FSDP2"):
        train(model, build(name, model.parameters(), **options), [0])


@pytest.mark.parametrize(
    ("name", "options", "use_orig_params"),
    [("Lamb", {}, True), ("AdamW", {"max_grad_norm": 1.0}, False)],
)
def test_norms_of_fsdp1s_flat_shards_are_refused(ranks, name, options, use_orig_params):
    ranks.run(2, _fsdp1_refuses, name, options, use_orig_params)
