"""Keeps an optimizer's slots, and where each lives, in agreement with its param groups."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from hoststep._backends import requested_target
from hoststep._kernels import Rule
from hoststep._options import Options, check_agreement, in_group, parameter_name
from hoststep._placement import shards
from hoststep._placement.budget import Budget, Need
from hoststep._placement.checks import Naming
from hoststep._placement.offload.pipeline import Offload
from hoststep._probe.records import Verdict
from hoststep._probe.table import Table
from hoststep._state.conform import conformed
from hoststep._state.storage import storage_for
from hoststep._state.tensors import WEIGHT_DTYPES, States
from hoststep._step.group import Group
from hoststep._step.mending import Surroundings
from hoststep._step.norm import is_measured
from hoststep._step.ordinals import Ordinals
from hoststep._step.slot import ParameterSlot

Groups = Sequence[dict[str, Any]]
RuleOf = Callable[[Mapping[str, Any]], tuple[Rule, Options]]
"""Gives a param group's rule, and the options that the group has."""

_OF_GROUPS = Verdict.REGROUP | Verdict.REREAD


def is_trained(param: Tensor, states: Mapping[Any, Any] = {}) -> bool:
    if is_lazy(param) or param.dtype not in WEIGHT_DTYPES:
        return False
    return param.requires_grad or param.grad is not None or bool(states.get(param))


def needs_of(rule_of: RuleOf, groups: Groups, states: States) -> list[Need]:
    """The bytes of state that each weight has, or will have after its first step."""
    found = []
    for index, group in enumerate(groups):
        rule, spec = rule_of(group)
        options = spec.running().read(group, in_group(index))
        opaque = [name for name, declared in rule.states.items() if declared.per == "opaque"]
        for param in (param for param in group["params"] if is_trained(param, states)):
            own = map(states.get(param, {}).get, opaque)
            nbytes = storage_for(param, rule, options).nbytes(param)
            nbytes += sum(tensor.nbytes for tensor in own if tensor is not None)
            found.append(Need(id(param), shards.local(param).device, nbytes, options["offload"]))
    return found


