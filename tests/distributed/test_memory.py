"""Tensors whose memory cannot be read or written. One rank has one, or all do."""

import itertools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from hoststep.distributed import _segment
from hoststep.distributed._channel import Channel
from tests.distributed.ranks import direct, launch, launch_all, mapped_segments
from tests.tools import linux_only

pytestmark = linux_only
FREED, OVERLAPS = "storage has been freed or is too small", "single memory location"


def waiting(tensor, group=None):
    dist.all_reduce(tensor, group=group, async_op=True).wait()


def coalesced(tensor, group=None):
    """The sound tensor before it must not be written either."""
    first = torch.ones(3, dtype=tensor.dtype)
    try:
        (group or dist.group.WORLD).allreduce_coalesced([first, tensor]).wait()
    except RuntimeError:
        assert first.eq(1).all()
        raise


CALLS = (direct, dist.all_reduce, waiting, coalesced)


def shrunk(tensor, size=0):
    tensor.untyped_storage().resize_(size)
    return tensor


def unreadable_tensors(dtype):
    """Each has eight elements."""

    def ones(length=8):
        return torch.ones(length, dtype=dtype)

    shrunk((sparse := ones().to_sparse())._values())
    return [
        (shrunk(ones()), FREED),
        (shrunk(ones(), 8 * dtype.itemsize - 1), FREED),
        (shrunk(ones(10)[2:]), FREED),
        (shrunk(ones(10)[2:], 9 * dtype.itemsize), FREED),
        (shrunk(ones(16)[::2], 14 * dtype.itemsize), FREED),
        (shrunk(torch._neg_view(ones())), FREED),
        (AsyncCollectiveTensor(shrunk(ones())), FREED),
        (sparse, FREED),
        (torch._efficientzerotensor(8, dtype=dtype), "ZeroTensor"),
        (torch._efficientzerotensor(10, dtype=dtype)[2:], "ZeroTensor"),
    ]


def unreadable(me):
    for all_reduce, dtype in itertools.product(CALLS, (torch.float32, torch.int64)):
        for tensor, reason in unreadable_tensors(dtype):
            sound = me.own(8, dtype=dtype)
            for mine in (tensor, tensor if me.is_last else sound):
                assert reason in error_of(all_reduce, mine)
            assert sound.eq(me.rank + 1).all()
        me.check_sum()


def error_of(all_reduce, tensor):
    try:
        all_reduce(tensor)
    except DistBackendError as error:
        return str(error)
    return "no error"


def overlapping(me):
    """torch's own copy does not notice these windows."""
    for all_reduce in CALLS:
        tensor = me.own(5).unfold(0, 2, 1) if me.is_last else me.own(4, 2)
        if me.is_last or all_reduce is coalesced:
            assert OVERLAPS in error_of(all_reduce, tensor)
            assert tensor.eq(me.rank + 1).all()
        else:
            all_reduce(tensor)
            assert tensor.eq(me.total).all()
        me.check_sum()


def aliases_in_one_call(me):
    tensor = me.own(8)
    tensors = [tensor[:6], tensor[2:]] if me.rank else [me.own(6)] * 2
    dist.group.WORLD.allreduce_coalesced(tensors).wait()
    assert all(each.eq(me.total).all() for each in tensors)


def wrapper_with_an_offset(me):
    """Its `data_ptr()` is the offset, and not 0."""
    direct(AsyncCollectiveTensor(tensor := me.own(10)[2:]))
    assert tensor.eq(me.total).all()


def freed_in_the_queue(me):
    first, second = me.own(8), me.own(8)
    if me.rank:
        me.wait_for("freed", [0])
    works = [dist.all_reduce(tensor, async_op=True) for tensor in (first, second)]
    if me.rank == 0:
        shrunk(second)
        me.announce("freed")
    with pytest.raises(DistBackendError, match=FREED):
        works[1].wait()
    assert first.eq(me.total).all()
    me.check_sum()


def start_and_then_free(me, tensor, size=0):
    """Rank 0 resizes its storage while its call waits for the others."""
    if me.rank:
        me.wait_for("freed", [0])
        return dist.all_reduce(tensor, async_op=True)
    with mock.patch.object(Channel, "_check_peers") as stalled:
        work = dist.all_reduce(tensor, async_op=True)
        while not stalled.called:
            time.sleep(0.001)
    time.sleep(0.005)  # Into its next sleep, so that a peer wakes it.
    shrunk(tensor, size)
    me.announce("freed")
    return work


def freed_while_waiting(me):
    for dtype, size in ((torch.float32, 0), (torch.float32, 2**23), (torch.int32, 0)):
        me.init()
        work = start_and_then_free(me, me.own(2**20, dtype=dtype), size)
        with pytest.raises(DistBackendError, match="rank 0 was" if me.rank else "during the call"):
            work.wait()
        me.meet("checked")
        dist.destroy_process_group()


def strided_and_freed_while_waiting(me):
    work = start_and_then_free(me, tensor := me.own(16)[::2])
    if me.rank:
        assert work.wait() and tensor.eq(me.total).all()
    else:
        with pytest.raises(DistBackendError, match=FREED):
            work.wait()
    me.check_sum()


def without_shared_memory(me):
    if me.is_last:
        _segment.DIRECTORY = str(me.directory)  # As on another host.
    cases = [("gloo", direct), *(("hoststep", all_reduce) for all_reduce in CALLS)]
    for backend, all_reduce in cases:
        me.init(backend)
        direct(tensor := torch._neg_view(-me.own(8)) if me.rank else me.own(8))
        assert tensor.eq(me.total).all() and not mapped_segments()
        me.meet("summed")
        if me.is_last:
            assert FREED in error_of(all_reduce, shrunk(me.own(8)))
        else:
            with pytest.raises(RuntimeError, match="by peer"):
                all_reduce(me.own(8))
        me.meet("checked")
        dist.destroy_process_group()


def test_unusable_tensors_leave_the_group_usable():
    checks = [
        unreadable,
        overlapping,
        aliases_in_one_call,
        wrapper_with_an_offset,
        freed_in_the_queue,
        strided_and_freed_while_waiting,
    ]
    launch_all(checks, 3)


def test_storage_freed_during_a_call_fails_the_group():
    launch(freed_while_waiting, 2, backend=None)


def test_unusable_tensor_fails_a_group_that_uses_gloo():
    launch(without_shared_memory, 2, backend=None)
