"""A small model, ways to shard it, and comparisons of whole tensors."""

from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import hoststep
from tests.optim.catalogue import parameters

OPTIMIZERS = ["Adam", "AdamW", "Adagrad", "Lion", "Lamb", "SGD"]
BF16, INT8 = torch.bfloat16, torch.int8


def usual_options(name):
    return {"lr": 0.01, "weight_decay": 0.1} | ({"momentum": 0.9} if name == "SGD" else {})


def build(name, params, library=None, **options):
    """With `library=torch.optim`, ours stands in only for what torch lacks."""
    kind = getattr(library, name, None) or getattr(hoststep, name)
    return kind(params, **usual_options(name) | options)


@cache
def mesh(*shape):
    names = ("outer", "inner")[: len(shape)] or ("all",)
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def make_model(dtype=torch.float32):
    """No layer divides evenly by 2 or 3, and the last leaves all ranks but one with nothing."""
    torch.manual_seed(0)
    layers = nn.Linear(19, 37), nn.Tanh(), nn.Linear(37, 11), nn.Tanh(), nn.Linear(11, 1)
    return nn.Sequential(*layers).to(dtype)


def shard(model, over=None, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=over or mesh(), **options)
    return model


def loss_on(model, step, rank):
    batch = torch.randn(8, 19, generator=torch.Generator().manual_seed(100 * step + rank))
    prediction = model(batch.to(next(model.parameters()).dtype))
    return (prediction.float() - 3 * batch[:, :1]).square().mean()


def train(model, optimizer, steps):
    """Each rank has its own batches."""
    for step in steps:
        loss_on(model, step, dist.get_rank()).backward()
        optimizer.step()
        optimizer.zero_grad()


def spread(tensor, over, placements):
    """Every rank has the whole tensor, and keeps its part."""
    return distribute_tensor(tensor.clone(), over, placements, src_data_rank=None)


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.detach().clone()
    if tensor.dtype is torch.int16:  # gloo has no such type.
        return tensor.int().full_tensor().short()
    return tensor.detach().full_tensor().clone()


def snapshot(optimizer):
    """Copies of the whole weights and state, by position and key."""
    return {
        f"{position}.{key}": whole(value)
        for position, param in enumerate(parameters(optimizer))
        for key, value in {"weight": param, **optimizer.state.get(param, {})}.items()
        if isinstance(value, torch.Tensor)
    }


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-6)


def assert_same_on_all_ranks(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    for other in everyone:
        assert_equal(other, value)
