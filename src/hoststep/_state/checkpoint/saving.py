"""Turns torch's `state_dict()` of live state into a checkpoint."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import Rule
from hoststep._options import SHARED, plain
from hoststep._placement import shards
from hoststep._placement.checks import Naming
from hoststep._state import conversion, stored
from hoststep._state.checkpoint import partial_loads
from hoststep._state.checkpoint.loading import STORAGE_OPTIONS, Groups, parameters
from hoststep._state.tensors import BLOCK_LAYOUT_KEY, ORDINAL_KEY, RESIDUAL_KEY

_State = Mapping[str, Any]


def plain_groups(groups: Groups, options: Container[str]) -> list[dict[str, Any]]:
    """So that `torch.load(weights_only=True)` reads them, and torch.distributed can gather them."""

    def as_saved(name: str, value: Any) -> Any:
        if name == "state_dtype" and value is not None:
            return "torch." + str(value).removeprefix("torch.")
        # Other keys are the user's, but a scheduler fills some with copies of NumPy's numbers.
        is_number = getattr(value, "shape", None) == ()
        return plain(value) if name in options or is_number else value

    return [{name: as_saved(name, value) for name, value in group.items()} for group in groups]


def _converted(
    groups: Groups,
    checkpoint: dict[str, Any],
    rules: Sequence[Rule],
    convert: Callable[[Tensor, _State, Rule], _State],
) -> dict[str, Any]:
    states = dict(checkpoint["state"])
    for group, param, key, name in parameters(groups, checkpoint["param_groups"]):
        if isinstance(live := checkpoint["state"].get(key), dict):
            with Naming(name):
                states[key] = convert(
                    param, stored.in_force(param, live, rules[group]), rules[group]
                )
    saved_groups = [
        plain_groups([group], {*rule.parameters, *SHARED})[0]
        for group, rule in zip(checkpoint["param_groups"], rules, strict=True)
    ]
    return checkpoint | {"state": states, "param_groups": saved_groups}


def make_checkpoint(
    groups: Groups,
    checkpoint: dict[str, Any],
    rules: Sequence[Rule],
    ordinals: Mapping[Tensor, int],
) -> dict[str, Any]:
    def as_saved(param: Tensor, state: _State, rule: Rule) -> _State:
        partial_loads.prepare(state)
        if "step" in state and param in ordinals and ORDINAL_KEY not in state:
            state = {**state, ORDINAL_KEY: ordinals[param]}
        residual: Any = state.get(RESIDUAL_KEY)
        if shards.is_sharded(residual) and residual.dtype is torch.int16:
            stored.check_readable(residual, f"state {RESIDUAL_KEY!r}")
            state = {**state, RESIDUAL_KEY: residual.int()}  # No backend can gather int16.
        return state

    return _converted(groups, checkpoint, rules, as_saved)


def _decoded(param: Tensor, state: _State, name: str, rule: Rule) -> Tensor:
    format, found = stored.find_moment(param, state, name, rule.states[name])
    order = stored.read_block_order(param, state) if len(found) > 1 else None
    if order is None and found[0].dtype.to_real().itemsize >= torch.float32.itemsize:
        return found[0]
    return conversion.decode(param, format, found, found[0].device, order)


def make_portable(
    groups: Groups, checkpoint: dict[str, Any], rules: Sequence[Rule]
) -> dict[str, Any]:
    """The checkpoint as torch.optim would have stored it."""

    def as_torchs(param: Tensor, state: _State, rule: Rule) -> _State:
        moments = [name for name, declared in rule.states.items() if declared.per == "element"]
        held = [name for name in moments if stored.holds(state, name)]
        dropped = {RESIDUAL_KEY, ORDINAL_KEY, BLOCK_LAYOUT_KEY}.union(*map(stored.keys_of, held))
        rest = {key: value for key, value in state.items() if key not in dropped}
        return rest | {name: _decoded(param, state, name, rule) for name in held}

    portable = _converted(groups, checkpoint, rules, as_torchs)
    for group in portable["param_groups"]:
        for name in STORAGE_OPTIONS:
            group.pop(name, None)
    return portable
