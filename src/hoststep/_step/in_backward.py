"""A step that is taken piece by piece, as backward finishes each gradient."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._placement import overlap
from hoststep._placement.checks import explain, is_addressable
from hoststep._placement.interrupts import Uninterrupted
from hoststep._placement.offload.hooks import GradientHooks
from hoststep._placement.offload.transfer import Transfer
from hoststep._state.tensors import States
from hoststep._step import averages, undo
from hoststep._step.slot import ParameterSlot
from hoststep._step.step import Step
from hoststep._step.stepper import Stepper

BATCH_ELEMENTS = 1 << 20
"""Without offload, gradients wait until there are this many. With it, they wait for their train."""

_USED = (
    "step_in_backward() has already used this gradient, and it was wanted again. That happens "
    "when a weight gets a second one, from another backward or from reentrant checkpointing (pass "
    "use_reentrant=False), and when DDP or other code would reduce, clip or read it afterwards. "
    "Accumulate before the block, use FSDP2 in place of DDP, or call backward() and then step()."
)


class UsedGradient(Tensor):
    """What `p.grad` holds until the block ends. Code that found None would silently skip it."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Which does nothing.

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError(_USED)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "UsedGradient()"


def _entangled(params: Sequence[Tensor]) -> set[int]:
    """The ids of those that share memory. Backward may need one after it has finished another."""
    plain = [param for param in params if is_addressable(param) and not param.is_meta]
    if overlap.lie_apart(plain):
        return set()
    storages = [param.untyped_storage().data_ptr() for param in plain]
    uses = Counter(storages)
    return {id(param) for param, storage in zip(plain, storages, strict=True) if uses[storage] > 1}


