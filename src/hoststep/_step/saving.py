"""Turns torch's `state_dict()` of live state into a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import Rule
from hoststep._placement.checks import Naming
from hoststep._step import sharding, stored
from hoststep._step.loading import STORAGE_OPTIONS, Groups, parameters
from hoststep._step.options import plain
from hoststep._step.storage import BLOCK_LAYOUT_KEY, ORDINAL_KEY, RESIDUAL_KEY


def plain_groups(groups: Groups) -> list[dict[str, Any]]:
    """So that `torch.load(weights_only=True)` reads them, and torch.distributed can gather them."""

    def as_saved(name: str, value: Any) -> Any:
        if name == "state_dtype" and value is not None:
            return "torch." + str(value).removeprefix("torch.")
        return value if name == "params" else plain(value)

    return [{name: as_saved(name, value) for name, value in group.items()} for group in groups]


def make_checkpoint(
    groups: Groups, checkpoint: dict[str, Any], ordinals: Mapping[Tensor, int]
) -> dict[str, Any]:
    state = dict(checkpoint["state"])
    for _, param, key, _ in parameters(groups, checkpoint["param_groups"]):
        saved: Any = state.get(key)
        if not isinstance(saved, dict) or "step" not in saved:
            continue
        if param in ordinals:
            saved = {ORDINAL_KEY: ordinals[param]} | saved
        if sharding.is_sharded(saved.get(RESIDUAL_KEY)):  # torch.distributed cannot gather int16.
            saved = saved | {RESIDUAL_KEY: state[key][RESIDUAL_KEY].int()}
        state[key] = saved
    return checkpoint | {"state": state, "param_groups": plain_groups(checkpoint["param_groups"])}


def _decoded(param: Tensor, saved: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    moments = [
        n for n, state in rule.states.items() if state.per == "element" and stored.holds(saved, n)
    ]
    dropped = {RESIDUAL_KEY, ORDINAL_KEY, BLOCK_LAYOUT_KEY}.union(*map(stored.keys_of, moments))
    decoded = {key: value for key, value in saved.items() if key not in dropped}
    for name in moments:
        format, found = stored.find_moment(param, saved, name, rule.states[name])
        narrow = len(found) > 1 or found[0].dtype.to_real().itemsize < torch.float32.itemsize
        decoded[name] = (
            stored.decode_moment(param, saved, format, found, found[0].device)
            if narrow
            else found[0]
        )
    return decoded


def make_portable(groups: Groups, checkpoint: dict[str, Any], rule: Rule) -> dict[str, Any]:
    """The checkpoint as torch.optim would have stored it."""
    state = dict(checkpoint["state"])
    for _, param, key, name in parameters(groups, checkpoint["param_groups"]):
        if "step" in checkpoint["state"].get(key, {}):
            with Naming(name):
                state[key] = _decoded(param, checkpoint["state"][key], rule)
    saved_groups = [
        {name: value for name, value in group.items() if name not in STORAGE_OPTIONS}
        for group in plain_groups(checkpoint["param_groups"])
    ]
    return checkpoint | {"state": state, "param_groups": saved_groups}
