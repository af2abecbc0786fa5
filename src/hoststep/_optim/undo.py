"""What `rollback()` needs. The update kernel itself writes the old values to the backups."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._launch import memory_order
from hoststep._optim.batch import naming
from hoststep._optim.entry import Entry
from hoststep._optim.storage import State, States, raw
from hoststep._placement.checks import check_writable

_WORTH_TRADING = 1 << 16


def _owns_its_memory(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.is_complex():
        return False
    storage = tensor.untyped_storage()
    whole = storage.nbytes() == tensor.nbytes and tensor.data_ptr() == storage.data_ptr()
    return whole and storage.resizable() and tensor.data_ptr() % 64 == 0 and not tensor.is_shared()


def choose_traders(entries: Sequence[Entry], states: Sequence[State]) -> None:
    """Writing new state beside the old, and trading the two, saves writing both.

    Weights cannot trade, as models hold views of them.
    """
    tensors = [[s[b.name] for b in e.storage.buffers] for e, s in zip(entries, states, strict=True)]
    uses = Counter(id(tensor) for of_entry in tensors for tensor in of_entry)
    for entry, of_entry in zip(entries, tensors, strict=True):
        entry.trades = (
            entry.param.numel() >= _WORTH_TRADING
            and entry.rows is None
            and all(uses[id(tensor)] == 1 and _owns_its_memory(tensor) for tensor in of_entry)
        )


def trade(entries: Sequence[Entry]) -> None:
    """Each state tensor stays the same object."""
    for entry in entries:
        tensors = [entry.state[buffer.name] for buffer in entry.storage.buffers]
        for tensor, backup in zip(tensors, entry.backups[1:], strict=True):
            tensor.data, backup.data = backup.data, tensor.data
        increment_version(tensors)


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype is second.dtype


@dataclass
class Undo:
    entries: Sequence[Entry]
    counts: Sequence[float]
    replaced: dict[int, State]
    """The old contents of each state dict that the step filled or changed, by its id."""

    @cached_property
    def _backups(self) -> dict[tuple[int, int], list[Tensor]]:
        return {(id(entry.param), entry.repeat): entry.backups for entry in self.entries}

    def backups_for(self, entry: Entry, written: Sequence[Tensor]) -> list[Tensor] | None:
        """This record's backups, if they suit the next step. They keep their values until then."""
        backups = self._backups.get((id(entry.param), entry.repeat), [])
        fit = len(backups) == len(written) and all(
            _alike(old, new) and old.device == new.device and memory_order(old) == memory_order(new)
            for old, new in zip(backups, written, strict=True)
        )
        return backups if fit else None

    def _check(self, all_state: States) -> None:
        for entry in self.entries:
            keys = ("step", *(buffer.name for buffer in entry.storage.buffers))
            intact = all_state.get(entry.param) is entry.state and all(
                isinstance(entry.state.get(key), Tensor) for key in keys
            )
            if intact and entry.rows is None:
                intact = all(map(_alike, entry.written(entry.param, entry.state), entry.backups))
            if not intact:
                raise RuntimeError(
                    f"{entry.name}: its shape, dtype or state has been changed since the step, "
                    "so the step cannot be rolled back"
                )
            with naming(f"cannot roll back {entry.name}"):
                check_writable(raw(entry.param))

    def apply(self, all_state: States) -> None:
        self._check(all_state)
        with torch.no_grad():
            # Last first, for weights that share memory.
            for entry, count in zip(reversed(self.entries), reversed(self.counts), strict=True):
                entry.put(entry.param, entry.backups)
                entry.state["step"].data.fill_(count)  # As a step does, it leaves the version.
                if not entry.repeat and (old := self.replaced.get(id(entry.state))) is not None:
                    entry.state.clear()
                    entry.state.update(old)
                    if not old:
                        del all_state[entry.param]
            increment_version([entry.param for entry in self.entries])
