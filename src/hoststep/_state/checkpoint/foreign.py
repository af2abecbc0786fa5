"""Gives another library's checkpoint its meaning in our keys and options, or refuses it.

No checkpoint says which optimizer wrote it, so this goes by the names that libraries save.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from hoststep._kernels import Rule
from hoststep._options import VERSION_KEY, plain
from hoststep._placement import shards
from hoststep._state import lookup
from hoststep._state.checkpoint.notes import NOTES_KEY
from hoststep._state.tensors import line_shape

_OTHER_NAMES = {
    "correct_bias": "bias_correction",
    **dict.fromkeys(("adam_w_mode", "adamw_mode", "weight_decouple"), "decoupled_weight_decay"),
}
_HARMLESS_VALUES: dict[str, Any] = {
    **dict.fromkeys(("caution", "cautious", "cautious_wd", "corrected_weight_decay"), False),
    **dict.fromkeys(("amsgrad", "ams_bound", "adanorm", "nesterov", "centered"), False),
    **dict.fromkeys(("decoupled_decay", "fixed_decay", "decouple_lr", "decay_at_z"), False),
    **dict.fromkeys(("bias_correction", "correct_bias", "grad_averaging"), True),
    **dict.fromkeys(("clipping_threshold", "beta1"), None),
    "cautious_factor": 1.0,
}
"""Options that change the update unless they have this value. A rule may lack them."""
_MARKS = frozenset(
    """amsgrad correct_bias decoupled_weight_decay trust_bounds momentum_decay ns_steps d0
    weight_sum silent_sgd_phase clip_threshold trust_coeff trust_clip max_coeff kahan_sum rectify
    schedule_decay wd_ratio no_prox clip_exp mars_type hessian_power lr_in_momentum
    dampening""".split()  # noqa: SIM905
)
"""Options that show another optimizer than a built-in one that lacks them, whatever their value."""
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
_STATE_MARKS = ("exp_avg_diff", "exp_avg_var", "exp_avg_lr_1", "trust_ratio", "hessian")


def _from_transformers_adafactor(group: dict[str, Any]) -> None:
    group["beta2_decay"], group["d"] = group.pop("decay_rate"), group.pop("clip_threshold")
    if group.get("relative_step"):
        if group.get("weight_decay") and group["scale_parameter"] and not group["warmup_init"]:
            raise ValueError("with these options transformers' Adafactor decays unlike torch's")
        group["lr"] = 1e-2  # It ignores lr then, and has this limit in its place.


def _from_apex_lamb(group: dict[str, Any]) -> None:
    """timm's is the same. Both take a ratio only in groups that decay, unless told otherwise."""
    adapts = group.pop("always_adapt", False) or group.get("weight_decay")
    clipped = (0.0, 1.0) if group.pop("trust_clip", False) else None
    group["trust_bounds"] = clipped if adapts else (1.0, 1.0)
    group["max_grad_norm"] = group.get("max_grad_norm") or None


def _is_a_relative(options: set[str], name: str) -> bool:
    """Some optimizers have a built-in one's state, and show only by an option that they lack."""
    of_torch_or_timm = "foreach" in options or "caution" in options
    if name in ("Adam", "AdamW"):
        return of_torch_or_timm and "amsgrad" not in options
    if name == "Lamb":
        return (of_torch_or_timm or "step" in options) and "trust_bounds" not in options
    return "caution" in options and name != "Lion"


def _is_schedule_free_of_paper(group: Mapping[str, Any]) -> bool:
    """That variant has the same keys, but folds the bias correction into the rate it reports."""
    if not (group.keys() >= {"lr", "betas", "warmup_steps"} and (count := group.get("k"))):
        return False
    rate, reported = float(group["lr"]), float(group["scheduled_lr"])
    rate *= min(1.0, count / group["warmup_steps"]) if group["warmup_steps"] else 1.0
    folded = rate * math.sqrt(1 - group["betas"][1] ** count)
    return math.isclose(reported, folded) and not math.isclose(reported, rate, rel_tol=1e-6)


