import gc
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, ReduceOp
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import (
    direct,
    each_size,
    group_with_timeout,
    has_shutdown,
    launch,
    launch_all,
)
from tests.tools import linux_only

# The default timeout is 30 minutes, so a fault that only it would end fails the launch.
pytestmark = linux_only


def waiting(tensor, group=None):
    dist.all_reduce(tensor, group=group, async_op=True).wait()


CALLS = (direct, dist.all_reduce, waiting)


def assert_broken(me, group, reason):
    for all_reduce in CALLS:
        for dtype in (torch.float32, torch.int64):
            with pytest.raises(DistBackendError, match=reason):
                all_reduce(tensor := me.own(5, dtype=dtype), group=group)
            assert tensor.eq(me.rank + 1).all()


def signal_soon(number):
    threading.Timer(0.1, os.kill, (os.getpid(), number)).start()


def killed_peer(me):
    """It dies in the middle of a stream of large calls, and a child of its own outlives it."""
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=dist.new_group())
    gloo = group_with_timeout(1000, "gloo")
    me.meet("ready")
    if me.is_last:
        if os.fork() == 0:
            while me.directory.exists():
                time.sleep(0.02)
            os._exit(0)
        signal_soon(signal.SIGKILL)
    reason = f"rank {me.ranks - 1} has exited"
    with pytest.raises(DistBackendError, match=reason):
        while True:
            direct(tensor := me.own(10**6))
            assert tensor.eq(me.total).all()
    assert_broken(me, None, reason)
    with pytest.raises(DistBackendError, match=reason):
        direct(me.own(1), gloo)
    with pytest.raises(RuntimeError, match=reason):
        model(torch.ones(2)).sum().backward()


@each_size
def test_killed_peer(ranks):
    launch(killed_peer, ranks, killed=[ranks - 1])


def peer_that_left(me):
    me.check_sum()
    world = dist.group.WORLD
    if me.rank == 0:
        dist.destroy_process_group()
        with pytest.raises(DistBackendError, match="has been destroyed"):
            direct(me.own(1), world)
    else:
        assert_broken(me, None, "rank 0 has exited or destroyed the group")


def stuck_peer(me):
    reason = f"timed out waiting for rank {me.ranks - 1}"
    for turn, all_reduce in enumerate(CALLS):
        group = group_with_timeout(0.2, "gloo" if all_reduce is direct else "hoststep")
        if not me.is_last:
            with pytest.raises(DistBackendError, match=reason):
                all_reduce(me.own(5), group=group)
        me.meet(turn)
        # The late rank must not take what the others left behind for a sum.
        with pytest.raises(DistBackendError, match=reason):
            all_reduce(me.own(5), group=group)
    assert_broken(me, group, reason)
    me.check_sum()
    if not me.is_last:
        with pytest.raises(DistBackendError, match=reason):
            dist.group.WORLD.allreduce(me.own(5), timeout=timedelta(seconds=0.1)).wait()


def slow_peer(me):
    """The others sleep, and then finish."""
    me.check_sum()
    tensor = me.own(10**6)
    time.sleep(0.6 * me.is_last)
    before = time.thread_time()
    direct(tensor)
    assert time.thread_time() - before < 0.15
    assert tensor.eq(me.total).all()


def interrupted(me):
    """Rank 0 gets Ctrl-C, while all wait for the last rank."""
    for turn, all_reduce in enumerate([*CALLS, None]):
        group = dist.new_group()
        model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
        loss = model(me.own(2)).sum()
        me.check_sum(group=group)
        if me.rank == 0:
            expected = pytest.raises(KeyboardInterrupt)
            signal_soon(signal.SIGINT)
        else:
            expected = pytest.raises(RuntimeError, match="rank 0 was interrupted")
        if not me.is_last:
            with expected:
                all_reduce(me.own(5), group=group) if all_reduce else loss.backward()
        me.meet(turn)
        assert_broken(me, group, "rank 0 was interrupted")


