"""Takes an optimizer's steps, and remembers what one leaves for the next."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from hoststep._backends import Work, requested_target
from hoststep._kernels import Rule
from hoststep._placement.offload.pipeline import Offload
from hoststep._step import engines, norm, undo, updating
from hoststep._step.group import Group, parameter_name
from hoststep._step.interrupts import Uninterrupted
from hoststep._step.mending import Mended
from hoststep._step.options import Options, check_agreement, in_group
from hoststep._step.ordinals import Ordinals
from hoststep._step.parameter import ParameterSlot
from hoststep._step.probe.records import Verdict
from hoststep._step.storage import States
from hoststep._step.table import Table

_OF_GROUPS = Verdict.REGROUP | Verdict.REREAD


class Stepper:
    """Only its ordinals are saved: a copy or a loaded optimizer starts with a new one.

    The caller holds the optimizer's lock.
    """

    def __init__(self, rule: Rule, options: Options, ordinals: dict[Tensor, int]) -> None:
        self._rule, self._options = rule, options.running()
        self.ordinals = Ordinals(ordinals)
        self.skipped = False
        self.norm: norm.Norm | None = None
        self._table: Table[ParameterSlot] | None = None
        self._whole: dict[str, Any] = {}
        """The first group's options, for those that are of the whole optimizer."""
        self._measures = False
        self._target, self._outside = "", rule.outside()
        self._past: list[undo.Entry] | None = None
        """What takes back the last step. Empty if that was skipped."""
        self._offload: Offload | None = None

    def step(
        self, groups: list[dict[str, Any]], states: States, loss_scale: float, overflowed: bool
    ) -> None:
        """`overflowed` is GradScaler's verdict."""
        held: list[Any] = []
        written: list[Tensor] = []
        table, found = self._table, states if isinstance(states, dict) else {}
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
        if not groups:
            return
        if verdict or self._whole["undo"] or self._offload:
            self._run_with_care(table, states, verdict, loss_scale, overflowed)
            return
        # One native call takes the step, so no signal handler can come between its parts.
        factors = (
            self._measure(table, loss_scale, overflowed)
            if self._measures or overflowed
            else (1 / loss_scale, 1.0)
        )
        self.skipped, self._past = factors is None, None
        if factors is not None:
            table.bump(written)
            if faulty := table.launch(Work.STEP, *factors):
                slot = table.slots[table.active()[faulty - 1]]
                slot.refuse(states[slot.weight])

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
            self._whole = whole = read[0].read
            self._measures = whole["max_grad_norm"] is not None or whole["skip_nonfinite"]
            self._offload = (self._offload or Offload()) if whole["offload"] else None
            self.norm = self.norm if self._measures else None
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
        if self._offload:
            self._offload.retain(chain(states, (slot.weight for slot in slots)))
        sizes = [len(group["params"]) for group in groups]
        return Table(slots, list(zip(read, sizes, strict=True)))

    def _measure(
        self, table: Table[ParameterSlot], loss_scale: float, overflowed: bool
    ) -> tuple[float, float] | None:
        """The factors of the gradients, or None if the step is to be skipped."""
        if self._measures:
            slots = [table.slots[index] for index in table.active()]
            rows = [slot.norm_row for slot in slots if slot.norm_row]
            value, wide = norm.measure(rows, [slot.split for slot in slots])
            self.norm = norm.Norm(value / loss_scale, wide)
            overflowed = overflowed or (
                self._whole["skip_nonfinite"] and not math.isfinite(self.norm.value)
            )
        return (
            None
            if overflowed
            else norm.factors(loss_scale, self.norm, self._whole["max_grad_norm"])
        )

    def _run_with_care(
        self,
        table: Table[ParameterSlot],
        states: States,
        verdict: int,
        loss_scale: float,
        overflowed: bool,
    ) -> None:
        offload, empty = self._offload, not states
        try:
            step = Mended(table, states, self._rule, self._outside, self.ordinals, offload, verdict)
            if empty and engines.is_only_making_state():
                for slot in table.slots:
                    updating.adopt_state(step, slot)
                    slot.forget()
                return
            if offload and self._measures:
                offload.fetch_all()
            factors = self._measure(table, loss_scale, overflowed)
            if factors is not None:
                updating.check_scalars(step, factors)
            with Uninterrupted():
                self.skipped, self._past = factors is None, [] if self._whole["undo"] else None
                if factors is not None:
                    updating.Updating(step, factors, self._past).run()
        finally:
            if offload:
                offload.end_step()

    def roll_back(self, states: States) -> None:
        if self._past is None:
            raise RuntimeError(
                "there is no step to roll back: rollback() needs undo=True, and goes back one "
                "step, taken since the last rollback or load"
            )
        with Uninterrupted():
            undo.roll_back(self._past, states)
            self._past = None
