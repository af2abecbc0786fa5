"""Setting shared memory up, doing without it, and leaving none behind."""

import errno
import os
import signal
import stat
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from hoststep.distributed import _segment
from tests.distributed.ranks import direct, each_size, launch, mapped_segments
from tests.tools import linux_only

pytestmark = linux_only


def private_and_nameless(me):
    os.umask(0)
    me.init()
    (mapping,) = mapped_segments()
    assert mapping.startswith("/dev/shm/") and mapping.endswith("(deleted)")
    descriptors = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    status = next(path for path in descriptors if os.readlink(path) == mapping).stat()
    assert stat.S_IMODE(status.st_mode) == 0o600
    assert status.st_size <= me.ranks * 16 * 2**20
    assert status.st_blocks * 512 >= status.st_size  # All reserved, so no write can fault.
    dist.destroy_process_group()
    assert not mapped_segments()


@each_size
def test_segment_is_private_nameless_and_released(ranks):
    launch(private_and_nameless, ranks, backend=None)


def ends(me, directory, kill):
    _segment.DIRECTORY = directory
    me.init()
    me.check_sum()
    assert mapped_segments()[0].startswith(directory)
    if kill:
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(0)


@each_size
@pytest.mark.parametrize("kill", [False, True])
def test_nothing_is_left_behind(ranks, kill, tmp_path):
    launch(ends, ranks, str(tmp_path), kill, backend=None, killed=range(ranks * kill))
    assert not list(tmp_path.iterdir())


def kernel_refuses_the_size(me, patch):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    patch.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, limits[1]))


def one_rank_finds_it_full(me, patch):
    if me.is_last:
        full = OSError(errno.ENOSPC, "full")
        patch.enter_context(mock.patch("os.posix_fallocate", side_effect=full))


def no_directory(me, patch):
    patch.enter_context(mock.patch.object(_segment, "DIRECTORY", _segment.DIRECTORY + "/missing"))


def another_host(me, patch):
    if me.is_last:
        patch.enter_context(mock.patch.object(_segment, "DIRECTORY", str(me.directory)))


def another_system(me, patch):
    if me.is_last:
        patch.enter_context(mock.patch("sys.platform", "darwin"))


def uses_gloo(me, obstacle, warning, directory):
    _segment.DIRECTORY = directory
    for backend, calls in (("hoststep", [direct, dist.all_reduce]), ("gloo", [direct])):
        with ExitStack() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            obstacle(me, patch)
            me.init(backend)
            for all_reduce in calls:
                me.check_sum(all_reduce)
                base = me.own(10)
                all_reduce(tensor := base[::2] if me.rank else base[::2].clone())
                assert tensor.eq(me.total).all() and base[1::2].eq(me.rank + 1).all()
            summed = functional.all_reduce_coalesced(
                [me.own(2), me.own(3)], "sum", dist.group.WORLD
            )
            assert all(tensor.eq(me.total).all() for tensor in summed)
        messages = [str(each.message) for each in caught if "hoststep" in str(each.message)]
        assert [warning in message for message in messages] == [True] * bool(warning), messages
        assert not mapped_segments()
        me.meet("checked")
        dist.destroy_process_group()


@each_size
@pytest.mark.parametrize(
    ("obstacle", "warning"),
    [
        (kernel_refuses_the_size, "--shm-size"),
        (one_rank_finds_it_full, "--shm-size"),
        (no_directory, "--shm-size"),
        (another_system, "needs Linux"),
        (another_host, None),
    ],
)
def test_all_ranks_fall_back_together(obstacle, warning, ranks, tmp_path):
    launch(uses_gloo, ranks, obstacle, warning, str(tmp_path), backend=None)
    assert not list(tmp_path.iterdir())
