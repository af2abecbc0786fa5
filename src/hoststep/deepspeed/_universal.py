"""Readies a ZeRO checkpoint with int8 state for DeepSpeed's universal format."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from hoststep._kernels import State
from hoststep._state import conversion, lookup

_MOMENTS = {"exp_avg": State(), "exp_avg_sq": State(nonnegative=True)}
"""All that DeepSpeed's converter reads."""
_OF_A_RANK = "*optim_states.pt"


def _widen(state: dict[str, Any]) -> None:
    for name, declared in _MOMENTS.items():
        keys = lookup.keys_of(name)
        if keys.codes in state and name not in state:
            like = torch.empty(state[keys.codes].shape, dtype=torch.float32, device="cpu")
            format, found = lookup.find_moment(like, state, name, declared)
            state[name] = conversion.decode(like, format, found, like.device)
            del state[keys.codes], state[keys.scales]


def widen_checkpoint(folder: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    """Copies a ZeRO checkpoint to the new folder `output`, with Adam's int8 moments as fp32.

    DeepSpeed's ds_to_universal cuts moments by element, which int8's blocks do not allow. `folder`
    is the one that it would be given. As DeepSpeed does, this unpickles the files: trust them.
    """
    files = sorted(Path(folder).glob(_OF_A_RANK))
    if not files:
        raise FileNotFoundError(f"{folder} has no {_OF_A_RANK}; give the folder of one tag")
    shutil.copytree(folder, output, ignore=shutil.ignore_patterns(*(file.name for file in files)))
    for file in files:
        saved = torch.load(file, map_location="cpu", weights_only=False)
        zero = saved["optimizer_state_dict"]
        # Stages 1 and 2 use the first key, and stage 3 the second.
        inner = zero.get("base_optimizer_state") or zero["optimizer_state_dict"]
        for state in inner["state"].values():
            _widen(state)
        torch.save(saved, Path(output, file.name))
