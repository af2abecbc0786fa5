"""Decodes the checkpoints of bitsandbytes' Adam, AdamW and Lion: 8-bit, 32-bit and paged."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import Rule
from hoststep._state import lookup

_WRAPPER = "__bnb_optimizer_quant_state__"
_MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}
_KEYS = {stem + n for stem in ("state", "qmap", "absmax", "max", "new_max") for n in _MOMENTS}
_BLOCK_SIZES = 256, 2048  # Older releases have the larger.
_NOT_SERVED = {"unorm_vec": "max_unorm, as LAMB has", "gnorm_vec": "percentile_clipping"}


def wrote(state: Mapping[str, Any], rule: Rule) -> bool:
    return _WRAPPER in state or ("state1" in state and "state1" not in rule.states)


def translate_group(saved: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """All of its optimizers save `betas` and `eps`, so their values must tell which one it was."""
    betas = saved.get("betas", ())
    if not (rule.sealed and rule.name in ("Adam", "AdamW", "Lion")):
        raise ValueError("it is from bitsandbytes, and only Adam, AdamW and Lion load those")
    if len(betas) != 2 or saved.get("alpha"):
        raise ValueError("it is from bitsandbytes' AdEMAMix")
    unused = {"alpha", "t_alpha", "t_beta3"}
    if rule.name == "Lion":
        # Its Adagrad and RMSprop have an eps. Its SGD keeps the dampening in beta2's place.
        if saved.get("eps") or betas[1] < 0.5:
            raise ValueError("it is from another of bitsandbytes' optimizers than Lion")
        return {key: value for key, value in saved.items() if key != "eps"}
    kept = {key: value for key, value in saved.items() if key not in unused}
    return kept | {"decoupled_weight_decay": True}  # Its Adam decays as its AdamW does.


def _decoded(param: Tensor, state: Mapping[str, Any], number: str) -> Tensor:
    held = lookup.find_shaped(state, f"state{number}", tuple(param.shape))
    if not held.is_contiguous():
        raise ValueError(
            "its state from bitsandbytes is not contiguous, and that package's versions and "
            "devices disagree on the order of such state"
        )
    if held.dtype is not torch.uint8:
        return held
    table = lookup.find_shaped(state, f"qmap{number}", (256,)).to(held.device, torch.float32)
    values = table.index_select(0, held.flatten().int())
    if f"max{number}" in state:  # Saved with block_wise=False.
        return values.mul_(lookup.read_number(state, f"max{number}")).view(held.shape)
    count, key = len(values), f"absmax{number}"
    blocks = getattr(state.get(key), "shape", None)
    size = next((n for n in _BLOCK_SIZES if blocks == (-(-count // n),)), _BLOCK_SIZES[0])
    scales = lookup.find_shaped(state, key, (-(-count // size),)).to(values)
    return values.mul_(scales.repeat_interleave(size)[:count]).view(held.shape)


def translate_state(param: Tensor, saved: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    state = dict(saved)
    if isinstance(state.get(_WRAPPER), Mapping):
        state |= state.pop(_WRAPPER)
    for key in state.keys() & _NOT_SERVED.keys():
        raise ValueError(f"bitsandbytes saved it with {_NOT_SERVED[key]}, which {rule.name} lacks")
    if ("state2" in state) != ("exp_avg_sq" in rule.states):
        raise ValueError(f"its state is from another of bitsandbytes' optimizers than {rule.name}")
    moments = {
        name: _decoded(param, state, n) for n, name in _MOMENTS.items() if name in rule.states
    }
    return {key: value for key, value in state.items() if key not in _KEYS} | moments
