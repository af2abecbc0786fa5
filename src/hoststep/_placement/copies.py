"""The copies of weights that torch keeps, which go stale when weights change between steps."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hoststep._placement import shards


def fsdp_groups(weights: Iterable[Tensor]) -> Iterator[Any]:
    """FSDP2's groups that hold one of the weights. Nothing public leads from a weight to them."""
    sharded = {id(weight) for weight in weights if shards.is_sharded(weight)}
    registry = sys.modules.get("torch.distributed._composable_state")
    if not (sharded and registry):
        return
    for state in set(map(registry._get_module_state, list(registry._module_state_mapping))):
        groups = getattr(state, "_fsdp_param_groups", None)  # Older torch has only one.
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            if group and any(id(param.sharded_param) in sharded for param in group.fsdp_params):
                yield group


def drop_copies(weights: Iterable[Tensor]) -> None:
    """Makes the next forward read these weights anew. Call it before setting them to others.

    Autocast keeps its casts until its region ends, and FSDP2 keeps a module's weights gathered
    after a forward that has no backward.
    """
    torch.clear_autocast_cache()
    for group in fsdp_groups(weights):
        group.wait_for_unshard()  # A prefetch may be under way.
        group.reshard()


def follow_shards(weights: Iterable[Tensor]) -> None:
    """Tells FSDP2 that these weights have been given other memory."""
    for group in fsdp_groups(weights):
        for param in group.fsdp_params:
            param.reset_sharded_param()
