"""Which rule a param group follows, and where its options come from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from hoststep._kernels import Rule, numbers_of
from hoststep._kernels.update import AVERAGED_STEPS
from hoststep._options import (
    SHARED,
    WHOLE,
    Options,
    check_agreement,
    in_group,
    read_option,
    read_rule,
)
from hoststep._state.storage import storage_for
from hoststep._step.group import shared_states
from hoststep._step.roster import is_trained

_INHERITED = ("lr", "weight_decay", *SHARED)
"""What a group with another rule takes from the optimizer. Lion must never get Adam's betas."""


def class_of(own: Any, group: Mapping[str, Any]) -> Any:
    """`own` is the optimizer's class."""
    named = read_option("rule", group.get("rule"), read_rule)
    if named is None or named._rule is own._rule:
        return own
    if named._needs_own_class:
        raise ValueError(
            f"{named.__name__} has methods of its own, so it cannot be the rule of a group in "
            f"{own.__name__}; build a {named.__name__}, and give the other groups their rules"
        )
    return named


def rule_of(
    own: Any, defaults: Mapping[str, Any], group: Mapping[str, Any]
) -> tuple[Rule, Options]:
    """`defaults` are the optimizer's."""
    kind = class_of(own, group)
    taken = {
        name: value
        for name, value in defaults.items()
        if name in kind._options.defaults and (kind is own or name in _INHERITED)
    }
    return kind._rule, replace(kind._options, defaults={**kind._options.defaults, **taken})


def completed(
    own: Any, defaults: Mapping[str, Any], earlier: Sequence[dict[str, Any]], given: dict[str, Any]
) -> dict[str, Any]:
    """A new param group, checked, with every key that it is to hold."""
    where, kind = in_group(len(earlier)), class_of(own, given)
    rule, spec = rule_of(own, defaults, given)
    for name in given.keys() & own._rule.parameters.keys() - spec.readers.keys():
        if given[name]:
            raise ValueError(f"Invalid {name}{where}: its rule, {rule.name}, has no such option")
    # A checkpoint may have changed the whole optimizer's options since construction.
    first = earlier[0] if earlier else defaults
    whole = {name: first.get(name, spec.defaults[name]) for name in WHOLE}
    listed = {name: value for name, value in spec.defaults.items() if name not in spec.unlisted}
    group: dict[str, Any] = kind._options.held(listed | whole) | kind._options.parsed(given, where)
    if group.get("release_grads") and not group["offload"] and "release_grads" not in given:
        group["release_grads"] = False
    options = spec.read(group, where)
    check_agreement({name: spec.read_one(whole, name) for name in WHOLE}, options, where)
    alike = (other for other in earlier if class_of(own, other)._rule is rule)
    running = next(alike, {}) if shared_states(rule) else {}
    for name in shared_states(rule):
        init, per = rule.states[name].init, rule.states[name].per
        start = options[init] if isinstance(init, str) else float(init)
        group.setdefault(name, running.get(name, start) if per == "optimizer" else start)
    if options["ema_warmup"]:
        group.setdefault(AVERAGED_STEPS, first.get(AVERAGED_STEPS, 0.0))
    _list_params(group)
    kind._check_group(group)
    _try_rule(rule, group, options)
    return group


def _list_params(group: dict[str, Any]) -> None:
    """torch splits off names only from 2.6 on. It refuses a set itself."""
    if isinstance(group["params"], Tensor):
        group["params"] = [group["params"]]
    elif not isinstance(group["params"], set):
        group["params"] = given = list(group["params"])
        if given and all(isinstance(pair, tuple) for pair in given):
            group["param_names"], group["params"] = map(list, zip(*given, strict=True))


def _try_rule(rule: Rule, group: dict[str, Any], options: Mapping[str, Any]) -> None:
    """So that a mistake in the rule, or options that it refuses, show before training."""
    tensors = (param for param in group["params"] if isinstance(param, Tensor))
    trained = (param for param in tensors if param.requires_grad and is_trained(param))
    for param in {param.dim(): param for param in trained}.values():
        trace = storage_for(param, rule, options).guarded
        try:
            error = trace.error_for(numbers_of(options))
        except KeyError:  # It depends on the step or the weight, so the step will tell.
            continue
        if error:
            raise error