class InBackward:
    """Hooks check and queue each batch. With offload, the worker then updates it."""

    def __init__(self, stepper: Stepper, states: States, loss_scale: float) -> None:
        """The stepper has read the groups, and takes no norm."""
        self._stepper, self._states, self._grad_factor = stepper, states, 1 / loss_scale
        self._slots: dict[int, list[ParameterSlot]] = defaultdict(list)
        for slot in stepper.slots:
            self._slots[id(slot.weight)].append(slot)
        self._params = [slots[0].weight for slots in self._slots.values()]
        self._lock = threading.Lock()
        self._arrived: set[int] = set()
        self._waiting: dict[int, Tensor] = {}
        """Gradients that are complete and not yet given to an update, by their weight's id."""
        self._filling: dict[object, list[Tensor]] = defaultdict(list)
        self._missing: dict[object, int] = {}
        self._ready: list[list[Tensor]] = []
        self._stepped: list[ParameterSlot] = []
        self._past: undo.Past | None = [] if stepper.whole["undo"] else None
        self._transfers: list[Transfer] = []
        self._jobs: list[Future[None]] = []
        self._hooks = GradientHooks(self._take)

    def begin(self) -> None:
        self._stepper.ordinals.retain(self._states)
        last = _entangled(self._params)
        self._hooks.add(p for p in self._params if p.requires_grad and id(p) not in last)

    def _take(self, param: Tensor) -> None:
        with self._lock:
            if id(param) in self._arrived:
                raise RuntimeError(f"{self._slots[id(param)][0].name}: {_USED}")
            if (grad := param.grad) is None:
                return
            self._arrived.add(id(param))
            self._waiting[id(param)] = grad
            param.grad = Tensor._make_wrapper_subclass(
                UsedGradient, grad.shape, dtype=grad.dtype, device=grad.device
            )
            del grad
            self._add_to_batch(param)
            # DDP's hook follows this one. So it meets the first gradient before any update.
            while self._ready and len(self._arrived) > 1:
                self._update(self._ready.pop(0))

    def _add_to_batch(self, param: Tensor) -> None:
        offload = self._stepper.offload
        if offload is None or not self._slots[id(param)][0].offloaded:
            key, size = None, param.numel()
            self._missing.setdefault(key, BATCH_ELEMENTS)
        elif found := offload.train_of(param):
            (key, members), size = found, 1
            if key not in self._missing:
                self._missing[key] = sum(member.requires_grad for member in members)
        else:  # Its first gradient was not released, so it has no place on the host yet.
            return
        self._filling[key].append(param)
        self._missing[key] -= size
        if self._missing[key] <= 0:
            self._ready.append(self._filling.pop(key))
            del self._missing[key]

    def _update(self, params: Sequence[Tensor]) -> None:
        marks = [(param, param.grad) for param in params if id(param) in self._waiting]
        with Uninterrupted(), torch.no_grad():
            try:
                for param, _ in marks:
                    param.grad = self._waiting.pop(id(param))
                self._run([slot for param in params for slot in self._slots[id(param)]])
            finally:
                for param, mark in marks:
                    param.grad = mark

    def _run(self, slots: list[ParameterSlot]) -> None:
        stepper = self._stepper
        step = stepper.prepare(stepper.table_of(slots), self._states, self._grad_factor)
        if step is None:
            self._stepped += slots
        elif stepper.offload and step.transfer:
            self._transfers.append(step.transfer)
            # Now, so that a later node which saved one of these raises, whatever the worker's pace.
            increment_version([slot.weight for slot in slots])
            if all(slot.offloaded and not slot.schedule.combines for slot in slots):
                self._jobs.append(stepper.offload.worker.submit(lambda: self._run_on_worker(step)))
            else:  # Collectives and a device's kernels must keep their order with backward's own.
                self._take_step(step)
        else:
            self._take_step(step)

    def _take_step(self, step: Step) -> None:
        try:
            step.run(self._past)
        finally:
            self._stepped += step.stepped

    def _run_on_worker(self, step: Step) -> None:
        assert step.transfer
        step.transfer.select_device()
        self._take_step(step)

    def finish(self) -> None:
        """Updates what is left, including weights whose gradients came before the block."""
        self._hooks.clear()
        with self._lock:
            left = [
                param
                for param in self._params
                if id(param) in self._waiting
                or (id(param) not in self._arrived and param.grad is not None)
            ]
            if left and self._shares_a_train(left):
                self._settle()
            if left:
                self._update(left)
        self._settle()
        for job in self._jobs:
            job.result()
        self._end_offload()
        with Uninterrupted(), torch.no_grad():
            stepper, stepped = self._stepper, set(self._stepped)
            others = (slot for slot in stepper.slots if slot not in stepped and stepper.averages)
            stepper.finish_step(averages.find(others, self._states), self._states, self._past)
        self._stepper.skipped, self._stepper.past = False, self._past

    def _shares_a_train(self, params: Sequence[Tensor]) -> bool:
        """With an update that may be under way, as a weight does that was frozen after backward."""
        offload, done = self._stepper.offload, self._arrived - self._waiting.keys()
        trains = dict(filter(None, map(offload.train_of, params))) if offload else {}
        return any(id(member) in done for members in trains.values() for member in members)

    def _settle(self) -> None:
        with Uninterrupted():
            wait(self._jobs)
            for transfer in self._transfers:
                transfer.end()

    def _end_offload(self) -> None:
        if self._stepper.offload:
            self._stepper.offload.end_step(self._transfers)
        # A released gradient that anything still refers to would be copied out of its place.
        self._transfers.clear()
        self._waiting.clear()

    def abandon(self, error: BaseException) -> None:
        """Takes back what it can, and makes `error` say what became of the step."""
        with Uninterrupted():
            self._hooks.clear()
            self._settle()
            self._end_offload()
            if not self._stepped:
                return
            self._stepper.past = None
            text = "The step in backward was partly applied"
            if self._past is None:
                text += (
                    f": {len(self._stepped)} of {len(self._stepper.slots)} tensors were updated. "
                    "Load a checkpoint, or pass undo=True to have such a step taken back."
                )
            else:
                undo.roll_back(self._past, self._states)
                text += ", and has been taken back."
            explain(error, text)
