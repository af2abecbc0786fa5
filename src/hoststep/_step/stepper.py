"""Takes an optimizer's steps, and remembers what one leaves for the next."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from hoststep._backends import Work
from hoststep._kernels.update import AVERAGED_STEPS
from hoststep._placement.checks import explain
from hoststep._placement.interrupts import Uninterrupted
from hoststep._placement.shards import Split
from hoststep._probe.table import Table
from hoststep._state.tensors import States
from hoststep._step import averages, engines, undo
from hoststep._step.roster import Groups, Roster, is_trained
from hoststep._step.slot import ParameterSlot
from hoststep._step.step import Step

_CLIPS_IN_BACKWARD = (
    "step() was called inside backward, where max_grad_norm would clip only the gradients that "
    "exist so far, each time by their own norm. Use `with optimizer.step_in_backward():` with "
    "offload=True, which clips exactly"
)


class Stepper(Roster):
    """Only its ordinals are saved: a copy or a loaded optimizer starts with a new one.

    The caller holds the optimizer's lock.
    """

    skipped = False
    past: undo.Past | None = None
    """What takes back the last step. Empty if that was skipped."""
    _unsettled: tuple[Callable[[], bool], list[Tensor], float] | None = None
    """Whether a device has taken the last step, the counts that assume so, and the first count
    as it was before.
    """

    def step(self, groups: Groups, states: States, loss_scale: float, overflowed: bool) -> None:
        """`overflowed` is GradScaler's verdict."""
        if self._unsettled:
            self.settle()
        held: list[Any] = []
        written: list[Tensor] = []
        found = states if isinstance(states, dict) else {}
        table, verdict = self.probe(groups, states, found, held, written)
        if not groups:
            return
        if not (verdict or self.needs_care or (self.averages and table.has_idle())):
            # One native call takes the step, so no signal handler can come between its parts.
            proceeds = True
            if self.measures or overflowed:
                proceeds = self._decide(table, states, loss_scale, overflowed)
            if not proceeds or self._launch(table, written, 1 / loss_scale):
                self.skipped, self.past = not proceeds, None
                return
        self._run_with_care(table, states, verdict, loss_scale, overflowed)

    @staticmethod
    def _launch(table: Table[ParameterSlot], written: list[Tensor], grad_factor: float) -> bool:
        """False if a slot's numbers need looking into. Nothing has been written then."""
        table.bump(written)
        return not table.launch(Work.STEP, grad_factor)

    def prepare(
        self,
        table: Table[ParameterSlot],
        states: States,
        grad_factor: float,
        grads: Mapping[int, Tensor],
    ) -> Step | None:
        """For a part of a step, whose ordinals have been retained. None if one launch took it."""
        held: list[Any] = []
        written: list[Tensor] = []
        verdict = table.probe(None, states if isinstance(states, dict) else {}, None, held, written)
        if not (verdict or self.whole["undo"]) and self._launch(table, written, grad_factor):
            return None
        return Step(table, states, self.around, verdict, grad_factor, is_whole=False, grads=grads)

    def why_all_gradients(self, states: States) -> str | None:
        """What keeps a step from being taken in parts, if anything does."""
        if self.measures:
            name = "skip_nonfinite" if self.whole["max_grad_norm"] is None else "max_grad_norm"
            return f"{name} needs the norm"
        samples = {(s.group, s.weight.dim()): s for s in self.slots if is_trained(s.weight, states)}
        for slot in samples.values():
            if slot.find_storage().needs_all_weights:
                return f"{slot.group.rule.name} needs to know"
        return None

    def _measure(self, table: Table[ParameterSlot], loss_scale: float, step: Step | None) -> None:
        limit, slots = self.whole["max_grad_norm"], table.slots
        if limit is not None and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(_CLIPS_IN_BACKWARD)
        rows = {index: row for index in table.active() if (row := slots[index].norm_row)}
        splits: dict[Split, list[int]] = defaultdict(list)
        for index, slot in enumerate(slots if step else ()):
            if slot.split:
                splits[slot.split].append(index)

        def known() -> Mapping[int, float]:
            if not (step and step.transfer):
                return {}
            sent = [i for i in rows if slots[i].offloaded and step.gradients[i].selection is None]
            sums = step.transfer.await_gradients([slots[index].weight for index in sent])
            return dict(zip(sent, sums or (), strict=False))

        skips = self.whole["skip_nonfinite"]
        self.around.norm.measure(rows, len(slots), splits, known, loss_scale, limit, skips)

    def _decide(
        self,
        table: Table[ParameterSlot],
        states: States,
        loss_scale: float,
        overflowed: bool,
        step: Step | None = None,
    ) -> bool:
        """Takes the norm, if there is one, and says whether to go on with the step."""
        if self.measures:
            self._measure(table, loss_scale, step)
        if overflowed or not self.whole["skip_nonfinite"]:
            return not overflowed
        norm = self.around.norm
        if not (norm.is_on_host() or self.whole["undo"] or self.averages):
            slots = [table.slots[index] for index in table.active()]
            # Kernels obey the norm themselves, so the host has only the counts to take back.
            is_routine = not (step and (step.new_states or step.ghosts))
            if slots and is_routine and all(slot.only_counts for slot in slots):
                counts = [states[slot.weight]["step"] for slot in slots]
                self._unsettled = norm.verdict(), counts, counts[0].item()
                return True
        return norm.verdict()()

    def settle(self) -> None:
        """Finds out whether the device skipped the last step. Whatever reads counts calls this."""
        if self._unsettled:
            proceeded, counts, before = self._unsettled
            skipped = not proceeded()
            with Uninterrupted():
                self._unsettled = None
                if counts[0].item() != before:  # Otherwise an error came before the launch.
                    self.skipped = skipped
                    for count in counts if skipped else ():
                        count.data.sub_(1)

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
            step = Step(table, states, self.around, verdict, 1 / loss_scale, is_whole=True)
            if empty and engines.is_only_making_state():
                step.make_state()
                return
            taking_part = set(step.active) - step.ghosts
            others = (slot for index, slot in enumerate(table.slots) if index not in taking_part)
            idle = averages.find(others, states) if self.averages else []
            proceeds = self._decide(table, states, loss_scale, overflowed, step)
            with Uninterrupted() as signals:
                past: undo.Past | None = [] if self.whole["undo"] else None
                if proceeds:
                    self._run(step, past, signals.pause)
                    stepped = set(step.stepped)
                    self.finish_step((slot for slot in idle if slot not in stepped), states, past)
                self.skipped, self.past = not proceeds, past
        finally:
            if offload:
                with Uninterrupted():
                    offload.end_step([step.transfer] if step and step.transfer else [])
        self.watch_memory(states)

    def _run(self, step: Step, past: undo.Past | None, pause: Callable[[], None]) -> None:
        try:
            step.run(past, pause)
        except BaseException as error:
            if step.stepped:
                self.skipped, self.past = False, past
                advice = "" if past is None else " rollback() takes that back."
                explain(
                    error,
                    f"{len(step.stepped)} of {len(step.active)} tensors have taken this step, and "
                    f"the others are unchanged.{advice}",
                )
            raise
        finally:
            self.set_shared(step.shared, past)

    def set_shared(self, shared: Mapping[Any, float], past: undo.Past | None) -> None:
        """Writes the numbers that a step has worked out for a group, or for all of a rule's."""
        for (owner, name), number in shared.items():
            for group, source in self.groups():
                if owner is group or owner is group.rule:
                    _set_number(source, name, number, past)

    def finish_step(
        self, idle: Iterable[ParameterSlot], states: States, past: undo.Past | None
    ) -> None:
        """After the updates. `idle` are the slots whose averages no update has moved."""
        for slot in idle:
            averages.move(slot, states, past)
        for group, source in self.groups() if self.averages else ():
            if group.read["ema_warmup"] and group.read["ema_decay"] is not None:
                _set_number(source, AVERAGED_STEPS, group.current()[AVERAGED_STEPS] + 1, past)

    def roll_back(self, states: States) -> None:
        if self.past is None:
            raise RuntimeError(
                "there is no step to roll back: rollback() needs undo=True, and goes back one "
                "step, taken since the last rollback or load"
            )
        with Uninterrupted():
            undo.roll_back(self.past, states)
            self.past = None


def _set_number(group: dict[str, Any], key: str, new: float, past: undo.Past | None) -> None:
    if past is not None:
        past.append(undo.GroupNumber(group, key, group.get(key, undo.ABSENT)))
    group[key] = new
