"""Checks a checkpoint, and converts it into an optimizer's groups and state."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from hoststep._kernels import AVERAGE, Rule
from hoststep._kernels.update import AVERAGED_STEPS
from hoststep._options import FORMAT_VERSION, TORCH_SWITCHES, VERSION_KEY, is_on, parameter_name
from hoststep._placement import shards
from hoststep._placement.checks import Naming
from hoststep._placement.interrupts import Uninterrupted
from hoststep._placement.layout import memory_order
from hoststep._placement.uncompiled import uncompiled
from hoststep._state import borrowed, lookup, receivers
from hoststep._state.checkpoint import bitsandbytes, foreign, notes, partial_loads, resharding
from hoststep._state.checkpoint.mapped_files import copy_out_of_files
from hoststep._state.conform import conformed, initial_value
from hoststep._state.storage import Storage, storage_for
from hoststep._state.tensors import IN_GROUP, ORDINAL_KEY, StateDict, state_device

Groups = Sequence[dict[str, Any]]

STORAGE_OPTIONS = ("state_dtype", "rounding", "undo", "offload", "release_grads", "device_budget")
_FROM_CONSTRUCTOR = (*STORAGE_OPTIONS, *TORCH_SWITCHES, VERSION_KEY, "rule", notes.NOTES_KEY)
_GUARDS = ("max_grad_norm", "skip_nonfinite", "ema_decay")
_REFUSAL = "cannot load the checkpoint"
_AVERAGE_IS_BEHIND = (
    "another optimizer has taken steps since the checkpoint's average of the weights was last "
    "updated, so the average starts afresh"
)


class Saved(NamedTuple):
    """What a checkpoint holds for one parameter."""

    group: int
    param: Tensor
    state: Any
    name: str


def parameters(groups: Groups, saved_groups: Groups) -> Iterator[tuple[int, Tensor, Any, str]]:
    """Each parameter's group, tensor, key in the checkpoint, and name."""
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        for position, (param, key) in enumerate(zip(group["params"], saved["params"], strict=True)):
            yield index, param, key, parameter_name(group, index, position)


def check_groups(groups: Groups, checkpoint: Mapping[str, Any]) -> None:
    if not isinstance(checkpoint.get("state"), Mapping) or "param_groups" not in checkpoint:
        raise ValueError(
            "an optimizer's checkpoint has the keys 'state' and 'param_groups'; "
            f"this has {list(checkpoint)[:8]}"
        )
    saved_groups = checkpoint["param_groups"]
    if not isinstance(saved_groups, list | tuple) or not all(
        isinstance(saved, Mapping) and "params" in saved for saved in saved_groups
    ):
        raise ValueError("the checkpoint's 'param_groups' must be a list of dicts with 'params'")
    sizes, saved_sizes = ([len(g["params"]) for g in side] for side in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"the checkpoint's parameter groups have sizes {saved_sizes}, the optimizer's {sizes}"
        )


def _merged(
    group: Mapping[str, Any],
    saved: Mapping[str, Any],
    rule: Rule,
    fixed: Mapping[str, Any],
    states: Sequence[Mapping[str, Any]],
) -> dict[str, Any]:
    """The saved group, with the options that are the constructor's to choose."""
    if (version := saved.get(VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version!r}, and this hoststep reads version "
            f"{FORMAT_VERSION}; upgrade hoststep to load a newer one"
        )
    notes.check_rule(saved, group, rule)
    if VERSION_KEY not in saved and any(bitsandbytes.wrote(state, rule) for state in states):
        saved = bitsandbytes.translate_group(saved, rule)
    begun = [s for s in states if holds_any(s, rule.states) and not lookup.is_unstarted(s)]
    taken = foreign.translate_group(saved, group, rule, fixed)
    if "step" not in group and any(s.get("step") is None for s in begun):
        taken.pop("step", None)  # It becomes each weight's count.
    merged = {**group, **{n: v for n, v in taken.items() if n not in _FROM_CONSTRUCTOR}, **fixed}
    for name, declared in rule.states.items():
        if declared.per not in IN_GROUP:
            continue
        if name in taken:
            merged[name] = lookup.read_number(taken, name)
        elif begun:
            raise ValueError(f"it has no {name!r}, which is part of {rule.name}'s state")
        elif name in merged:
            merged[name] = float(initial_value(declared, merged))
    return merged


def merge_groups(
    groups: Groups,
    checkpoint: Mapping[str, Any],
    rules: Sequence[Rule],
    fixed: Sequence[Mapping[str, Any]],
) -> list[dict[str, Any]]:
    """The groups after the load. `fixed` are the options that each one's class decides."""
    check_groups(groups, checkpoint)
    claimed, merged = claim_states(groups, checkpoint)[0], []
    for index, (group, saved) in enumerate(zip(groups, checkpoint["param_groups"], strict=True)):
        states = [each.state for each in claimed if each.group == index]
        with Naming(f"{_REFUSAL}: param group {index}"):
            merged.append(_merged(group, saved, rules[index], fixed[index], states))
    return merged


