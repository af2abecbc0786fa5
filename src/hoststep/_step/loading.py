"""Checks a checkpoint, and converts it into an optimizer's groups and state."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from hoststep._kernels import Rule
from hoststep._placement.checks import Naming
from hoststep._placement.layout import memory_order
from hoststep._step import sharding, stored
from hoststep._step.group import parameter_name
from hoststep._step.interrupts import Uninterrupted
from hoststep._step.options import FORMAT_VERSION, TORCH_SWITCHES, VERSION_KEY
from hoststep._step.state import conformed
from hoststep._step.storage import BLOCK_LAYOUT_KEY, ORDINAL_KEY, StateDict, Storage, storage_for

Groups = Sequence[dict[str, Any]]

STORAGE_OPTIONS = ("state_dtype", "rounding", "undo", "offload", "release_grads")
_FROM_CONSTRUCTOR = (*STORAGE_OPTIONS, *TORCH_SWITCHES, VERSION_KEY)
_GUARDS = ("max_grad_norm", "skip_nonfinite", "ema_decay")

# With both one of these state keys and one of these options, a checkpoint is another optimizer's.
_KNOWN_STATES = (
    *("exp_avg", "exp_avg_sq", "exp_inf", "mu_product", "sum", "momentum_buffer"),
    *("square_avg", "ax", "prev", "row_var", "variance"),
)
_KNOWN_OPTIONS = {
    "betas",
    "eps",
    "lr_decay",
    "alpha",
    "rho",
    "lambd",
    "etas",
    "momentum_decay",
    "dampening",
}


def parameters(groups: Groups, saved_groups: Groups) -> Iterator[tuple[int, Tensor, Any, str]]:
    """Each parameter's group, tensor, key in the checkpoint, and name."""
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        for position, (param, key) in enumerate(zip(group["params"], saved["params"], strict=True)):
            yield index, param, key, parameter_name(group, index, position)


def claim_states(
    groups: Groups, checkpoint: Mapping[str, Any]
) -> tuple[list[tuple[int, Tensor, Any, str]], dict[Any, Any]]:
    """Each parameter's group, tensor, saved state and name; and the state that is of none."""
    unclaimed, claimed = dict(checkpoint["state"]), []
    for group, param, key, name in parameters(groups, checkpoint["param_groups"]):
        spellings = {
            key,
            str(key),
            int(key) if str(key).isdecimal() else key,
        }  # JSON makes keys text.
        found = [saved for spelling in spellings if (saved := unclaimed.pop(spelling, None))]
        with Naming(f"cannot load the checkpoint: {name}"):
            if len(found) > 1:
                raise ValueError(f"it has state under both {key!r} and another spelling of that")
            if found and not isinstance(found[0], Mapping):
                raise TypeError(f"its state must be a dict, not {type(found[0]).__name__}")
        claimed += [(group, param, saved, name) for saved in found]
    return claimed, unclaimed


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
    for saved in checkpoint["param_groups"]:
        version = saved.get(VERSION_KEY, FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format version {version!r}, and this hoststep reads version "
                f"{FORMAT_VERSION}; upgrade hoststep to load a newer one"
            )
    return [
        {**group, **saved, **{key: group[key] for key in _FROM_CONSTRUCTOR if key in group}}
        for group, saved in zip(groups, checkpoint["param_groups"], strict=True)
    ]


def warn_of_lost_guards(groups: Groups, loaded: Groups) -> None:
    def is_on(group: Mapping[str, Any], name: str) -> bool:
        return group.get(name) is not None and group[name] is not False

    for name in _GUARDS:
        if any(
            is_on(old, name) and not is_on(new, name)
            for old, new in zip(groups, loaded, strict=True)
        ):
            warnings.warn(
                f"the checkpoint was saved without {name}, and loading it switches that off; "
                f"to keep it, set group[{name!r}] in every param group after the load",
                UserWarning,
                stacklevel=2,
            )


