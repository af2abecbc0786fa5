"""What a checkpoint says about each param group, beside its options.

torch.distributed.checkpoint refuses a checkpoint that lacks any value of the optimizer's own
`state_dict()`, and older checkpoints lack these. It passes over an empty dict, so each note is
written as `{subject: {text: {}}}`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from hoststep._kernels import AVERAGE, Rule
from hoststep._state import lookup

NOTES_KEY = "hoststep_notes"
_ONE_RULE = {"Adam", "AdamW"}
"""They differ in an option, and torch.optim loads either's state into the other too."""


def has_only_unknown_tensors(state: Mapping[str, Any], rule: Rule) -> bool:
    known = any(lookup.holds(state, name) for name in rule.states)
    others = lookup.users_own(state, rule).values()
    return not known and any(isinstance(value, Tensor | Mapping) for value in others)


def _count(state: Mapping[str, Any]) -> int:
    try:
        return int(lookup.read_step(state))
    except ValueError:
        return 0


def write(rule: Rule, states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """`states` are those of the group's weights, in order."""
    texts = {"rule": rule.name}
    if any(AVERAGE in state for state in states):
        texts["averaged_steps"] = " ".join(str(_count(state)) for state in states)
    if own := [str(i) for i, state in enumerate(states) if has_only_unknown_tensors(state, rule)]:
        texts["only_own_keys"] = " ".join(own)
    return {subject: {text: {}} for subject, text in texts.items()}


def _read(group: Mapping[str, Any], subject: str) -> str | None:
    notes = group.get(NOTES_KEY)
    found = notes.get(subject) if isinstance(notes, Mapping) else None
    return str(next(iter(found))) if isinstance(found, Mapping) and found else None


def check_rule(saved: Mapping[str, Any], group: Mapping[str, Any], rule: Rule) -> None:
    names = [_read(saved, "rule")]
    if NOTES_KEY in saved or "rule" in group:  # In an older checkpoint it is a key of the user's.
        names.append(saved.get("rule"))
    for name in names:
        if isinstance(name, str) and name != rule.name and {name, rule.name} != _ONE_RULE:
            raise ValueError(
                f"it was saved by {name}, and is not for {rule.name}; if those are one rule that "
                f"has been renamed, delete {NOTES_KEY!r} and 'rule' from the checkpoint's groups"
            )


def averaged_steps(saved: Mapping[str, Any]) -> list[int]:
    """For each weight, the count at which its average was last brought up to date; or 0."""
    counts = (_read(saved, "averaged_steps") or "").split()
    size = len(saved["params"])
    return list(map(int, counts)) if len(counts) == size else [0] * size


def only_own_keys(saved: Mapping[str, Any]) -> set[int]:
    """The positions of the weights whose state held keys of the user's, and none of the rule's."""
    return set(map(int, (_read(saved, "only_own_keys") or "").split()))