def disagreements(me):
    def sparse(length):
        return me.own(length).to_sparse()

    usual = (me.own(8), ReduceOp.SUM)
    for others, last in [
        (usual, (me.own(9), ReduceOp.SUM)),
        (usual, (me.own(0), ReduceOp.SUM)),
        (usual, (me.own(10**6), ReduceOp.SUM)),
        (usual, (me.own(16, dtype=torch.bfloat16), ReduceOp.SUM)),
        (usual, (me.own(8, dtype=torch.int32), ReduceOp.SUM)),
        (usual, (me.own(8), ReduceOp.AVG)),
        (usual, (me.own(8), ReduceOp.MAX)),
        (usual, (me.own(8), ReduceOp.BAND)),
        (usual, (sparse(8), ReduceOp.SUM)),
        ((sparse(8), ReduceOp.SUM), (sparse(9), ReduceOp.SUM)),
        ((me.own(8), ReduceOp.MIN), (me.own(8), ReduceOp.MAX)),
        ((me.own(8).half(), ReduceOp.SUM), (me.own(8).bfloat16(), ReduceOp.SUM)),
    ]:
        tensor, op = last if me.is_last else others
        for async_op in (False, True):
            with pytest.raises(DistBackendError, match="disagree"):
                dist.all_reduce(tensor, op, async_op=async_op).wait()
            assert tensor.to_dense().eq(me.rank + 1).all()
            me.check_sum()
    for group in (None, dist.new_group(backend="gloo")):
        with pytest.raises(DistBackendError, match=r"rank 0 has SUM of 1 torch.float32; .* of 2 "):
            direct(me.own(me.rank + 1), group)


def undefined_operations(me):
    for tensor, op in [
        (me.own(3, dtype=torch.int64), ReduceOp.AVG),
        (me.own(3), ReduceOp.BXOR),
        (me.own(3).to_sparse(), ReduceOp.MAX),
        (me.own(3), dist._make_nccl_premul_sum(2.0)),
    ]:
        with pytest.raises(DistBackendError, match="cannot take"):
            dist.all_reduce(tensor, op)
        assert tensor.to_dense().eq(me.rank + 1).all()
    me.check_sum()


def unwritable_tensor(me):
    if me.rank == 0:
        with pytest.raises(DistBackendError, match="single memory location"):
            direct(me.own(1).expand(100))
    else:
        me.check_sum()
    me.check_sum()


def failure_on_one_rank(me):
    """Its next call must not be paired with the call that the others are still in."""
    if me.rank == 0:
        with pytest.raises(RuntimeError, match="allocate"):
            direct(torch.ones(1).expand(2**58))
    assert_broken(me, None, "rank 0 was interrupted, or failed")


def aborted(me):
    if me.rank == 0:
        work = dist.all_reduce(me.own(5), async_op=True)
        dist.group.WORLD.abort()
        with pytest.raises(DistBackendError):
            work.wait()
    me.meet("aborted")
    if me.rank:
        assert_broken(me, None, "rank 0 was interrupted")


def forked_child(me):
    gc.collect()  # A child that collects an old gloo group hangs, joining threads it does not have.
    me.check_sum(waiting)
    if (child := os.fork()) == 0:
        try:
            assert_broken(me, None, "forked process")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    me.check_sum()


@each_size
def test_faults(ranks):
    checks = [
        stuck_peer,
        slow_peer,
        interrupted,
        disagreements,
        undefined_operations,
        unwritable_tensor,
        failure_on_one_rank,
        forked_child,
    ]
    launch_all(checks, ranks)


@has_shutdown
@each_size
def test_destroyed_and_aborted_groups(ranks):
    launch_all([peer_that_left, aborted], ranks)


_EXIT_WITH_A_CALL_PENDING = """
import os, sys, torch, torch.distributed as dist, hoststep.distributed
child = os.fork()
dist.init_process_group("hoststep", sys.argv[1], rank=int(child > 0), world_size=2)
dist.all_reduce(torch.ones(1), async_op=True).wait()
if child:
    sys.exit(os.waitpid(child, 0)[1] != 0)
dist.all_reduce(torch.ones(1), async_op=True)
"""


def test_interpreter_exits_cleanly_with_a_call_pending(tmp_path):
    command = [sys.executable, "-c", _EXIT_WITH_A_CALL_PENDING, (tmp_path / "store").as_uri()]
    subprocess.run(command, check=True, timeout=120)
