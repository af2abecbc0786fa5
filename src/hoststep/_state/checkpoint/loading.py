"""Checks a checkpoint, and converts it into an optimizer's groups and state."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from hoststep._kernels import Rule
from hoststep._options import FORMAT_VERSION, TORCH_SWITCHES, VERSION_KEY, is_on, parameter_name
from hoststep._placement import shards
from hoststep._placement.checks import Naming
from hoststep._placement.interrupts import Uninterrupted
from hoststep._placement.layout import memory_order
from hoststep._state import stored
from hoststep._state.checkpoint import partial_loads
from hoststep._state.checkpoint.mapped_files import copy_out_of_files
from hoststep._state.conform import conformed
from hoststep._state.storage import Storage, storage_for
from hoststep._state.tensors import ORDINAL_KEY, StateDict

Groups = Sequence[dict[str, Any]]

STORAGE_OPTIONS = ("state_dtype", "rounding", "undo", "offload", "release_grads", "device_budget")
_FROM_CONSTRUCTOR = (*STORAGE_OPTIONS, *TORCH_SWITCHES, VERSION_KEY, "rule")
_GUARDS = ("max_grad_norm", "skip_nonfinite", "ema_decay")

_TELLTALES = {
    "exp_avg": "betas",
    "exp_avg_sq": "eps",
    "exp_inf": "eps",
    "mu_product": "momentum_decay",
    "square_avg": "alpha",
    "acc_delta": "rho",
    "momentum_buffer": "ns_steps",
}
"""Some optimizers keep all that another does, and more. This state with this option shows one."""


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


def merge_groups(groups: Groups, checkpoint: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The checkpoint's groups, with the options that are the constructor's to choose."""
    check_groups(groups, checkpoint)
    merged = []
    for group, saved in zip(groups, checkpoint["param_groups"], strict=True):
        if (version := saved.get(VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format version {version!r}, and this hoststep reads version "
                f"{FORMAT_VERSION}; upgrade hoststep to load a newer one"
            )
        merged.append(
            group | {n: value for n, value in saved.items() if n not in _FROM_CONSTRUCTOR}
        )
    return merged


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
) -> tuple[list[tuple[int, Tensor, Any, str]], dict[Any, Any]]:
    """Each parameter's group, tensor, saved state and name; and the state that is of none."""
    unclaimed, claimed = dict(checkpoint["state"]), []
    for group, param, key, name in parameters(groups, checkpoint["param_groups"]):
        index = as_index(key)
        spellings = (index, str(index)) if isinstance(index, int) else (key,)
        popped = [unclaimed.pop(spelling, None) for spelling in spellings]
        found = [saved for saved in popped if saved is not None]
        with Naming(f"cannot load the checkpoint: {name}"):
            if len(found) > 1:
                raise ValueError(f"it has state under both {index} and '{index}'")
            if found and not isinstance(found[0], Mapping):
                raise TypeError(f"its state must be a dict, not {type(found[0]).__name__}")
        claimed += [(group, param, saved, name) for saved in found if saved]
    return claimed, unclaimed


def holds_any(saved: Any, names: Iterable[str]) -> bool:
    return isinstance(saved, Mapping) and any(stored.holds(saved, name) for name in names)


def refuse_strays(unclaimed: Mapping[Any, Any], names: Collection[str]) -> None:
    """For a checkpoint in which no parameter has state: is that under keys that match none?"""
    for key, saved in unclaimed.items():
        if holds_any(saved, names):
            raise ValueError(
                f"cannot load the checkpoint: it has state under {key!r}, which none of its "
                "param groups lists, and no state under the keys that they do"
            )


def check_is_ours(
    saved: Mapping[str, Any],
    saved_group: Mapping[str, Any],
    names: Collection[str],
    options: Mapping[str, Any],
    begun: bool,
) -> None:
    """Refuses another optimizer's state. `names` are this one's; `begun` is whether any is there.

    A key of the user's may have a familiar name too, so the group must tell the same story.
    """
    signs = [key for key, option in _TELLTALES.items() if option in saved_group.keys() - options]
    numbers = (name for name, value in options.items() if type(value) in (float, tuple))
    if not begun and any(name not in saved_group for name in numbers):
        signs += [key for key, value in saved.items() if isinstance(value, Tensor)]
    for key in signs:
        if key != "step" and (key not in names or not begun) and stored.holds(saved, key):
            raise ValueError(f"its state has {key!r}, so it is another optimizer's")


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
        shareable = options["offload"] or tensor is live.get(key)
        shard = shards.local(tensor)
        dense = shard.layout is torch.strided and shard.permute(memory_order(shard)).is_contiguous()
        return shareable and dense and not tensor.requires_grad and not tensor.is_inference()

    rule, device = storage.rule, None if options["offload"] else param.device
    if saved.get("step") is None and not holds_any(saved, rule.states):
        return dict(copy_of_users_own(saved, device))
    sparse = [name for name, _ in storage.moments if getattr(saved.get(name), "is_sparse", False)]
    dense = {name: saved[name].to_dense() for name in sparse}  # torch's SGD keeps some so.
    state = conformed(param, saved | dense, storage, options, keeps)
    return state | dict(copy_of_users_own(stored.users_own(saved, rule), device))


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
    loaded: dict[Any, Any] = {}
    ordinals = {}
    for group, param, saved, name in claimed:
        saved_group, own = checkpoint["param_groups"][group], live.get(param, {})
        with Naming(f"cannot load the checkpoint: {name}"):
            rule, options = rules[group], options_for(group, param)
            storage = storage_for(param, rule, options)
            of_rule = {option: options[option] for option in rule.parameters}
            begun = holds_any(saved, storage.trace.states)
            check_is_ours(saved, saved_group, rule.states, of_rule, begun)
            as_int8 = saved_group.get("state_dtype") == "torch.int8"
            saved = partial_loads.loaded_part(saved, own, storage, as_int8)
            loaded[param] = _load_state(param, saved, storage, options, own)
            if ORDINAL_KEY in saved and (storage.takes_noise or not storage.moments):
                ordinals[param] = stored.read_ordinal(saved)
    return loaded | unclaimed, ordinals


def load_whole(
    optimizer: Optimizer,
    checkpoint: dict[str, Any],
    convert: Callable[[dict[str, Any]], tuple[dict[Any, Any], list[dict[str, Any]]]],
    afterwards: Callable[[], None],
) -> None:
    """torch's load, with the state and the groups that `convert` makes of the checkpoint.

    torch would cast all state to the weight's dtype, so state goes round it: taken out after the
    user's pre-hooks, and put in before their post-hooks. Between those, signals wait.
    """
    states: dict[Any, Any] = {}

    def take_out(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        converted, groups = convert(saved)
        copy_out_of_files(converted)
        states.update(converted)
        waiting.enter_context(Uninterrupted())
        return {"state": {}, "param_groups": groups}

    def put_in(_: Optimizer) -> None:
        optimizer.state.update(states)
        afterwards()
        waiting.close()

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        ExitStack() as waiting,
        optimizer.register_load_state_dict_pre_hook(take_out),
        optimizer.register_load_state_dict_post_hook(put_in, prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, checkpoint)