class Roster:
    def __init__(
        self, rule_of: RuleOf, ordinals: dict[Tensor, int], earlier: "Roster | None" = None
    ) -> None:
        """A load passes the `earlier` one, since gradients may be waiting on the host."""
        self.rule_of = rule_of
        self._sources: Groups = ()
        self.around = Surroundings(Ordinals(ordinals), earlier.offload if earlier else None)
        self.budget: Budget = earlier.budget if earlier else Budget()
        self._table: Table[ParameterSlot] | None = None
        self._target = ""
        self._outside: dict[Rule, int] = {}
        """The rules that read values from outside, and what those were."""
        self.whole: dict[str, Any] = {}
        """The first group's options, for those that are of the whole optimizer."""
        self.measures = self.averages = self.needs_care = False
        self.within_block = False
        """Of `step_in_backward()`, which releases gradients whatever the option says."""
        self._parts: dict[tuple[ParameterSlot, ...], Table[ParameterSlot]] = {}

    @property
    def offload(self) -> Offload | None:
        return self.around.offload

    @property
    def ordinals(self) -> Ordinals:
        return self.around.ordinals

    @property
    def slots(self) -> Sequence[ParameterSlot]:
        return self._table.slots if self._table else ()

    def groups(self) -> Iterator[tuple[Group, dict[str, Any]]]:
        """Each as it was last read, with the param group that it was read from."""
        return zip(self._table.groups if self._table else (), self._sources, strict=True)

    def read_groups(self, groups: Groups, states: States) -> None:
        self.probe(groups, states, None, [], [])

    def probe(
        self,
        groups: Groups,
        states: States,
        found: States | None,
        held: list[Any],
        written: list[Tensor],
    ) -> tuple[Table[ParameterSlot], int]:
        """The table of today's groups, and the verdict on its slots, whose state is in `found`."""
        table, self._sources = self._table, groups
        if table is None or self._target != requested_target() or (self._outside and self._moved()):
            self._table, self._target, self._outside = None, requested_target(), {}
            table, verdict = Table([]), Verdict.REGROUP
        else:
            verdict = table.probe(groups, found, None, held, written)
        if verdict & _OF_GROUPS:
            table = self._regroup(table, groups, states, verdict)
            verdict = table.probe(None, found, None, held, written)
        return table, verdict

    def table_of(self, slots: Sequence[ParameterSlot]) -> Table[ParameterSlot]:
        """Backward finishes the same parts at each step, so their tables are kept."""
        key = tuple(slots)
        if key not in self._parts:
            if len(self._parts) > len(self.slots):
                self._parts.clear()
            self._parts[key] = Table(sorted(slots, key=lambda slot: slot.position))
        return self._parts[key]

    def _moved(self) -> bool:
        """Whether a rule must be traced again."""
        for rule, seen in self._outside.items():
            if rule.outside() != seen:
                warnings.warn(
                    f"a variable that {rule.name} reads from outside has changed, so it is "
                    "compiled again; make that value an option, and set it in the param groups",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return True
        return False

    def _regroup(
        self, table: Table[ParameterSlot], groups: Groups, states: States, verdict: int
    ) -> Table[ParameterSlot]:
        """Reads the groups that have changed. A slot stays while its weight and its `Group` do."""
        read: list[Group] = table.groups[: len(groups)]
        for index, group in enumerate(groups):
            is_new, where = index == len(read), in_group(index)
            suspect = not is_new and (verdict & Verdict.REGROUP or read[index].changed)
            if is_new or (suspect and not read[index].refresh(group, where)):
                rule, spec = self.rule_of(group)
                read[index : index + 1] = [Group(rule, spec.running(), group, where)]
            if read[index].changed or read[0].changed:
                check_agreement(read[0].read, read[index].read, where)
        if verdict & Verdict.REGROUP or not all(map(is_, read, table.groups)):
            table = self._relist(table, groups, read, states)
        self._table = table
        for known in read:
            known.accept()
        return table

    def _relist(
        self, table: Table[ParameterSlot], groups: Groups, read: list[Group], states: States
    ) -> Table[ParameterSlot]:
        spare: dict[tuple[int, Group], list[ParameterSlot]] = defaultdict(list)
        for slot in reversed(table.slots):
            spare[id(slot.weight), slot.group].append(slot)
        slots: list[ParameterSlot] = []
        for index, (group, known) in enumerate(zip(groups, read, strict=True)):
            for position, param in enumerate(group["params"]):
                name, kept = parameter_name(group, index, position), spare.get((id(param), known))
                slots.append(kept.pop() if kept else ParameterSlot(name, param, known, 0))
                slots[-1].name, slots[-1].position = name, len(slots) - 1
        self._parts.clear()
        self._outside = {g.rule: g.rule.outside() for g in read if not g.rule.sealed}
        if read:
            self.whole = read[0].read
            self.measures = is_measured(self.whole)
            self.averages = any(group.read["ema_decay"] is not None for group in read)
            self.needs_care = (
                self.whole["undo"]
                or any(group.read["offload"] or group.read["ema_warmup"] for group in read)
                or any(slot.split for slot in slots)
            )
            if not self.measures:
                self.around.norm.outcome = None
            self.plan(groups, states)
            self._place(slots, groups, states)
        sizes = [len(group["params"]) for group in groups]
        return Table(slots, list(zip(read, sizes, strict=True)))

    def plan(self, groups: Groups, states: States) -> None:
        """Has the budget choose the weights whose state stays with them."""
        limit = self.rule_of(groups[0])[1].read_one(groups[0], "device_budget") if groups else None
        self.budget.plan(limit, [] if limit is None else needs_of(self.rule_of, groups, states))

    def _place(self, slots: Sequence[ParameterSlot], groups: Groups, states: States) -> None:
        before = {id(slot.weight): slot.offloaded for slot in self.slots}
        for slot in slots:
            offloaded = slot.group.read["offload"] and id(slot.weight) not in self.budget.kept
            if offloaded != slot.offloaded:
                slot.offloaded = offloaded
                slot.forget()
        moved = (s for s in slots if before.get(id(s.weight), s.offloaded) != s.offloaded)
        # Those that leave go first, so that the device never holds both their state and others'.
        for slot in sorted(moved, key=lambda slot: not slot.offloaded):
            if state := states.get(slot.weight):
                with Naming(slot.name):
                    placed = conformed(slot.weight, state, slot.find_storage(), slot.options())
                if placed.keys() == state.keys():  # A new format waits for a step that is taken.
                    state.update(placed)
        self.route_gradients(groups)
        if self.offload:
            resident = {id(slot.weight) for slot in slots if not slot.offloaded}
            listed = (*states, *(slot.weight for slot in slots))
            self.offload.retain(param for param in listed if id(param) not in resident)
        offloads = any(slot.offloaded for slot in slots)
        self.around.offload = (self.offload or Offload()) if offloads else None

    def watch_memory(self, states: States) -> None:
        """After a step. A plan cannot foresee opaque state, or a weight that thaws or is cast."""
        kept = self.budget.kept
        if self.whole["device_budget"] == "auto":
            self.budget.watch()
        if self.around.has_new_state and self.whole["device_budget"] is not None:
            self.plan(self._sources, states)
        self.around.has_new_state = False
        if self.budget.kept is not kept and self.budget.kept != kept:
            self._place(self.slots, self._sources, states)

    def route_gradients(self, groups: Groups) -> None:
        """Tells offload which gradients leave the device during backward."""
        asking = [
            group
            for group in groups
            if group.get("offload") and (self.within_block or group.get("release_grads"))
        ]
        params = [p for group in asking for p in group["params"] if id(p) not in self.budget.kept]
        if params:
            self.around.offload = offload = self.offload or Offload()
            needs = partial(needs_of, self.rule_of, asking, {})
            offload.release(params, lambda: sum(need.nbytes for need in needs()))
        elif self.offload:
            self.offload.stop_releasing()
