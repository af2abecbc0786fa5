"""Checks a batch, and works out each parameter's entry and task. It changes nothing."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from hoststep._ir import Kernel
from hoststep._kernels import Update, update_kernel
from hoststep._launch import Task, dense_like, sharding
from hoststep._optim import state as states
from hoststep._optim.batch import Batch, naming
from hoststep._optim.entry import Entry, check_pair
from hoststep._optim.settings import Settings
from hoststep._optim.storage import ORDINAL_KEY, State, States, Storage, state_device, storage_for
from hoststep._optim.undo import Undo
from hoststep._placement.checks import check_writable


def _free_ordinals(all_state: States) -> Callable[[int], int]:
    """Hands out the ordinal asked for, or the next that no tensor has."""
    taken = {state.get(ORDINAL_KEY) for state in all_state.values() if isinstance(state, dict)}

    def claim(ordinal: int) -> int:
        while ordinal in taken:
            ordinal += 1
        taken.add(ordinal)
        return ordinal

    return claim


def make_entries(
    batch: Batch, settings: Sequence[Settings], all_state: States
) -> tuple[list[Entry], dict[int, State]]:
    """Also returns what the step must set in each state dict, by the dict's id."""
    entries: list[Entry] = []
    earlier: dict[int, Entry] = {}
    all_changes: dict[int, State] = {}
    claim_ordinal = _free_ordinals(all_state)
    for param, grad, (group, position, name) in zip(
        batch.params, batch.grads, batch.places(), strict=True
    ):
        if twin := earlier.get(id(param)):
            entry = Entry(name, param, group, twin.storage, twin.state, twin.repeat + 1)
        else:
            with naming(name):
                storage, options = storage_for(param, settings[group]), settings[group].options
                check_pair(param, grad, settings[group])
                state, device = all_state.get(param, {}), state_device(param, options)
                changes = states.prepare(param, state, storage, device, options)
            if storage.takes_noise and ORDINAL_KEY not in state:
                changes[ORDINAL_KEY] = claim_ordinal(position)
            if changes:
                all_changes[id(state)] = changes
            entry = Entry(name, param, group, storage, state)
        entries.append(entry)
        earlier[id(param)] = entry
    return entries, all_changes


def _checked_sparse(weight: Tensor, grad: Tensor) -> Tensor:
    check_writable(weight)
    grad = grad.detach()
    for indices, size in zip(grad._indices(), grad.shape, strict=False):
        if len(indices) and not 0 <= indices.min() <= indices.max() < size:
            raise ValueError(f"its sparse gradient has an index outside 0 to {size - 1}")
    return grad.coalesce()


def _shares_memory(entry: Entry, entries: Sequence[Entry]) -> bool:
    def home(of: Entry) -> int:
        return sharding.local(of.param).untyped_storage().data_ptr()

    return any(other is not entry and home(other) == home(entry) for other in entries)


def dense_gradients(
    entries: Sequence[Entry], grads: Sequence[Tensor], offloaded: bool
) -> Iterator[Tensor]:
    """A sparse gradient gives its values, and its entry the rows that they belong to."""
    for entry, grad in zip(entries, grads, strict=True):
        if grad.is_sparse:
            with naming(entry.name):
                grad = _checked_sparse(entry.param, grad)
            # Blocks and buckets span rows, and gathered rows would miss another entry's update.
            whole = offloaded or entry.storage.has_blocks or _shares_memory(entry, entries)
            if whole or not grad.sparse_dim():
                grad = grad.to_dense()
            else:
                entry.rows, grad = tuple(grad.indices().clone()), grad.values()
        yield grad


@cache
def _kernel(storage: Storage, grad: torch.dtype, clipped: bool, undo: bool, trade: bool) -> Kernel:
    return update_kernel(
        Update(storage.rule, storage.weight, grad, storage.moments, clipped, undo, trade)
    )


def make_task(
    entry: Entry,
    written: list[Tensor],
    grad: Tensor,
    ordinal: int,
    settings: Settings,
    last_step: Undo | None,
) -> Task:
    """Gives the entry its backups, taking over those of `last_step` where they fit."""
    options = settings.options
    if options["undo"]:
        spare = last_step.backups_for(entry, written) if last_step else None
        entry.backups = spare or list(map(dense_like, written))
    clipped = options["max_grad_norm"] is not None
    kernel = _kernel(entry.storage, grad.dtype, clipped, options["undo"], entry.trades)
    tensors = [written[0], grad, *written[1:], *entry.backups]
    first_index = sharding.first_index(entry.param)
    return Task(entry.name, kernel, tensors, 0, ordinal, first_index)
