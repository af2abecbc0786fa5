"""Notices what torch.distributed.checkpoint has left out of a load.

It fills the optimizer's own tensors in place, and can be told to pass over those that a checkpoint
lacks. Filling a tensor raises its version, which a step never does to the count.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._kernels import AVERAGE
from hoststep._placement import shards
from hoststep._state import stored
from hoststep._state.storage import Storage
from hoststep._state.tensors import BLOCK_LAYOUT_KEY

_ONE_SIDE_IS_INT8 = (
    "its moments were not loaded, as only one of the checkpoint and the optimizer has int8 "
    "state; load it with the state_dtype that saved it, then convert with load_state_dict"
)


def _version(value: Any) -> int:
    counts = isinstance(value, Tensor) and not value.is_inference()
    return shards.local(value)._version if counts else 0


def prepare(live: Mapping[str, Any]) -> None:
    """Before state is handed out: a count that the user has written must not look filled."""
    if isinstance(layout := live.get(BLOCK_LAYOUT_KEY), Tensor):
        for _ in range(_version(live.get("step")) - _version(layout)):
            increment_version(layout)


def loaded_part(
    saved: Mapping[str, Any], live: Mapping[str, Any], storage: Storage, saved_as_int8: bool
) -> dict[str, Any]:
    """`saved`, less an average that is still the untrained weight. Raises if moments are left out.

    Between int8 and float state, all of them are.
    """
    loaded = dict(saved)
    for keys in map(stored.keys_of, storage.rule.states):
        both = keys.values, keys.codes
        merged = all(key in saved for key in both)
        if merged and any(saved[key] is not live.get(key) for key in both):
            raise ValueError(_ONE_SIDE_IS_INT8)
    step, layout = saved.get("step"), saved.get(BLOCK_LAYOUT_KEY)
    if step is not live.get("step") or not _version(step):
        return loaded
    narrow = (name for name, _ in storage.moments if storage.rule.states[name].narrow)
    left_out = saved_as_int8 if layout is None else _version(layout) < _version(step)
    if left_out and any(stored.holds(saved, name) for name in narrow):
        raise ValueError(_ONE_SIDE_IS_INT8)
    if saved.get(AVERAGE) is live.get(AVERAGE) and not _version(saved.get(AVERAGE)):
        loaded.pop(AVERAGE, None)
    return loaded