def restart_lost_warmup(groups: Groups, states: Mapping[Any, Any]) -> None:
    """An average that starts afresh warms up afresh."""
    if not any(isinstance(state, Mapping) and AVERAGE in state for state in states.values()):
        for group in groups:
            group.update(dict.fromkeys(group.keys() & {AVERAGED_STEPS}, 0.0))


def warn_of_lost_guard(name: str) -> None:
    warnings.warn(
        f"the checkpoint was saved without {name}, and loading it switches that off; "
        f"to keep it, set group[{name!r}] in every param group after the load",
        UserWarning,
        stacklevel=2,
    )


def warn_of_lost_guards(groups: Groups, loaded: Groups) -> None:
    for name in _GUARDS:
        pairs = zip(groups, loaded, strict=True)
        if any(is_on(old.get(name)) and not is_on(new.get(name)) for old, new in pairs):
            warn_of_lost_guard(name)


def as_index(key: Any) -> Any:
    """JSON and safetensors turn keys into text."""
    return int(key) if isinstance(key, str) and key.isdecimal() else key


def claim_states(
    groups: Groups, checkpoint: Mapping[str, Any]
) -> tuple[list[Saved], dict[Any, Any]]:
    """The saved state of each parameter that has any; and the state that is of no parameter."""
    unclaimed, claimed = dict(checkpoint["state"]), []
    for group, param, key, name in parameters(groups, checkpoint["param_groups"]):
        index = as_index(key)
        spellings = (index, str(index)) if isinstance(index, int) else (key,)
        popped = [unclaimed.pop(spelling, None) for spelling in spellings]
        found = [saved for saved in popped if saved is not None]
        with Naming(f"{_REFUSAL}: {name}"):
            for saved in found:
                if not isinstance(saved, Mapping):
                    raise TypeError(f"its state must be a dict, not {type(saved).__name__}")
            if len(found) > 1:
                # torch.distributed.checkpoint puts what is no tensor under the key as text.
                if any(isinstance(value, Tensor) for value in found[1].values()):
                    raise ValueError(f"it has state under both {index} and '{index}'")
                found = [{**found[0], **found[1]}]
        claimed += [Saved(group, param, saved, name) for saved in found if saved]
    return claimed, unclaimed


def holds_any(saved: Any, names: Iterable[str]) -> bool:
    return isinstance(saved, Mapping) and any(lookup.holds(saved, name) for name in names)


def refuse_strays(unclaimed: Mapping[Any, Any], names: Collection[str]) -> None:
    """For a checkpoint in which no parameter has state: is that under keys that match none?"""
    for key, saved in unclaimed.items():
        if holds_any(saved, names):
            raise ValueError(
                f"{_REFUSAL}: it has state under {key!r}, which none of its "
                "param groups lists, and no state under the keys that they do"
            )


