"""What a test of the allreduce gets on each rank."""

import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hoststep.distributed
from tests.ranks import run_to_the_end

each_size = pytest.mark.parametrize("ranks", [2, 3, pytest.param(4, marks=pytest.mark.exhaustive)])
# Before this, torch does not tell a group that it is being destroyed.
has_shutdown = pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "shutdown"), reason="needs ProcessGroup.shutdown"
)
direct = hoststep.distributed.all_reduce


class Rank:
    """What a test's function receives. Its signals go through files, not through the product."""

    def __init__(self, rank, ranks, directory):
        self.rank, self.ranks, self.directory = rank, ranks, Path(directory)
        self.is_last = rank == ranks - 1
        self.total = ranks * (ranks + 1) // 2
        self._inits = 0

    def init(self, backend="hoststep"):
        self._inits += 1
        store = (self.directory / f"store-{self._inits}").as_uri()
        dist.init_process_group(backend, store, rank=self.rank, world_size=self.ranks)

    def own(self, *shape, dtype=torch.float32):
        """A tensor whose sum over the ranks is `total`."""
        return torch.full(shape, self.rank + 1, dtype=dtype)

    def check_sum(self, all_reduce=direct, group=None):
        tensor = self.own(100)
        all_reduce(tensor, group=group)
        assert tensor.eq(self.total).all()

    def announce(self, event):
        (self.directory / f"{self._inits} {event} {self.rank}").touch()

    def wait_for(self, event, ranks):
        while not all(
            (self.directory / f"{self._inits} {event} {rank}").exists() for rank in ranks
        ):
            time.sleep(0.005)

    def meet(self, event):
        self.announce(event)
        self.wait_for(event, range(self.ranks))


def group_with_timeout(seconds, backend="hoststep"):
    """Set-up has longer, so that a busy machine cannot fail it."""
    group = dist.new_group(backend=backend)
    direct(torch.zeros(1), group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)
    return group


def mapped_segments():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [
        line.split(maxsplit=5)[5] for line in lines if "/hoststep-" in line and " rw-s " in line
    ]


def _main(rank, ranks, directory, function, backend, arguments):
    warnings.filterwarnings("error", "hoststep")  # No test passes by falling back to gloo.
    me = Rank(rank, ranks, directory)
    if backend:
        me.init(backend)
    function(me, *arguments)
    if dist.is_initialized():
        dist.destroy_process_group()


def _in_turn(me, checks):
    for check in checks:
        me.init()
        check(me)
        me.meet("checked")
        if dist.is_initialized():
            dist.destroy_process_group()


def launch_all(checks, ranks):
    """Each check has a new default group in the same processes. A traceback says which failed."""
    launch(_in_turn, ranks, checks, backend=None)


def launch(function, ranks, *arguments, backend="hoststep", killed=()):
    """Fails unless every rank returns, but for those that are meant to be `killed`."""
    with tempfile.TemporaryDirectory() as directory:
        run_to_the_end(ranks, _main, directory, function, backend, arguments, killed=killed)