def _check_loaded_whole(saved: Mapping[str, Any], live: StateDict, saved_as_int8: bool) -> None:
    """torch.distributed.checkpoint fills our own tensors in place, and can be told to leave out
    those that a checkpoint lacks. Between int8 and float state, that is all the moments.
    """
    step, layout = saved.get("step"), saved.get(BLOCK_LAYOUT_KEY)
    if step is not live.get("step") or not isinstance(step, Tensor) or not step._version:
        return
    left_out = not layout._version if isinstance(layout, Tensor) else saved_as_int8
    if left_out:
        raise ValueError(stored.ONE_SIDE_IS_INT8)


def _check_is_ours(saved: Mapping[str, Any], storage: Storage, strange_options: bool) -> None:
    """A user's own key may have a familiar name too, as Lookahead's "momentum_buffer" has."""
    complete = all(stored.holds(saved, name) for name in storage.trace.states)
    for name in _KNOWN_STATES if strange_options or not complete else ():
        if name not in storage.rule.states and stored.holds(saved, name):
            raise ValueError(f"its state has {name!r}, so it is another optimizer's")


def _load_state(
    param: Tensor,
    saved: Mapping[str, Any],
    storage: Storage,
    options: Mapping[str, Any],
    live: StateDict,
) -> StateDict:
    def keeps(key: str, tensor: Tensor) -> bool:
        # Offload is for state that fills the host, where a second copy would not fit.
        shareable = options["offload"] or tensor is live.get(key)
        shard = sharding.local(tensor)
        dense = shard.permute(memory_order(shard)).is_contiguous()
        return shareable and dense and not tensor.requires_grad and not tensor.is_inference()

    state = dict(saved)
    for name in storage.rule.states:
        _, codes, _ = stored.keys_of(name)
        if name in saved and codes in saved and saved[name] is not live.get(name):
            raise ValueError(stored.ONE_SIDE_IS_INT8)  # torch.distributed.checkpoint merged them.
        if name in saved and codes in saved and saved[codes] is not live.get(codes):
            raise ValueError(stored.ONE_SIDE_IS_INT8)
        if getattr(saved.get(name), "is_sparse", False):  # torch's SGD, with sparse gradients.
            state[name] = saved[name].to_dense()
    if saved.get("step") is None and not any(
        stored.holds(saved, name) for name in storage.rule.states
    ):
        return copy.deepcopy(state)
    state = conformed(param, state, storage, options, keeps)
    ours = {*storage.keys, *(key for name in storage.rule.states for key in stored.keys_of(name))}
    return {
        key: value if key in ours or value is not saved.get(key) else copy.deepcopy(value)
        for key, value in state.items()
    }


def load_states(
    rule: Rule,
    groups: Groups,
    checkpoint: Mapping[str, Any],
    options: Sequence[Mapping[str, Any]],
    live: Mapping[Tensor, StateDict],
) -> tuple[dict[Any, Any], dict[Tensor, int]]:
    """All of the optimizer's new state, and its ordinals. A refusal leaves everything as it was."""
    claimed, unclaimed = claim_states(groups, checkpoint)
    loaded: dict[Any, Any] = {}
    ordinals = {}
    for group, param, saved, name in claimed:
        with Naming(f"cannot load the checkpoint: {name}"):
            saved_group, own = checkpoint["param_groups"][group], live.get(param, {})
            storage = storage_for(param, rule, options[group], rule.outside())
            _check_is_ours(
                saved, storage, bool(saved_group.keys() & _KNOWN_OPTIONS - options[group].keys())
            )
            if any(
                stored.holds(saved, moment) and rule.states[moment].narrow
                for moment, _ in storage.moments
            ):
                _check_loaded_whole(saved, own, saved_group.get("state_dtype") == "torch.int8")
            loaded[param] = _load_state(param, saved, storage, options[group], own)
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
