"""Takes an optimizer's steps, and remembers what one leaves for the next."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from hoststep._backends import Work, requested_target
from hoststep._kernels import Rule
from hoststep._options import Options, check_agreement, in_group, parameter_name
from hoststep._placement.interrupts import Uninterrupted
from hoststep._placement.offload.pipeline import Offload
from hoststep._placement.offload.transfer import Transfer
from hoststep._probe.records import Verdict
from hoststep._probe.table import Table
from hoststep._state.storage import storage_for
from hoststep._state.tensors import WEIGHT_DTYPES, States
from hoststep._step import engines, norm, undo, updating
from hoststep._step.group import Group
from hoststep._step.mending import Mended
from hoststep._step.ordinals import Ordinals
from hoststep._step.slot import ParameterSlot

_OF_GROUPS = Verdict.REGROUP | Verdict.REREAD
_CLIPS_IN_BACKWARD = (
    "step() was called inside backward, so max_grad_norm clips only the gradients that exist so "
    "far, each time by their own norm. Use `with optimizer.step_in_backward():` with offload=True, "
    "which clips exactly"
)


def _launch(
    table: Table[ParameterSlot], written: list[Tensor], states: States, factors: tuple[float, float]
) -> None:
    table.bump(written)
    if faulty := table.launch(Work.STEP, *factors):
        slot = table.slots[table.active()[faulty - 1]]
        slot.refuse(states[slot.weight])


class Stepper:
    """Only its ordinals are saved: a copy or a loaded optimizer starts with a new one.

    The caller holds the optimizer's lock.
    """

    def __init__(
        self,
        rule: Rule,
        options: Options,
        ordinals: dict[Tensor, int],
        offload: Offload | None = None,
    ) -> None:
        self._rule, self._options = rule, options.running()
        self.ordinals = Ordinals(ordinals)
        self.skipped = False
        self.norm: norm.Norm | None = None
        self._table: Table[ParameterSlot] | None = None
        self.whole: dict[str, Any] = {}
        """The first group's options, for those that are of the whole optimizer."""
        self.measures = False
        self._target, self._outside = "", rule.outside()
        self.past: list[undo.Entry] | None = None
        """What takes back the last step. Empty if that was skipped."""
        self.offload = offload
        self.within_block = False
        """Of `step_in_backward()`, which releases gradients whatever the option says."""
        self._parts: dict[tuple[ParameterSlot, ...], Table[ParameterSlot]] = {}

    def step(
        self, groups: list[dict[str, Any]], states: States, loss_scale: float, overflowed: bool
    ) -> None:
        """`overflowed` is GradScaler's verdict."""
        held: list[Any] = []
        written: list[Tensor] = []
        found = states if isinstance(states, dict) else {}
        table, verdict = self._probe(groups, states, found, held, written)
        if not groups:
            return
        if verdict or self.whole["undo"] or self.offload:
            self._run_with_care(table, states, verdict, loss_scale, overflowed)
            return
        # One native call takes the step, so no signal handler can come between its parts.
        factors = (
            self._measure(table, loss_scale, overflowed)
            if self.measures or overflowed
            else (1 / loss_scale, 1.0)
        )
        self.skipped, self.past = factors is None, None
        if factors is not None:
            _launch(table, written, states, factors)

    @property
    def slots(self) -> Sequence[ParameterSlot]:
        return self._table.slots if self._table else ()

    def read_groups(self, groups: list[dict[str, Any]], states: States) -> None:
        """What `step` does first, for a step that is taken in parts."""
        self._probe(groups, states, None, [], [])

    def _probe(
        self,
        groups: list[dict[str, Any]],
        states: States,
        found: States | None,
        held: list[Any],
        written: list[Tensor],
    ) -> tuple[Table[ParameterSlot], int]:
        """The table of today's groups, and the verdict on its slots, whose state is in `found`."""
        table = self._table
        if (
            table is None
            or self._target != requested_target()
            or not (self._rule.sealed or self._is_traced())
        ):
            table, verdict = self._start_afresh(), Verdict.REGROUP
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

    def run_or_mend(
        self, table: Table[ParameterSlot], states: States, factors: tuple[float, float]
    ) -> Mended | None:
        """Takes a part of a step if one launch will do. The ordinals have been retained."""
        held: list[Any] = []
        written: list[Tensor] = []
        verdict = table.probe(None, states if isinstance(states, dict) else {}, None, held, written)
        if verdict or self.whole["undo"] or self.offload:
            known = self._rule, self.ordinals, self.offload
            return Mended(table, states, *known, verdict, retained=True)
        _launch(table, written, states, factors)
        return None

    def route_gradients(self, groups: Sequence[dict[str, Any]]) -> None:
        """Tells offload whether the groups' gradients leave the device during backward."""
        asked = groups and groups[0].get("release_grads")
        if not asked and not (self.within_block and self.offload):
            if self.offload:
                self.offload.stop_releasing()
            return

        def state_bytes() -> int:
            return sum(
                storage_for(param, self._rule, options).nbytes(param.numel())
                for index, group in enumerate(groups)
                for options in [self._options.read(group, in_group(index))]
                for param in group["params"]
                if param.requires_grad and param.dtype in WEIGHT_DTYPES
            )

        self.offload = self.offload or Offload()
        self.offload.release([p for group in groups for p in group["params"]], state_bytes)

    def _is_traced(self) -> bool:
        if self._rule.outside() == self._outside:
            return True
        warnings.warn(
            f"a variable that {self._rule.name} reads from outside has changed, so it is compiled "
            "again; make that value an option, and set it in the param groups",
            RuntimeWarning,
            stacklevel=2,
        )
        return False

    def _start_afresh(self) -> Table[ParameterSlot]:
        self._table = None
        self._target, self._outside = requested_target(), self._rule.outside()
        return Table([])

    def _regroup(
        self,
        table: Table[ParameterSlot],
        groups: Sequence[dict[str, Any]],
        states: States,
        verdict: int,
    ) -> Table[ParameterSlot]:
        """Reads the groups that have changed. A slot stays while its weight and its `Group` do."""
        read: list[Group] = table.groups[: len(groups)]
        for index, group in enumerate(groups):
            if index == len(read):
                read.append(Group(self._options, group, in_group(index)))
            elif (verdict & Verdict.REGROUP or read[index].changed) and not read[index].refresh(
                group, in_group(index)
            ):
                read[index] = Group(self._options, group, in_group(index))
            if read[index].changed or read[0].changed:
                check_agreement(read[0].read, read[index].read, in_group(index))
        if verdict & Verdict.REGROUP or not all(map(is_, read, table.groups)):
            table = self._relist(table, groups, read, states)
        if read:
            self.whole = whole = read[0].read
            self.measures = norm.is_measured(whole)
            self.offload = (self.offload or Offload()) if whole["offload"] else None
            self.route_gradients(groups)
            self.norm = self.norm if self.measures else None
        self._table = table
        for known in read:
            known.accept()
        return table

    def _relist(
        self,
        table: Table[ParameterSlot],
        groups: Sequence[dict[str, Any]],
        read: list[Group],
        states: States,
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
        if self.offload:
            self.offload.retain(chain(states, (slot.weight for slot in slots)))
        self._parts.clear()
        sizes = [len(group["params"]) for group in groups]
        return Table(slots, list(zip(read, sizes, strict=True)))

    def _measure(
        self,
        table: Table[ParameterSlot],
        loss_scale: float,
        overflowed: bool,
        transfer: Transfer | None = None,
    ) -> tuple[float, float] | None:
        """The factors of the gradients, or None if the step is to be skipped."""
        if self.measures:
            if self.whole["max_grad_norm"] is not None and torch._C._current_graph_task_id() != -1:
                warnings.warn(_CLIPS_IN_BACKWARD, RuntimeWarning, stacklevel=2)
            slots = [table.slots[index] for index in table.active()]
            rows = [slot.norm_row for slot in slots if slot.norm_row]
            known = transfer.await_gradients([slot.weight for slot in slots]) if transfer else None
            value, wide = norm.measure(rows, [slot.split for slot in slots], known)
            self.norm = norm.Norm(value / loss_scale, wide)
            overflowed = overflowed or (
                self.whole["skip_nonfinite"] and not math.isfinite(self.norm.value)
            )
        return (
            None if overflowed else norm.factors(loss_scale, self.norm, self.whole["max_grad_norm"])
        )

    def _run_with_care(
        self,
        table: Table[ParameterSlot],
        states: States,
        verdict: int,
        loss_scale: float,
        overflowed: bool,
    ) -> None:
        offload, empty, step = self.offload, not states, None
        try:
            step = Mended(table, states, self._rule, self.ordinals, offload, verdict)
            if empty and engines.is_only_making_state():
                for slot in table.slots:
                    updating.adopt_state(step, slot)
                    slot.forget()
                return
            factors = self._measure(table, loss_scale, overflowed, step.transfer)
            if factors is not None:
                updating.check_scalars(step, factors)
            with Uninterrupted():
                self.skipped, self.past = factors is None, [] if self.whole["undo"] else None
                if factors is not None:
                    updating.Updating(step, factors, self.past).run()
        finally:
            if offload:
                with Uninterrupted():
                    offload.end_step([step.transfer] if step and step.transfer else [])

    def roll_back(self, states: States) -> None:
        if self.past is None:
            raise RuntimeError(
                "there is no step to roll back: rollback() needs undo=True, and goes back one "
                "step, taken since the last rollback or load"
            )
        with Uninterrupted():
            undo.roll_back(self.past, states)
            self.past = None
