"""Brings a table's slots into agreement with this step's tensors. It writes to none of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hoststep._backends import Work
from hoststep._placement import shards
from hoststep._placement.checks import Naming
from hoststep._placement.offload.pipeline import Offload
from hoststep._placement.offload.released import reclaim
from hoststep._placement.offload.transfer import Transfer
from hoststep._probe.records import Verdict
from hoststep._probe.table import Given, Table
from hoststep._state.conform import conformed
from hoststep._state.lookup import read_ordinal
from hoststep._state.tensors import ORDINAL_KEY, StateDict, States
from hoststep._step import engines, gradient
from hoststep._step.gradient import Gradient
from hoststep._step.norm import Norm
from hoststep._step.ordinals import Ordinals
from hoststep._step.slot import ParameterSlot

_MOST_BUILDS = 4


@dataclass
class Surroundings:
    """What all of an optimizer's slots share."""

    ordinals: Ordinals
    offload: Offload | None = None
    norm: Norm = field(default_factory=Norm)
    has_new_state: bool = False
    """A step has made or converted state since the budget last looked."""


class Mended:
    """Slots that are ready: every check has passed, and their tensors are held."""

    def __init__(
        self,
        table: Table[ParameterSlot],
        states: States,
        around: Surroundings,
        verdict: int,
        grad_factor: float,
        is_whole: bool,
        grads: Mapping[int, Tensor] = {},
    ) -> None:
        """`verdict` is that of the table's last probe. `is_whole` says that it has every slot.

        `grads` are by the id of an offloaded weight whose `.grad` holds only a placeholder.
        """
        self._grads = grads
        self.table, self.states, self.grad_factor, self._around = table, states, grad_factor, around
        self.transfer: Transfer | None = None
        self.given: Given = [None] * len(table.slots)
        self.gradients: dict[int, Gradient] = {}
        self.new_states: dict[int, StateDict] = {}
        """By the parameter's id: what its state dict must hold, if the step is taken."""
        self._weights: dict[int, Tensor] = {}
        self._on_device: dict[int, Tensor] = {}
        self._built: Counter[int] = Counter()
        self._retained = not is_whole
        self._held: list[Any] = []
        self.written: list[Tensor] = []
        self.stepped: list[ParameterSlot] = []
        self.ghosts = {
            index
            for index, slot in enumerate(table.slots if is_whole else ())
            if slot.split
            and slot.weight.grad is None
            and (slot.weight.requires_grad or slot.weight in states)
            and slot.involves_other_ranks()
        }
        """They have no gradient here, but must join the collectives of a rank that has one."""
        try:
            self._settle([*self.ghosts, *(table.differing() if verdict & Verdict.DIFFERS else ())])
        except BaseException:
            for index in self._built:  # Or the next step would pass what this one has refused.
                table.slots[index].forget()
            raise

    def _settle(self, needy: Sequence[int]) -> None:
        table, found = self.table, self.states if isinstance(self.states, dict) else {}
        while True:
            self._mend(needy)
            self._held, self.written = [], []
            verdict = table.probe(None, found, self.given, self._held, self.written)
            self.active = table.active()
            if verdict & Verdict.DIFFERS:
                needy = table.differing()
            else:
                needy = self._unfit_for_waves(verdict) or self._work_out_scalars()
            if not needy:
                break
        self.waves = table.untangle(self.given) if verdict & Verdict.TANGLED else [self.active]
        if built := [table.slots[index] for index in self._built]:
            engines.check_flat_shards(
                ((slot.weight, slot.storage) for slot in built), built[0].group.read
            )

    def state_of(self, slot: ParameterSlot) -> StateDict:
        return self.new_states.get(id(slot.weight)) or self.states.get(slot.weight, {})

    def _unfit_for_waves(self, verdict: int) -> list[int]:
        active = self.active if verdict & Verdict.TANGLED else []
        for slot in (self.table.slots[index] for index in active):
            if slot.trades:  # Another slot may have the same state tensors.
                slot.may_trade = False
                slot.forget()
        return [i for i in active if self.given[i] is None or not self.table.slots[i].watches]

    def _work_out_scalars(self) -> list[int]:
        """Raises what a rule does for its numbers. Gives the slots that need a wider count."""
        if not (faulty := self.table.launch(Work.SCALARS, self.grad_factor)):
            return []
        slots = {index: self.table.slots[index] for index in self.active}
        outgrown = [i for i, slot in slots.items() if slot.has_outgrown_count(self.state_of(slot))]
        if self.active[faulty - 1] not in outgrown:
            slot = slots[self.active[faulty - 1]]
            slot.refuse(self.state_of(slot))
        for index in outgrown:
            slots[index].forget()
        return outgrown

    def _mend(self, needy: Sequence[int]) -> None:
        unseen = {index for index in needy if index not in self.gradients}
        for index in sorted(unseen):
            self._find_gradient(index)
        if self._around.offload and any(self.table.slots[index].offloaded for index in unseen):
            self._lend_host_copies(self._around.offload)
        for index in filter(self.gradients.__contains__, needy):
            slot, found = self.table.slots[index], self.gradients[index]
            with Naming(slot.name):
                if index not in unseen or not slot.may_fit(found, self.state_of(slot)):
                    self._build(index)
                weight = self._weights[index]
                self.given[index] = slot.tensors(weight, found.values, self.state_of(slot))

    def _find_gradient(self, index: int) -> None:
        slot = self.table.slots[index]
        if not slot.offloaded:
            reclaim(slot.weight)
        param, grad = slot.weight, self._grads.get(id(slot.weight), slot.weight.grad)
        self._weights[index] = weight = shards.local(param)
        if index in self.ghosts:
            self.gradients[index] = Gradient(gradient.zeros_like(weight, weight.dtype))
        if grad is None:  # Unless it is a ghost, another thread has taken it.
            return
        options = slot.options() if grad.is_sparse else {"offload": slot.offloaded}
        with Naming(slot.name):
            gradient.check_pair(param, grad, slot.group.rule, options)
            if grad.is_sparse:
                self.gradients[index] = gradient.of_sparse(
                    param, grad, slot.find_storage(), options
                )
            else:
                self.gradients[index] = Gradient(gradient.dense(param, grad))

    def _lend_host_copies(self, offload: Offload) -> None:
        """Puts the host's copies in place of the offloaded weights and their gradients."""
        slots = {i: slot for i in sorted(self.gradients) if (slot := self.table.slots[i]).offloaded}
        for index, slot in slots.items():
            if not slot.watches:
                with Naming(slot.name):
                    slot.find_storage()
            values, selection, _ = self.gradients[index]
            if selection is not None:  # Its values are on the host already.
                values = gradient.zeros_like(slot.weight, slot.weight.dtype)
            self._on_device.setdefault(index, values)

        def state_bytes() -> int:
            return sum(slot.find_storage().nbytes(slot.weight) for slot in slots.values())

        names, params = [s.name for s in slots.values()], [s.weight for s in slots.values()]
        grads = [self._on_device[index] for index in slots]
        self.transfer = offload.begin_transfer(names, params, grads, state_bytes)
        for index, param in zip(slots, params, strict=True):
            self._weights[index], grad = self.transfer.on_host(param)
            if self.gradients[index].selection is None:
                self.gradients[index] = self.gradients[index]._replace(values=grad)

    def _build(self, index: int) -> None:
        slot, ordinals = self.table.slots[index], self._around.ordinals
        self._built[index] += 1
        if self._built[index] > _MOST_BUILDS:
            raise RuntimeError("its tensors keep changing while the step looks at them")
        param, storage, old = slot.weight, slot.find_storage(), self.state_of(slot)
        slot.group.add_switches(storage.switches)
        state = conformed(param, old, storage, slot.options())
        if state.keys() != old.keys() or any(value is not old[key] for key, value in state.items()):
            self.new_states[id(param)] = state
        ordinal = 0
        if ORDINAL_KEY in old:  # A wrapper has put a checkpoint's state here.
            ordinals.known[param] = read_ordinal(old)
        if storage.takes_noise:
            if not self._retained and (not old or param not in ordinals.known):
                ordinals.retain(self.states)
                self._retained = True
            ordinal = ordinals.claim(param, slot.position)
        weight, found = self._weights[index], self.gradients[index]
        slot.build(weight, found, state, storage, ordinal, self._around.norm)
