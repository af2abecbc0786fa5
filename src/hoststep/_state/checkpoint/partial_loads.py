"""Notices what torch.distributed.checkpoint has left out of a load.

It fills the optimizer's own tensors in place, and can be told to pass over those that a checkpoint
lacks. Filling a tensor raises its version, which a step never does to the count.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hoststep._kernels import AVERAGE
from hoststep._placement import shards
from hoststep._state import lookup
from hoststep._state.storage import Storage
from hoststep._state.tensors import BLOCK_LAYOUT_KEY, RESIDUAL_KEY

_ONE_SIDE_IS_INT8 = (
    "its moments were not loaded, as only one of the checkpoint and the optimizer has int8 "
    "state; load it with the state_dtype that saved it, then convert with load_state_dict"
)

_handed_out = WeakIdKeyDictionary()
"""For each live count: whether it was 0 at the last `state_dict()`, and its state's versions."""


def _versions(state: Mapping[str, Any]) -> dict[str, int]:
    """An empty shard is never filled, so it tells nothing."""
    tensors = {key: shards.local(v) for key, v in state.items() if isinstance(v, Tensor)}
    return {key: t._version for key, t in tensors.items() if t.numel() and not t.is_inference()}


def note_versions(live: Mapping[str, Any]) -> None:
    if isinstance(count := live.get("step"), Tensor):
        _handed_out[count] = lookup.is_unstarted(live), _versions(live)


def check_filled(
    saved: Mapping[str, Any], live: Mapping[str, Any], storage: Storage, saved_as_int8: bool
) -> set[str]:
    """Raises if a load has left out state that the rule needs. Gives the keys of any other."""
    declared = storage.rule.states
    for keys in map(lookup.keys_of, declared):
        both = keys.values, keys.codes
        if all(key in saved for key in both) and any(saved[k] is not live.get(k) for k in both):
            raise ValueError(_ONE_SIDE_IS_INT8)
    if not isinstance(count := live.get("step"), Tensor) or count not in _handed_out:
        return set()
    (was_new, before), now = _handed_out[count], _versions(live)
    unfilled = {k for k in before if saved.get(k) is live.get(k) and now.get(k) == before[k]}
    untouched = unfilled >= before.keys() - {AVERAGE}  # A skipped step renews the average.
    if untouched or ("step" in unfilled and count) or not (was_new or saved.get("step") is count):
        return set()
    left_out = [name for name in declared if unfilled & {name, lookup.keys_of(name).codes}]
    narrow = any(declared[name].narrow and declared[name].per == "element" for name in left_out)
    if narrow and (BLOCK_LAYOUT_KEY in unfilled if BLOCK_LAYOUT_KEY in live else saved_as_int8):
        raise ValueError(_ONE_SIDE_IS_INT8)
    if not was_new:  # The user may have written the count, and meant the rest to stay.
        return set()
    # Other libraries save no count for a rule that ignores it.
    for key in (*left_out, *(unfilled & {"step"} if storage.needs_count else ())):
        if key not in storage.optional:
            raise ValueError(f"the load has left out its {key!r}, which the checkpoint lacks")
    return unfilled & {AVERAGE, RESIDUAL_KEY}
