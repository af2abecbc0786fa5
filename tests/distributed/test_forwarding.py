"""gloo must never be called with the GIL held. A failure here is a hang."""

import inspect
import re
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import launch, launch_all
from tests.tools import linux_only

pytestmark = linux_only
# Newer releases of torch rename these two.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def gathers_and_scatters(me):
    for i in range(3000):
        all_gather(gathered := torch.empty(2), me.own(1) + i)
        reduce_scatter(share := torch.empty(1), gathered * (me.rank + 1))
        assert share.item() == me.total * (me.rank + 1 + i)


@pytest.mark.exhaustive
def test_thousands_of_gathers_and_scatters():
    launch(gathers_and_scatters, 2)


def make_gloo_want_the_gil(me, event):
    """Returns while a gloo thread of rank 1 is freeing a tensor, with its queue locked."""
    if me.rank == 0:
        me.wait_for(event, [1])
        dist.broadcast(me.own(1), src=0)
        return
    freeing = threading.Event()

    def linger():
        freeing.set()
        time.sleep(0.1)

    weakref.finalize(tensor := me.own(1), linger)
    dist.broadcast(tensor, src=0, async_op=True)
    del tensor
    me.announce(event)
    freeing.wait()


def ddp_start_up(me):
    model = torch.nn.Linear(2, 2)
    DistributedDataParallel(model)  # The first one spends longer on imports than gloo lingers.
    make_gloo_want_the_gil(me, "dropped")
    torch.nn.init.constant_(model.weight, me.rank + 1)
    assert DistributedDataParallel(model).module.weight.eq(1).all()


def sharding_collectives(me):
    make_gloo_want_the_gil(me, "before gathering")
    all_gather(gathered := torch.empty(2), me.own(1))
    make_gloo_want_the_gil(me, "before scattering")
    reduce_scatter(share := torch.empty(1), gathered)
    assert share.item() == 2 * (me.rank + 1)


def every_collective_is_overridden(me):
    """The header lists the names that C++ looks up before it keeps the GIL and calls gloo."""
    (header,) = Path(torch.__file__).parent.glob("include/torch/csrc/**/PyProcessGroup.hpp")
    text = re.sub(r"//.*|/\*.*?\*/", "", header.read_text())
    methods = re.findall(r"intrusive_ptr<Work> \w+\([^;{]*override \{([^}]*)", text)
    assert len(methods) >= 8
    for body in methods:
        (name,) = re.search(r'ProcessGroup(?:,\s*|\*>\(this\),\s*")(\w+)', body).groups()
        assert inspect.isfunction(getattr(dist.group.WORLD, name).__func__), name
    assert not hasattr(dist.group.WORLD, "no_such_collective")


def test_collectives_release_the_gil():
    launch_all([ddp_start_up, sharding_collectives, every_collective_is_overridden], 2)