def translate_group(
    saved: Mapping[str, Any], live: Mapping[str, Any], rule: Rule, fixed: Mapping[str, Any]
) -> dict[str, Any]:
    """`saved` in the rule's options. A key that the `live` group has alike is the user's own."""
    known = {*rule.parameters, *rule.states}
    known |= {key for key in saved.keys() & live.keys() if _are_alike(saved[key], live[key])}
    group, name = dict(saved), rule.name if rule.sealed else None
    is_ours = VERSION_KEY in saved and (
        NOTES_KEY in saved or all(key in saved for key in live.keys() & rule.parameters.keys())
    )
    for theirs, ours in _OTHER_NAMES.items():
        if theirs in group and ours in rule.parameters and not (is_ours and theirs in known):
            group[ours] = value = group.pop(theirs)
            if fixed.get(ours, value) != value and group.get("weight_decay"):
                raise ValueError(f"it was saved with {theirs}={value!r}, unlike {rule.name}")
    if is_ours:
        return group
    if name == "Adafactor" and group.keys() >= {"decay_rate", "clip_threshold", "warmup_init"}:
        _from_transformers_adafactor(group)
    if name == "Lamb" and "grad_averaging" in group:
        _from_apex_lamb(group)
    if name == "Adam" and ("correct_bias" in saved or "caution" in saved):
        group["decoupled_weight_decay"] = True  # transformers and timm have only an AdamW.
    for key in ("d_hat", "d_denom", "scheduled_lr"):  # They are only reported, and can be absent.
        if name and key in rule.states:
            group.setdefault(key, 0.0)
    for key in sorted(group.keys() - known, key=str):
        if name and (key in _MARKS or (key == "grad_averaging" and name != "Lamb")):
            raise ValueError(f"it has the option {key!r}, so it is another optimizer's")
        if key in _HARMLESS_VALUES:
            if not _are_alike(group[key], _HARMLESS_VALUES[key]):
                raise ValueError(f"it was saved with {key}={group[key]!r}, which {rule.name} lacks")
            del group[key]
    if name == "AdamWScheduleFree" and _is_schedule_free_of_paper(group):
        raise ValueError("its scheduled_lr is that of another optimizer, AdamWScheduleFreePaper")
    if name and _is_a_relative({*saved, *group}, name):
        raise ValueError(f"its options are those of another optimizer than {rule.name}")
    return group


def _are_alike(first: Any, second: Any) -> bool:
    simple = bool | int | float | str | None
    first, second = plain(first), plain(second)
    return isinstance(first, simple) and isinstance(second, simple) and first == second


def with_count(saved: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """apex, timm and schedulefree keep one step count for a whole group."""
    count = group.get("step", group.get("k") if "weight_sum" in group else None)
    lacks_it = saved.get("step") is None and count is not None
    return {**saved, "step": count} if lacks_it else dict(saved)


def _as_dense(value: Any) -> Any:
    """torch's SGD keeps sparse moments, and torchao quantised ones."""
    if getattr(value, "is_sparse", False):
        return value.to_dense()
    shard = shards.local(value)
    if not isinstance(shard, Tensor) or type(shard).dequantize is Tensor.dequantize:
        return value
    values = shard.dequantize()
    if shards.is_sharded(value):
        return shards.wrap(values, value.device_mesh, value.placements, value.shape)
    return values


def translate_state(
    param: Tensor, saved: Mapping[str, Any], group: Mapping[str, Any], rule: Rule
) -> dict[str, Any]:
    """`saved` under the rule's keys, and in its shapes."""
    state, name = dict(saved), rule.name if rule.sealed else None
    renamed = {}
    if name == "Adafactor" and "RMS" in state:
        renamed = {
            "exp_avg_sq_row": "row_var",
            "exp_avg_sq_col": "col_var",
            "exp_avg_sq": "variance",
        }
    if name == "Prodigy" and isinstance(s := state.get("s"), Tensor):
        if getattr(state.get("p0"), "shape", s.shape) != s.shape and state["p0"].dim() == 0:
            state["p0"] = state["p0"].expand(s.shape)  # It saves one zero for a weight of zeros.
        if "exp_avg" not in state and "exp_avg_sq" in state and group["betas"][0] == 0:
            state["exp_avg"] = torch.zeros_like(state["exp_avg_sq"])
        if group.get("slice_p", 1) > 1 and VERSION_KEY not in group:
            renamed = {"s": "s_slice", "p0": "p0_slice"}
    if name in ("Adafactor", "CAME") and VERSION_KEY not in group:
        state.pop("RMS", None)  # Each step works it out anew.
    state = {renamed.get(key, key): value for key, value in state.items()}
    for key, declared in rule.states.items():
        if declared.per in ("element", "row", "column") and key in state:
            value = state[key] = _as_dense(state[key])
            shape, dims = line_shape(param, declared), sorted(declared.dims(param.dim()))
            flat = name == "Prodigy" and key in ("s", "p0")
            theirs = (math.prod(shape),) if flat else tuple(shape[d] for d in dims if shape)
            if isinstance(value, Tensor) and value.shape == theirs != shape:
                state[key] = value.reshape(shape)
    return with_count(state, group) if any(lookup.holds(state, n) for n in rule.states) else state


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
    signs += _STATE_MARKS if begun and VERSION_KEY not in saved_group else ()
    numbers = (name for name, value in options.items() if type(value) in (float, tuple))
    if not begun and any(name not in saved_group for name in numbers):
        signs += [key for key, value in saved.items() if isinstance(value, Tensor)]
    for key in signs:
        if key != "step" and (key not in names or not begun) and lookup.holds(saved, key):
            raise ValueError(f"its state has {key!r}, so it is another optimizer's")