def copy_of_users_own(value: Any, device: torch.device | None) -> Any:
    """Tensors keep their dtype. As in torch, they follow the weight to its device."""
    if isinstance(value, Tensor):
        return value.detach().to(device or value.device, copy=True)
    if type(value) is dict:
        return {key: copy_of_users_own(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copy_of_users_own(item, device) for item in value)
    return value


def _load_state(
    param: Tensor, saved: StateDict, storage: Storage, options: Mapping[str, Any], live: StateDict
) -> StateDict:
    def keeps(key: str, tensor: Tensor) -> bool:
        # Offload is for state that fills the host, where a second copy would not fit.
        shareable = tensor is live.get(key) or (options["offload"] and borrowed.may_borrow(tensor))
        shard = shards.local(tensor)
        dense = shard.layout is torch.strided and shard.permute(memory_order(shard)).is_contiguous()
        return shareable and dense and not tensor.requires_grad and not tensor.is_inference()

    rule, device = storage.rule, None if options["offload"] else param.device
    if saved.get("step") is None and not holds_any(saved, rule.states):
        return dict(copy_of_users_own(saved, device))
    saved = resharding.fitted(param, saved, rule, state_device(param, options))
    state = conformed(param, saved, storage, options, keeps)
    for key, value in state.items():
        if isinstance(value, Tensor) and value is saved.get(key) and value is not live.get(key):
            state[key] = borrowed.borrow(saved[key])
    return state | dict(copy_of_users_own(lookup.users_own(saved, rule), device))


def _refuse_other_names(
    saved: StateDict, saved_group: Mapping[str, Any], position: int, storage: Storage
) -> None:
    """State under keys that the rule does not know would start it afresh, unless it is a user's."""
    rule = storage.rule
    used = {n for n in storage.trace.states if rule.states[n].per not in (*IN_GROUP, "opaque")}
    if not used or not notes.has_only_unknown_tensors(saved, rule):
        return
    if notes.NOTES_KEY in saved_group:
        is_users = position in notes.only_own_keys(saved_group)
    else:
        stepped = saved.get("step") is not None and not lookup.is_unstarted(saved)
        is_users = VERSION_KEY in saved_group and not (stepped and used - storage.optional)
    if not is_users:
        raise lookup.missing(saved, min(used))


def _is_behind(saved: StateDict, averaged_steps: int, live: StateDict) -> bool:
    """torch.optim keeps an average through a load and a save, and does not update it."""
    count = saved.get("step")
    # torch.distributed.checkpoint fills the live count, and leaves the notes as they were.
    comparable = AVERAGE in saved and count is not None and count is not live.get("step")
    return comparable and 0 < averaged_steps < lookup.read_step(saved)


def load_states(
    rules: Sequence[Rule],
    groups: Groups,
    checkpoint: Mapping[str, Any],
    options_for: Callable[[int, Tensor], Mapping[str, Any]],
    live: Mapping[Tensor, StateDict],
) -> tuple[dict[Any, Any], dict[Tensor, int]]:
    """All of the optimizer's new state, and its ordinals. A refusal leaves everything as it was."""
    claimed, unclaimed = claim_states(groups, checkpoint)
    if not claimed:
        refuse_strays(unclaimed, {name for rule in rules for name in rule.states})
    positions = {param: i for group in groups for i, param in enumerate(group["params"])}
    averaged_steps = list(map(notes.averaged_steps, checkpoint["param_groups"]))
    loaded: dict[Any, Any] = {}
    ordinals, behind = {}, False
    for group, param, saved, name in claimed:
        saved_group, own = checkpoint["param_groups"][group], live.get(param, {})
        with Naming(f"{_REFUSAL}: {name}"):
            rule, options, position = rules[group], options_for(group, param), positions[param]
            storage, saved = storage_for(param, rule, options), receivers.unwrapped(saved)
            from_bitsandbytes = VERSION_KEY not in saved_group and bitsandbytes.wrote(saved, rule)
            if from_bitsandbytes:
                saved = bitsandbytes.translate_state(param, saved, rule)
            saved = foreign.translate_state(param, saved, saved_group, rule)
            if notes.NOTES_KEY not in saved_group and not from_bitsandbytes:
                of_rule = {option: options[option] for option in rule.parameters}
                begun = holds_any(saved, storage.trace.states)
                foreign.check_is_ours(saved, saved_group, rule.states, of_rule, begun)
            _refuse_other_names(saved, saved_group, position, storage)
            as_int8 = saved_group.get("state_dtype") == "torch.int8"
            for key in partial_loads.check_filled(saved, own, storage, as_int8):
                del saved[key]
            if _is_behind(saved, averaged_steps[group][position], own):
                behind = True
                del saved[AVERAGE]
            loaded[param] = _load_state(param, saved, storage, options, own)
            if ORDINAL_KEY in saved and (storage.takes_noise or not storage.moments):
                ordinals[param] = lookup.read_ordinal(saved)
    if behind:
        warnings.warn(_AVERAGE_IS_BEHIND, UserWarning, stacklevel=2)
    return loaded | unclaimed, ordinals


@uncompiled
def load_whole(
    optimizer: Optimizer,
    checkpoint: dict[str, Any],
    convert: Callable[[dict[str, Any]], tuple[dict[Any, Any], list[dict[str, Any]]]],
    afterwards: Callable[[], None],
) -> None:
    """Does what torch's load does, with the state and the groups that `convert` makes.

    torch's own would cast all state to the weight's dtype.
    """
    checkpoint = checkpoint.copy()
    for before in optimizer._optimizer_load_state_dict_pre_hooks.values():
        checkpoint = checkpoint if (given := before(optimizer, checkpoint)) is None else given
    with torch.inference_mode(False), torch.no_grad():
        states, saved_groups = convert(checkpoint)
        copy_out_of_files(states)
        groups = [
            {key: group[key] for key in group.keys() & {"param_names"}}
            | copy.deepcopy(saved | {"params": None})
            | {"params": group["params"]}
            for group, saved in zip(optimizer.param_groups, saved_groups, strict=True)
        ]
        with Uninterrupted():
            optimizer.__setstate__({"state": defaultdict(dict, states), "param_groups": groups})
            afterwards()
    for after in optimizer._optimizer_load_state_dict_post_hooks.values():
        after(optimizer)
