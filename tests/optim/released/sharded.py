"""Writes `25340e8/`: int8 state that two ranks of that release saved, and their next step.

Run it in this folder, under `torchrun --nproc-per-node 2`, with that commit's `src` on PYTHONPATH.
"""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import hoststep

FOLDER = Path(__file__).parent / "25340e8"
RECORD = FOLDER / "record.pt"


def _wave(shape, count):
    return (torch.arange(shape.numel()) * count + 1.0).sin().view(shape).bfloat16()


def build():
    mesh, model = init_device_mesh("cpu", (dist.get_world_size(),)), torch.nn.ParameterList()
    for dim in range(2):
        model.append(distribute_tensor(_wave(torch.Size((7, 61)), 5), mesh, [Shard(dim)]))
    return model, hoststep.AdamW(model.parameters(), lr=0.01, state_dtype=torch.int8)


def step(optimizer, count):
    """Gives the weights at full precision."""
    for param in optimizer.param_groups[0]["params"]:
        grad = _wave(param.shape, count) * torch.arange(1, 8).view(7, 1)
        param.grad = distribute_tensor(grad, param.device_mesh, param.placements)
    optimizer.step()
    optimizer.zero_grad()
    return [weight.full_tensor().clone() for weight in optimizer.master_weights()]


def moments(optimizer):
    states = optimizer.state_dict(portable=True)["state"]
    names = "exp_avg", "exp_avg_sq"
    return {f"{i}.{name}": states[i][name].full_tensor().clone() for i in states for name in names}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model, optimizer = build()
    for count in (1, 2):
        step(optimizer, count)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=f"{FOLDER.name}/checkpoint")
    record = {"moments": moments(optimizer), "next": step(optimizer, 3)}
    if dist.get_rank() == 0:
        torch.save(record, RECORD)
    dist.destroy_process_group()
