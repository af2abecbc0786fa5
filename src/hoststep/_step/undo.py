"""What `rollback()` needs. The update kernel itself writes the old values to the backups."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._backends.memory import check_backed, is_backed
from hoststep._placement import shards
from hoststep._placement.checks import Naming, check_addressable, check_writable
from hoststep._placement.layout import dense_like
from hoststep._state.storage import Storage
from hoststep._state.tensors import StateDict, States, expected_form, line_shape, raw
from hoststep._step.slot import ParameterSlot
from hoststep._step.sparse import Selection

ABSENT = object()


def _writing(tensor: Tensor) -> AbstractContextManager[object]:
    """A tensor that was made in inference mode can be written only there."""
    return torch.inference_mode() if tensor.is_inference() else nullcontext()


def _put_back(entries: dict[str, Any], key: str, old: object) -> None:
    if old is ABSENT:
        entries.pop(key, None)
    else:
        entries[key] = old


def trade(slot: ParameterSlot, state: StateDict) -> None:
    """Each state tensor stays the same object."""
    for buffer, backup in zip(slot.storage.buffers, slot.backups[1:], strict=True):
        tensor = state[buffer.name]
        tensor.data, backup.data = backup.data, tensor.data
    _point_at_backups(slot)


def _point_at_backups(slot: ParameterSlot) -> None:
    """After a trade they have the state's old storage, which whoever held it may have resized."""
    first = 1 + len(slot.backups)  # After the tensors that they are for, and the gradient.
    for place, backup in enumerate(slot.backups, first):
        if not is_backed(backup, backup.data_ptr(), backup.nbytes):
            backup.data = dense_like(backup)
        slot.row.addresses[place] = backup.data_ptr()


@dataclass
class Entry:
    """One slot's past. It keeps none of the state that the step has left."""

    name: str
    param: Tensor
    storage: Storage
    form: tuple[torch.dtype, torch.Size]
    selection: Selection | None
    cells: dict[str, float]
    lines: dict[str, Tensor]
    replaced: StateDict
    """What the step took out of the state dict, and ABSENT for each key that it added."""
    backups: Sequence[Tensor] = ()

    @staticmethod
    def before(slot: ParameterSlot, state: StateDict, selection: Selection | None) -> "Entry":
        if slot.trades:
            _point_at_backups(slot)
        storage, take = slot.storage, selection.take if selection else Tensor.clone
        cells = {key: state[key].item() for key in storage.cells}
        lines = {key: take(raw(state[key]).detach()) for key in storage.lines}
        form = slot.weight.dtype, slot.weight.shape
        return Entry(
            slot.name, slot.weight, storage, form, selection, cells, lines, {}, slot.backups
        )

    def _targets(self, state: StateDict) -> list[tuple[Tensor, Tensor, bool]]:
        """Each raw tensor, its old values, and whether it has one for each block."""
        tensors, per_block = self.storage.written(self.param, state), self.storage.per_block
        lines = [(raw(state[key]), old, False) for key, old in self.lines.items()]
        return [*zip(tensors, self.backups, per_block, strict=True), *lines]

    def _is_intact(self, state: StateDict) -> bool:
        param, storage = self.param, self.storage
        tensors = [state.get(key) for key in storage.keys]
        if not all(isinstance(t, Tensor) and t.layout is torch.strided for t in tensors):
            return False
        forms = {buffer.name: expected_form(param, buffer) for buffer in storage.buffers}
        for name in storage.lines:
            forms[name] = storage.precise, line_shape(param, storage.rule.states[name])
        return (param.dtype, param.shape) == self.form and all(
            (state[key].dtype, state[key].shape) == form for key, form in forms.items()
        )

    def check(self, states: States) -> None:
        if not self._is_intact(state := states.get(self.param, {})):
            raise RuntimeError(
                f"{self.name}: its shape, dtype or state has been changed since the step, "
                "so the step cannot be rolled back"
            )
        written = {"weight": self.param} | {key: state[key] for key in self.storage.keys}
        with Naming(f"cannot roll back {self.name}"):
            for key, tensor in written.items():
                check_addressable(shards.local(tensor), key)
                check_writable(shards.local(tensor), key)
            for backup in self.backups:  # It may have the storage that a moment had.
                check_backed(backup, "a backup")

    def restore(self, states: States) -> None:
        state = states[self.param]
        for tensor, old, per_block in self._targets(state):
            with _writing(tensor):
                if self.selection is None:
                    tensor.detach().copy_(old)
                else:
                    self.selection.put(tensor, old, per_block)
        for key, number in self.cells.items():
            with _writing(state[key]):
                state[key].data.fill_(number)  # As a step does, it leaves the version.
        for key, old in self.replaced.items():
            _put_back(state, key, old)
        if not state:
            del states[self.param]
        increment_version([self.param])


@dataclass
class Overwritten:
    """The old values of one tensor of a weight's state, where the weight itself took no step."""

    name: str
    param: Tensor
    key: str
    old: Tensor

    def check(self, states: States) -> None:
        found = states.get(self.param, {}).get(self.key)
        if not isinstance(found, Tensor) or raw(found).shape != self.old.shape:
            raise RuntimeError(f"{self.name}: its {self.key} has been changed since the step")
        check_writable(raw(found), f"cannot roll back {self.name}: {self.key}")

    def restore(self, states: States) -> None:
        with _writing(tensor := raw(states[self.param][self.key])):
            tensor.detach().copy_(self.old)


@dataclass
class GroupNumber:
    """The old value of a number that a step keeps in a param group."""

    group: dict[str, Any]
    key: str
    old: object

    def check(self, states: States) -> None:
        pass

    def restore(self, states: States) -> None:
        _put_back(self.group, self.key, self.old)


Past = list[Entry | Overwritten | GroupNumber]
"""What takes back one step."""


@torch.no_grad()
def roll_back(past: Past, states: States) -> None:
    for entry in past:
        entry.check(states)
    for entry in reversed(past):  # Last first, for weights that share memory.
        entry.restore(states)
