"""The same training under this backend and under gloo."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import each_size, launch, launch_all
from tests.tools import linux_only

pytestmark = linux_only


def network(sparse=False):
    torch.manual_seed(0)
    layers = [nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 33), nn.Tanh(), nn.Linear(33, 3)]
    return nn.Sequential(nn.Embedding(20, 16, sparse=sparse), *layers)


def train(me, model, steps=5):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    generator = torch.Generator().manual_seed(me.rank)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randint(20, (8,), generator=generator)).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def assert_matches(me, ours, gloos):
    """Two terms have only one order. With more, gloo's differs from rank order."""
    exact = {"rtol": 0, "atol": 0} if me.ranks == 2 else {}
    torch.testing.assert_close(ours, gloos, **exact)
    assert not ours[1].equal(network()[1].weight)


def ddp(me):
    def plain(group):
        return DistributedDataParallel(network(), process_group=group)

    def many_buckets(group):
        return DistributedDataParallel(
            network(), process_group=group, bucket_cap_mb=0.001, gradient_as_bucket_view=True
        )

    def unused_parameter(group):
        model = network()
        model.unused = nn.Parameter(torch.ones(3))
        return DistributedDataParallel(model, process_group=group, find_unused_parameters=True)

    def sparse_gradient(group):
        return DistributedDataParallel(network(sparse=True), process_group=group)

    def python_hook(group):
        model = many_buckets(group)
        model.register_comm_hook(group, default_hooks.allreduce_hook)
        return model

    def hook_that_waits_in_a_callback(group):
        model = plain(group)
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return model

    gloo = dist.new_group(backend="gloo")
    for wrap in (
        plain,
        many_buckets,
        unused_parameter,
        sparse_gradient,
        python_hook,
        hook_that_waits_in_a_callback,
    ):
        ours = train(me, wrap(None))
        assert_matches(me, ours, train(me, wrap(gloo)))
        dist.broadcast(first_ranks := ours[1].detach().clone(), src=0)
        assert first_ranks.equal(ours[1])


def ddp_with_uneven_inputs(me):
    results = []
    for group in (None, dist.new_group(backend="gloo")):
        model = DistributedDataParallel(network(), process_group=group)
        with model.join():
            results.append(train(me, model, steps=2 + me.rank))
    assert_matches(me, *results)


def train_sharded(me, mesh):
    model = network()
    for module in (model[1], model[3], model):
        fully_shard(module, mesh=mesh)
    weights = train(me, model)
    norm = nn.utils.clip_grad_norm_(weights, 1.0)
    return [weight.full_tensor() for weight in weights] + [norm.full_tensor()]


def fsdp2(me):
    gloos = train_sharded(me, DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu"))
    assert_matches(me, train_sharded(me, init_device_mesh("cpu", (me.ranks,))), gloos)
    if me.ranks == 4:  # Replicas of shards, between which gradients are allreduced.
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        assert mesh.get_group("replicate").name() == "hoststep"
        assert_matches(me, train_sharded(me, mesh), gloos)


@each_size
def test_ddp_matches_gloo(ranks):
    checks = [ddp, ddp_with_uneven_inputs]
    launch_all(checks, ranks)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 needs CUDA before torch 2.6")
@each_size
def test_fsdp2_matches_gloo(ranks):
    launch(fsdp2, ranks)
