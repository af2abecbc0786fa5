"""Writes `4c82ee1.pt`: optimizers as that release pickled and saved them, and their next step.

Run it with that commit's `src` on PYTHONPATH. A fixture's worth is that it is old.
"""

import pickle
from pathlib import Path

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import hoststep
import hoststep.deepspeed

FILE = Path(__file__).parent / "4c82ee1.pt"
F32, BF16, INT8 = torch.float32, torch.bfloat16, torch.int8
RECIPES = {
    "AdamW": (F32, {}),
    "AdamW bf16 int8": (BF16, {"state_dtype": INT8}),
    "Adam amsgrad int8": (F32, {"amsgrad": True, "state_dtype": INT8}),
    "Adam amsgrad bf16": (F32, {"amsgrad": True, "state_dtype": BF16}),
    "Adagrad": (F32, {"lr_decay": 0.5}),
    "Lamb": (F32, {"max_grad_norm": 1.0}),
    "Lion": (F32, {}),
    "SGD": (F32, {"momentum": 0.9}),
}
DEEPSPEED = [
    *("DeepSpeedCPUAdam", "DeepSpeedCPULion", "DeepSpeedCPUAdagrad"),
    *("FusedAdam", "FusedLion", "FusedLamb"),
]


def make_model(dtype=F32):
    torch.manual_seed(0)
    return torch.nn.Linear(65, 2).to(dtype)


def build(name, model):
    if name in DEEPSPEED:
        return getattr(hoststep.deepspeed, name)(model.parameters(), lr=0.01)
    return getattr(hoststep, name.split()[0])(model.parameters(), lr=0.01, **RECIPES[name][1])


def take_step(optimizer, count):
    """Gives the weights at full precision."""
    params = optimizer.param_groups[0]["params"]
    for param in params:
        param.grad = (torch.arange(param.numel()) * count + 1).sin().view_as(param).to(param.dtype)
    optimizer.step()
    optimizer.zero_grad()
    copies = [param.detach().clone() for param in params]
    return optimizer.master_weights() if hasattr(optimizer, "master_weights") else copies


def record(name):
    model = make_model(RECIPES.get(name, [F32])[0])
    optimizer = build(name, model)
    optimizer.param_groups[0]["params"].reverse()  # So that no ordinal is its weight's position.
    take_step(optimizer, 1)
    optimizer.param_groups[0]["params"].reverse()
    take_step(optimizer, 2)
    named = {
        flat: get_optimizer_state_dict(
            model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat)
        )
        for flat in ((False, True) if "Adam" in name and name in RECIPES else ())
    }
    saved = pickle.dumps({"optimizer": optimizer, "model": model.state_dict(), "named": named})
    return {"pickle": saved, "next": take_step(optimizer, 3)}


if __name__ == "__main__" and not FILE.exists():
    torch.save({name: record(name) for name in (*RECIPES, *DEEPSPEED)}, FILE)
