"""Brings a table's slots into agreement with this step's tensors. It writes to none of them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hoststep._kernels import Rule
from hoststep._placement import shards
from hoststep._placement.checks import Naming
from hoststep._placement.offload.pipeline import Offload
from hoststep._placement.offload.transfer import Transfer
from hoststep._probe.records import Verdict
from hoststep._probe.table import Given, Table
from hoststep._state.conform import conformed
from hoststep._state.storage import Storage, storage_for
from hoststep._state.stored import read_ordinal
from hoststep._state.tensors import ORDINAL_KEY, StateDict, States
from hoststep._step import engines, gradient
from hoststep._step.gradient import Gradient
from hoststep._step.ordinals import Ordinals
from hoststep._step.slot import ParameterSlot

_MOST_BUILDS = 4


class Mended:
    """A step that is ready: every check has passed, and its tensors are held."""

    def __init__(
        self,
        table: Table[ParameterSlot],
        states: States,
        rule: Rule,
        ordinals: Ordinals,
        offload: Offload | None,
        verdict: int,
        retained: bool = False,
    ) -> None:
        """`verdict` is that of the table's last probe. `retained` says that the ordinals are."""
        self.table, self.states, self._offload = table, states, offload
        self.transfer: Transfer | None = None
        self._rule, self._ordinals = rule, ordinals
        self.given: Given = [None] * len(table.slots)
        self.gradients: dict[int, Gradient] = {}
        self.new_states: dict[int, StateDict] = {}
        """By the parameter's id: what its state dict must hold, if the step is taken."""
        self._weights: dict[int, Tensor] = {}
        self._unmirrored: dict[int, Tensor] = {}
        self._built: Counter[int] = Counter()
        self._claimed = retained
        self._held: list[Any] = []
        self.written: list[Tensor] = []

        try:
            self._settle(table.differing() if verdict & Verdict.DIFFERS else [])
        except BaseException:
            for index in self._built:  # Or the next step would pass what this one has refused.
                table.slots[index].forget()
            raise

    def _settle(self, needy: Sequence[int]) -> None:
        table, states = self.table, self.states
        while True:
            self._mend(needy)
            self._held, self.written = [], []
            found = states if isinstance(states, dict) else {}
            verdict = table.probe(None, found, self.given, self._held, self.written)
            needy = (
                table.differing() if verdict & Verdict.DIFFERS else self._unfit_for_waves(verdict)
            )
            if not needy:
                break
        self.active = table.active()
        self.waves = table.untangle(self.given) if verdict & Verdict.TANGLED else [self.active]
        if built := [table.slots[index] for index in self._built]:
            engines.check_flat_shards(
                ((slot.weight, slot.storage) for slot in built), built[0].group.read
            )

    def state_of(self, slot: ParameterSlot) -> StateDict:
        return self.new_states.get(id(slot.weight)) or self.states.get(slot.weight, {})

    def _unfit_for_waves(self, verdict: int) -> list[int]:
        active = self.table.active() if verdict & Verdict.TANGLED else []
        for slot in (self.table.slots[index] for index in active):
            if slot.trades:  # Another slot may have the same state tensors.
                slot.may_trade = False
                slot.forget()
        return [i for i in active if self.given[i] is None or not self.table.slots[i].watches]

    def _storage(self, slot: ParameterSlot) -> Storage:
        return storage_for(slot.weight, self._rule, slot.group.current())

    def _mend(self, needy: Sequence[int]) -> None:
        unseen = {index for index in needy if index not in self.gradients}
        for index in sorted(unseen):
            self._find_gradient(index)
        if self._offload and unseen:
            self._mirror(self._offload)
        for index in needy:
            if index not in self.gradients:
                continue
            slot = self.table.slots[index]
            with Naming(slot.name):
                if index not in unseen or not slot.may_fit(
                    self.gradients[index], self.state_of(slot)
                ):
                    self._build(index)
                self.given[index] = slot.tensors(
                    self._weights[index], self.gradients[index].values, self.state_of(slot)
                )

    def _find_gradient(self, index: int) -> None:
        slot = self.table.slots[index]
        param, grad = slot.weight, slot.weight.grad
        if grad is None:  # Another thread has taken it.
            return
        options = slot.group.current() if grad.is_sparse else slot.group.read
        with Naming(slot.name):
            gradient.check_pair(param, grad, self._rule, options)
            if grad.is_sparse:
                self.gradients[index] = gradient.of_sparse(
                    param, grad, self._storage(slot), options
                )
            else:
                self.gradients[index] = Gradient(gradient.dense(param, grad))
        self._weights[index] = shards.local(param)

    def _mirror(self, offload: Offload) -> None:
        """Puts the host's copies in place of the weights and gradients."""
        slots = {index: self.table.slots[index] for index in self.gradients}
        for slot in slots.values():
            if not slot.watches:
                with Naming(slot.name):
                    self._storage(slot)

        def state_bytes() -> int:
            return sum(self._storage(s).nbytes(s.weight.numel()) for s in slots.values())

        names, params = [s.name for s in slots.values()], [s.weight for s in slots.values()]
        grads = [self._unmirrored.setdefault(i, g.values) for i, g in self.gradients.items()]
        self.transfer = offload.begin_transfer(names, params, grads, state_bytes)
        for index, param in zip(slots, params, strict=True):
            self._weights[index], grad = self.transfer.on_host(param)
            self.gradients[index] = self.gradients[index]._replace(values=grad)

    def _build(self, index: int) -> None:
        slot = self.table.slots[index]
        self._built[index] += 1
        if self._built[index] > _MOST_BUILDS:
            raise RuntimeError("its tensors keep changing while the step looks at them")
        param, storage, old = slot.weight, self._storage(slot), self.state_of(slot)
        slot.group.add_switches(storage.switches)
        state = conformed(param, old, storage, slot.group.current())
        if state.keys() != old.keys() or any(value is not old[key] for key, value in state.items()):
            self.new_states[id(param)] = state
        ordinal = 0
        if ORDINAL_KEY in old:  # A wrapper has put a checkpoint's state here.
            self._ordinals.known[param] = read_ordinal(old)
        if storage.takes_noise:
            if not self._claimed and (not old or param not in self._ordinals.known):
                self._ordinals.retain(self.states)
                self._claimed = True
            ordinal = self._ordinals.claim(param, slot.position)
        slot.build(self._weights[index], self.gradients[index], state, storage, ordinal)
