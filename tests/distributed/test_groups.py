import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

from tests.distributed.ranks import (
    direct,
    each_size,
    has_shutdown,
    launch,
    launch_all,
    mapped_segments,
)
from tests.tools import linux_only

pytestmark = linux_only


def subgroups(me):
    """With four ranks, {0, 2} sum to 4 and {1, 3} to 6."""
    members = [list(range(first, me.ranks, 2)) for first in (0, 1)]
    for backend in ("hoststep", "gloo"):
        groups = [dist.new_group(ranks, backend=backend) for ranks in members]
        for all_reduce in (direct, dist.all_reduce):
            tensor = me.own(50)
            all_reduce(tensor, group=groups[me.rank % 2])
            assert tensor.eq(sum(rank + 1 for rank in members[me.rank % 2])).all()
            with pytest.warns(UserWarning, match="does not belong"):
                all_reduce(tensor := me.own(50), group=groups[1 - me.rank % 2])
            assert tensor.eq(me.rank + 1).all()
        me.check_sum()


def asynchronous_calls(me):
    """Rank 0 starts all of its calls before any other rank starts one."""
    tensors = [me.own(10**i, dtype=(torch.float32, torch.int64)[i % 2]) for i in range(7)]
    if me.rank:
        me.wait_for("started", [0])
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    doubled = works[0].get_future().then(lambda future: future.value()[0] * 2)
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            works[0].wait(timedelta(milliseconds=20))
        assert not any(work.is_completed() for work in works)
        me.announce("started")
    dist.barrier()
    me.check_sum()
    assert all(work.is_completed() and work.is_success() and work.wait() for work in works)
    assert all(tensor.eq(me.total).all() for tensor in tensors)
    assert works[1].result()[0] is tensors[1]
    assert doubled.wait() == 2 * me.total


def destroying_finishes_pending_calls(me):
    time.sleep(0.1 * me.is_last)
    dist.all_reduce(tensor := me.own(10), async_op=True)
    dist.destroy_process_group()
    assert tensor.eq(me.total).all()


def other_ways_to_call_allreduce(me):
    world = dist.group.WORLD
    assert dist.get_backend() == world.name() == "hoststep"
    for call, expected in [
        (lambda tensor: world.allreduce(tensor), me.total),
        (lambda tensor: world.allreduce([tensor], ReduceOp.MAX), me.ranks),
        (lambda tensor: world.allreduce(tensor, op=ReduceOp.MIN), 1),
    ]:
        call(tensor := me.own(3)).wait()
        assert tensor.eq(expected).all()
    assert functional.all_reduce(me.own(3), "avg", world).eq(me.total / me.ranks).all()
    for tensor in functional.all_reduce_coalesced([me.own(3), me.own(2, 2)], "sum", world):
        assert tensor.eq(me.total).all()
    # This subclass has no memory of its own.
    direct(wrapper := functional.all_reduce(me.own(3), "sum", world))
    assert wrapper.eq(me.total * me.ranks).all()
    with pytest.raises(ValueError, match="one tensor"):
        world.allreduce([me.own(3), me.own(3)])
    with pytest.raises(ValueError, match="CPU tensors"):
        dist.all_reduce(torch.empty(3, device="meta"))
    with pytest.raises(TypeError, match="takes a tensor"):
        direct([1.0])


def other_collectives(me):
    numbers = torch.arange(1.0, me.ranks + 1)
    dist.broadcast(tensor := me.own(3), src=1)
    assert tensor.eq(2).all()
    dist.all_gather(parts := [torch.empty(1) for _ in numbers], me.own(1))
    assert torch.cat(parts).equal(numbers)
    dist.all_to_all_single(tensor := torch.empty(me.ranks), me.own(me.ranks))
    assert tensor.equal(numbers)
    dist.reduce(tensor := me.own(3), dst=0)
    assert me.rank or tensor.eq(me.total).all()
    dist.all_gather_object(objects := [None] * me.ranks, {"rank": me.rank})
    assert objects == [{"rank": rank} for rank in range(me.ranks)]
    if me.rank == 0:
        dist.send(me.own(3), dst=1)
    elif me.rank == 1:
        assert dist.recv(tensor := torch.empty(3)) == 0
        assert tensor.eq(1).all()
    dist.barrier()


@each_size
def test_backend(ranks):
    checks = [
        subgroups,
        asynchronous_calls,
        other_ways_to_call_allreduce,
        other_collectives,
    ]
    launch_all(checks, ranks)


@has_shutdown
@each_size
def test_destroying_finishes_pending_calls(ranks):
    launch(destroying_finishes_pending_calls, ranks)


def on_a_gloo_group(me):
    with pytest.raises(ValueError, match="not been initialized"):
        direct(me.own(1))
    for _ in range(2):
        me.init("gloo")
        assert not mapped_segments()
        with torch.inference_mode():
            me.check_sum()
        assert len(mapped_segments()) == 1
        me.check_sum(dist.all_reduce)
        me.check_sum()
        dist.destroy_process_group()


@each_size
def test_direct_call_shares_memory_on_a_gloo_group_until_it_is_destroyed(ranks):
    launch(on_a_gloo_group, ranks, backend=None)


def compiled(me):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def doubled_sum(tensor):
        tensor = tensor * 2
        direct(tensor)
        return tensor

    assert doubled_sum(me.own(4)).eq(2 * me.total).all()


def test_direct_call_compiles_without_a_graph_break():
    launch(compiled, 2)


def alone(me):
    me.check_sum()
    me.check_sum(dist.all_reduce)
    assert not mapped_segments()


def test_one_rank_needs_no_segment():
    launch(alone, 1)
