"""Every rule gives the result of whole tensors, however they are divided among ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode

import hoststep
from hoststep import State
from hoststep._step.norm import Norm
from tests.engines.training import mesh, whole

CALLS = []


@hoststep.optimizer()
def Peaked(weight, grad, state, *, lr=0.1):
    by_column = grad.amax(0, keepdim=True) if weight.dim() > 1 else 0.0
    return weight - lr * (grad - by_column) / grad.abs().amax()


@hoststep.torch_call
def _mixed(matrix, by_row):
    CALLS.append(matrix.shape)
    return matrix.flip(0).cumsum(-1) * by_row.flip(0)


@hoststep.optimizer(size=State(per="tensor"))
def Mixing(weight, grad, state, *, lr=0.01):
    state.size = 0.5 * state.size + grad.var()
    scale = hoststep.total(grad.square()) / hoststep.total(weight.numel())
    return weight - lr * _mixed(grad, grad.mean(-1, keepdim=True)) * state.size / scale


@hoststep.torch_call(results=2)
def _remembering(grad, gram):
    flat = grad.reshape(len(grad), -1)
    gram = flat @ flat.T + (0 if gram is None else gram)
    return (gram @ flat).view_as(grad), gram


@hoststep.optimizer(gram=State(opaque=True))
def Remembering(weight, grad, state, *, lr=1e-3):
    direction, state.gram = _remembering(grad, state.gram)
    return weight - lr * direction


RULES = {kind.__name__: kind for kind in (Peaked, Mixing, Remembering)}
RULES |= {name: getattr(hoststep, name) for name in ("Adafactor", "RowwiseAdagrad", "Muon")}
SHAPES = [(8, 6), (6, 16), (5, 3), (1, 7), (6,), (3, 4, 5)]
DIVISIONS = {
    "rows": ((2,), [Shard(0)]),
    "columns": ((2,), [Shard(-1)]),
    "strided": ((2,), [_StridedShard(0, split_factor=2)]),
    "both": ((2, 2), [Shard(0), Shard(-1)]),
    "rows twice": ((2, 2), [Shard(0), Shard(0)]),
    "hybrid": ((2, 2), [Replicate(), Shard(0)]),
}


def _divided(tensor, division):
    shape, placements = DIVISIONS[division]
    placements = [Shard(tensor.dim() - 1) if p == Shard(-1) else p for p in placements]
    return distribute_tensor(tensor, mesh(*shape), placements, src_data_rank=None)


def _pair(name, division, **options):
    shapes = [shape for shape in SHAPES if name != "Muon" or len(shape) == 2]
    wholes = [torch.randn(shape).requires_grad_() for shape in shapes]
    parts = [torch.nn.Parameter(_divided(w.detach().clone(), division)) for w in wholes]
    single = {key: value for key, value in options.items() if key != "offload"}
    return wholes, parts, RULES[name](wholes, **single), RULES[name](parts, **options)


def _give(wholes, parts, division):
    for one, part in zip(wholes, parts, strict=True):
        one.grad = torch.randn(one.shape)
        part.grad = _divided(one.grad.clone(), division)


def _assert_close(parts, wholes):
    torch.testing.assert_close(list(map(whole, parts)), wholes, rtol=1e-5, atol=1e-5)


def _as_whole_tensors(name, division, options):
    wholes, parts, single, sharded = _pair(name, division, **options)
    for step in range(4):
        _give(wholes, parts, division)
        if step == 2:
            wholes[1].grad = parts[1].grad = None
        for optimizer in single, sharded:
            optimizer.step()
            if options.get("undo") and step == 1:
                optimizer.rollback()
    _assert_close(parts, wholes)


def _ranks_for(division):
    return 2 * len(DIVISIONS[division][0])


@pytest.mark.parametrize(
    "division",
    [
        *("rows", "columns", "both"),
        *(
            pytest.param(d, marks=pytest.mark.exhaustive)
            for d in ("strided", "rows twice", "hybrid")
        ),
    ],
)
@pytest.mark.parametrize("name", RULES)
def test_shards_give_the_result_of_whole_tensors(ranks, name, division):
    ranks.run(_ranks_for(division), _as_whole_tensors, name, division, {})


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "Mixing"])
def test_with_offload_clipping_and_rollback(ranks, name):
    options = {"offload": True, "max_grad_norm": 1.0, "undo": True}
    ranks.run(2, _as_whole_tensors, name, "rows", options)


def _one_rank_has_no_gradient(name):
    wholes, parts, single, sharded = _pair(name, "rows", max_grad_norm=1.0)
    for _ in range(2):
        _give(wholes, parts, "rows")
        wholes[0].grad[4:] = 0
        if dist.get_rank():
            parts[0].grad = None
        single.step()
        sharded.step()
    _assert_close(parts, wholes)


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "Mixing"])
def test_a_shard_with_no_gradient_counts_as_zeros(ranks, name):
    ranks.run(2, _one_rank_has_no_gradient, name)


@hoststep.optimizer(steps=State(per="group"))
def Counting(weight, grad, state):
    state.steps = state.steps + 1
    return weight - grad / grad.norm()


def _no_rank_has_a_gradient():
    parts = [torch.nn.Parameter(_divided(torch.ones(4), "rows")) for _ in range(2)]
    counting = Counting([{"params": [part]} for part in parts])
    skipping = hoststep.Lamb(parts, skip_nonfinite=True)
    for part in parts:
        part.grad = torch.ones_like(part)
    skipping.step()
    parts[1].grad = None
    counting.step()
    assert [group["steps"] for group in counting.param_groups] == [1, 0]
    parts[0].grad *= torch.inf
    with mock.patch.object(Norm, "is_on_host", lambda _: False):  # As on a GPU.
        skipping.step()
    assert [skipping.state[part]["step"] for part in parts] == [1, 1]


def test_a_weight_with_no_gradient_on_any_rank_changes_no_count(ranks):
    ranks.run(2, _no_rank_has_a_gradient)


def _in_a_medley(name):
    """Rank 1 is outside one mesh, and has its own budget and order in memory."""
    rank, pair, alone = dist.get_rank(), mesh(2), DeviceMesh("cpu", [0])
    places = [(pair, Shard(0)), None, (mesh(1, 2), Replicate(), Shard(1)), (pair, Replicate())]

    def placed(tensor, place):
        if place is None:
            return tensor.clone()
        return distribute_tensor(tensor.clone(), place[0], place[1:], src_data_rank=None)

    for layout in places, [(alone, Shard(0)), None]:
        wholes = [torch.randn(5, 6) for _ in layout]
        parts = list(map(placed, wholes, layout))
        if rank and layout is places:
            parts[0]._local_tensor = parts[0]._local_tensor.T.contiguous().T
        single = RULES[name](wholes, undo=True)
        parts = [part.requires_grad_() for part in parts]
        sharded = RULES[name](parts, undo=True, offload=True, device_budget=rank * 10**6)
        for step in range(3):
            for one, part, place in zip(wholes, parts, layout, strict=True):
                one.grad = torch.randn(one.shape)
                part.grad = placed(one.grad, place)
            for optimizer in single, sharded:
                optimizer.step()
                if step == 1:
                    optimizer.rollback()
        assert [sharded.state[part]["step"] for part in parts] == [2] * len(parts)
        if layout is places or not rank:
            _assert_close(parts, wholes)


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "Mixing"])
def test_ranks_that_differ_and_a_rank_outside_the_mesh(ranks, name):
    ranks.run(2, _in_a_medley, name)


def _calls_once(division):
    wholes, parts, _, sharded = _pair("Mixing", division)
    _give(wholes, parts, division)
    CALLS.clear()
    sharded.step()
    every = [None] * dist.get_world_size()
    dist.all_gather_object(every, CALLS)
    assert all(every)
    assert sorted(shape for own in every for shape in own) == sorted(SHAPES)


@pytest.mark.parametrize("division", ["rows", "hybrid"])
def test_no_rank_repeats_anothers_call(ranks, division):
    ranks.run(_ranks_for(division), _calls_once, division)


class _Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += "c10d" in operation.namespace
        return operation(*args, **kwargs or {})


def _count_collectives(name, expected):
    for tensors in 1, 12:
        wholes = [torch.randn(8, 6) for _ in range(tensors)]
        parts = [torch.nn.Parameter(_divided(one, "rows")) for one in wholes]
        _give(wholes, parts, "rows")
        with _Collectives() as collectives:
            RULES[name](parts).step()
        assert collectives.count == expected, collectives.count


@pytest.mark.parametrize(
    ("name", "expected"), [("RowwiseAdagrad", 0), ("Adafactor", 2), ("Muon", 4)]
)
def test_collectives_do_not_grow_with_the_model(ranks, name, expected):
    ranks.run(2, _count_collectives, name, expected)


@hoststep.torch_call
def _failing(matrix):
    raise ArithmeticError("no")


@hoststep.optimizer()
def Failing(weight, grad, state):
    return weight - _failing(grad)


def _fail_together():
    one = torch.ones(4, 2)
    part = torch.nn.Parameter(_divided(one.clone(), "rows"))
    _give([one], [part], "rows")
    with pytest.raises(RuntimeError if dist.get_rank() else ArithmeticError):
        Failing([part]).step()
    _assert_close([part], [one])


def test_a_call_that_raises_on_its_owner_raises_on_every_rank(ranks):
    ranks.run(2, _fail_together)


def _nan_crosses_ranks():
    one = torch.ones(4)
    part = torch.nn.Parameter(_divided(one, "rows"))
    part.grad = _divided(torch.tensor([1.0, 2.0, -torch.nan, 3.0]), "rows")
    Peaked([part]).step()
    assert part.to_local().isnan().all()


def test_a_maximum_keeps_another_ranks_nan(ranks):
    ranks.run(2, _nan_crosses_ranks)
