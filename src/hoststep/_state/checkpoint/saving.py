"""Turns torch's `state_dict()` of live state into a checkpoint."""

from collections.abc import Callable, Container, Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from hoststep._kernels import Rule
from hoststep._options import SHARED, has_enum, plain
from hoststep._placement import shards
from hoststep._placement.checks import Naming
from hoststep._placement.uncompiled import uncompiled
from hoststep._state import conversion, lookup, receivers
from hoststep._state.checkpoint import notes, partial_loads, previews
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


@uncompiled
def save_whole(
    optimizer: Optimizer, convert: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """Does what torch's `state_dict()` does, and converts the result before the user's hooks."""
    for before in optimizer._optimizer_state_dict_pre_hooks.values():
        before(optimizer)
    indices: dict[Any, int] = {}
    params = (param for group in optimizer.param_groups for param in group["params"])
    for index, param in enumerate(params):
        indices.setdefault(param, index)
    groups = [g | {"params": [indices[p] for p in g["params"]]} for g in optimizer.param_groups]
    states = {indices[k] if isinstance(k, Tensor) else k: v for k, v in optimizer.state.items()}
    checkpoint = convert({"state": states, "param_groups": groups})
    for after in optimizer._optimizer_state_dict_post_hooks.values():
        checkpoint = checkpoint if (given := after(optimizer, checkpoint)) is None else given
    return checkpoint


def _saved_group(group: dict[str, Any], rule: Rule, states: Mapping[Any, Any]) -> dict[str, Any]:
    (saved,) = plain_groups([group], {*rule.parameters, *SHARED})
    for name, option in () if rule.sealed else rule.parameters.items():
        # Only a default of its own kind can turn an Enum's value back into the member.
        if has_enum(group.get(name)) and not isinstance(option.default, Enum):
            saved[name] = group[name]
    if "rule" in saved:
        saved["rule"] = rule.name
    found = (states.get(key) for key in group["params"])
    of_weights = [state if isinstance(state, Mapping) else {} for state in found]
    return saved | {notes.NOTES_KEY: notes.write(rule, of_weights)}


def _with_receivers(state: _State, rule: Rule, device: torch.device) -> _State:
    """State that has taken no step, ready for torch.distributed.checkpoint to load into."""
    made: dict[str, Any] = {}
    if type(count := state["step"]) is Tensor:
        made["step"] = previews.Count.of_rule(count, rule)
    for name, declared in rule.states.items():
        if isinstance(state.get(key := lookup.keys_of(name).scales), Tensor):
            made[key] = receivers.for_scales(state, key)
        if declared.per == "opaque" and name in state and state[name] is None:
            made[name] = receivers.Receiver.of(state, name, torch.empty(0, device=device))
    # With full_state_dict, that library wants all tensors that have a dimension on one device.
    if isinstance(layout := state.get(BLOCK_LAYOUT_KEY), Tensor) and layout.device != device:
        made[BLOCK_LAYOUT_KEY] = receivers.Receiver.of(state, BLOCK_LAYOUT_KEY, layout.to(device))
    return {**state, **made} if made else state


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
                    param, lookup.in_force(param, live, rules[group]), rules[group]
                )
    saved_groups = [
        _saved_group(group, rule, states)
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
        partial_loads.note_versions(state)
        if lookup.is_unstarted(state):
            shaped = (
                v
                for k, v in state.items()
                if isinstance(v, Tensor) and v.dim() and k != BLOCK_LAYOUT_KEY
            )
            state = _with_receivers(state, rule, next(shaped, param).device)
        if "step" in state and param in ordinals and ORDINAL_KEY not in state:
            state = {**state, ORDINAL_KEY: ordinals[param]}
        residual: Any = state.get(RESIDUAL_KEY)
        if shards.is_sharded(residual) and residual.dtype is torch.int16:
            lookup.check_readable(residual, f"state {RESIDUAL_KEY!r}")
            state = {**state, RESIDUAL_KEY: residual.int()}  # No backend can gather int16.
        return state

    return _converted(groups, checkpoint, rules, as_saved)


def _decoded(param: Tensor, state: _State, name: str, rule: Rule) -> Tensor:
    format, found = lookup.find_moment(param, state, name, rule.states[name])
    order = lookup.read_block_order(param, state) if len(found) > 1 else None
    if order is None and found[0].dtype.to_real().itemsize >= torch.float32.itemsize:
        return found[0]
    return conversion.decode(param, format, found, found[0].device, order)


def make_portable(
    groups: Groups, checkpoint: dict[str, Any], rules: Sequence[Rule]
) -> dict[str, Any]:
    """The checkpoint as torch.optim would have stored it."""

    def as_torchs(param: Tensor, state: _State, rule: Rule) -> _State:
        moments = [name for name, declared in rule.states.items() if declared.per == "element"]
        held = [name for name in moments if lookup.holds(state, name)]
        dropped = {RESIDUAL_KEY, ORDINAL_KEY, BLOCK_LAYOUT_KEY}.union(*map(lookup.keys_of, held))
        rest = {key: value for key, value in state.items() if key not in dropped}
        return rest | {name: _decoded(param, state, name, rule) for name in held}

    portable = _converted(groups, checkpoint, rules, as_torchs)
    for group in portable["param_groups"]:
        for name in STORAGE_OPTIONS:
            group.pop(name, None)
    return portable
