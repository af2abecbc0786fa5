"""A step that is taken in parts, as backward finishes each gradient.

A hook only takes the gradient aside. A batch of weights that keep their state beside them is then
updated on autograd's thread. Offloaded weights go by buckets to two other threads, of which one
checks a bucket while the other updates the last.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._placement import shards
from hoststep._placement.checks import explain
from hoststep._placement.interrupts import Uninterrupted
from hoststep._placement.offload.buffers import Bucket
from hoststep._placement.offload.gradients import HostGradient
from hoststep._placement.offload.hooks import (
    GradientHooks,
    finished_gradient,
    is_aliased,
    is_reached,
)
from hoststep._placement.offload.pipeline import Offload
from hoststep._placement.offload.released import ReleasedGradient
from hoststep._placement.offload.transfer import Transfer
from hoststep._state.tensors import States
from hoststep._step import averages, guards, undo
from hoststep._step.roster import is_trained
from hoststep._step.slot import ParameterSlot
from hoststep._step.step import Step
from hoststep._step.stepper import Stepper

BATCH_ELEMENTS = 1 << 20
"""Gradients wait on the device until there are this many."""


def _at_one_address(params: Sequence[Tensor]) -> set[int]:
    """Their ids. They need not share a storage object, if they were made from the same array."""
    plain = [p for p in params if not shards.is_sharded(p) and p.layout is torch.strided]
    uses = Counter(addresses := list(map(Tensor.data_ptr, plain)))
    return {id(p) for p, at in zip(plain, addresses, strict=True) if at and uses[at] > 1}


class InBackward:
    """Its dicts and sets go by the weight's id."""

    def __init__(
        self, stepper: Stepper, states: States, loss_scale: float, guard: Callable[[], None]
    ) -> None:
        """The stepper has read the groups, and can take the step in parts.

        `guard` is called at the first gradient and at the end, and raises if the step is void.
        """
        self._stepper, self._states, self._grad_factor = stepper, states, 1 / loss_scale
        self._guard = guard
        self._slots: dict[int, list[ParameterSlot]] = defaultdict(list)
        for slot in stepper.slots:
            self._slots[id(slot.weight)].append(slot)
        self._params = [slots[0].weight for slots in self._slots.values()]
        self._lock, self._preparing = threading.Lock(), threading.Lock()
        self._hooks, self._updated = GradientHooks(self._take), guards.UpdatedWeights()
        self._placeholder = cache(guards.UsedGradient.like)  # Weights of one shape share theirs.
        self._placeholders: dict[int, Tensor] = {}
        """What `.grad` holds for each weight whose gradient has come."""
        self._waiting: dict[int, Tensor | HostGradient] = {}
        """Those gradients, until an update takes them."""
        self._batches: dict[object, list[Tensor]] = defaultdict(list)
        self._room: dict[object, int] = {}
        """The elements, or for a bucket the weights, that each batch still lacks."""
        self._full: dict[object, list[list[Tensor]]] = defaultdict(list)
        """By stream."""
        self._last: set[int] = set()
        """The weights that are not updated before backward has ended."""
        self._aliased_elements = 0
        self._buckets: set[Bucket | None] = set()
        self._transfers: list[Transfer] = []
        self._errors: list[BaseException] = []
        self._stepped: list[ParameterSlot] = []
        self._shared: dict[Any, float] = {}
        """The groups' new numbers. Later parts need the old ones, so they are written last."""
        self._past: undo.Past | None = [] if stepper.whole["undo"] else None

    def begin(self) -> None:
        trained = [param for param in self._params if param.requires_grad and is_trained(param)]
        self._last = _at_one_address(trained)
        self._hooks.add(trained)
        self._updated.watch_units(trained)
        if offload := self._stepper.offload:
            slots = [slot for p in trained if (slot := self._slots[id(p)][0]).offloaded]
            offload.begin_block(
                [slot.weight for slot in slots],
                lambda: sum(slot.find_storage().nbytes(slot.weight) for slot in slots),
            )

    def _take(self, param: Tensor) -> None:
        key, grad = id(param), param.grad
        with self._lock:
            slot = self._slots[key][0]
            if key in self._placeholders:
                raise RuntimeError(f"{slot.name}: {guards.GRADIENT_IS_USED}")
            if grad is None:
                return
            if not self._placeholders:
                self._guard()
                self._stepper.ordinals.retain(self._states)
            self._waiting[key], shape, device = grad, grad.shape, grad.device
            self._placeholders[key] = param.grad = self._placeholder(shape, grad.dtype, device)
            # A batch runs on the stream of its last gradient, so all of it must come from there.
            stream = None if grad.is_cpu else getattr(torch, device.type).current_stream(device)
            # Every rank must form the same batches of the weights that take collectives.
            collective = slot.split is not None and slot.involves_other_ranks()
            self._hold_back_if_needed(slot, grad, collective)
            del grad
            if slot.offloaded or key not in self._last:
                lane = slot.offloaded, collective, stream
                self._full[stream] += self._add(lane, param, shape.numel(), BATCH_ELEMENTS)
            # DDP's hook follows this one. So it meets the first gradient before any update.
            while self._full[stream] and len(self._placeholders) > 1:
                batch, offload = self._full[stream].pop(), self._stepper.offload
                if offload and self._slots[id(batch[0])][0].offloaded:
                    self._send(offload, batch)
                else:
                    self._update(batch)
                    self._updated.add(batch)

    def _hold_back_if_needed(self, slot: ParameterSlot, grad: Tensor, collective: bool) -> None:
        """Backward may still read a weight through another tensor with its storage, as `.data`."""
        param = weight = slot.weight
        if shards.is_sharded(param):
            by_fsdp, weight = not is_reached(param), shards.local(param)
            unreduced = finished_gradient(param, grad) is None
            if unreduced or (collective and (slot.offloaded or not by_fsdp)):
                self._last.add(id(param))
            if by_fsdp:  # The model reads a gathered copy.
                return
        if weight.layout is not torch.strided or is_aliased(weight.untyped_storage()):
            self._last.add(id(param))
            self._aliased_elements += param.numel()

    def was_held_back(self) -> bool:
        """Whether aliases have cost the block most of its use."""
        if self._aliased_elements < BATCH_ELEMENTS:
            return False
        return 2 * self._aliased_elements > sum(p.numel() for p in self._params if is_trained(p))

    def _add(self, lane: object, param: Tensor, size: int, full: int) -> list[list[Tensor]]:
        """Gives the lane's batch, if this weight fills it."""
        self._batches[lane].append(param)
        self._room[lane] = self._room.get(lane, full) - size
        if self._room[lane] > 0:
            return []
        del self._room[lane]
        return [self._batches.pop(lane)]

    def _send(self, offload: Offload, params: Sequence[Tensor]) -> None:
        """Sends their gradients to the host, and hands over each bucket that is then complete."""
        for param in params:
            key, grad = id(param), self._waiting[id(param)]
            assert isinstance(grad, Tensor)
            if source := offload.send(param, grad):
                sharded = shards.is_sharded(grad)
                self._waiting[key] = (
                    offload.hooks.stand_in(param, source, grad) if sharded else source
                )
            elif not isinstance(shards.local(grad), ReleasedGradient):
                continue
            if key in self._last or (bucket := offload.bucket_of(param)) is None:
                continue
            members = () if bucket in self._room else bucket.segments
            coming = sum(segment.key in self._hooks.params for segment in members)
            for complete in self._add(bucket, param, 1, coming):
                grads = {id(member): self._waiting.pop(id(member)) for member in complete}
                increment_version(complete)  # A later node that saved one must raise, however soon.
                self._updated.add(complete)
                job = partial(self._hand_to_worker, offload, complete, grads)
                offload.in_background(bucket, job, self._errors.append)

    def _as_tensor(self, param: Tensor, grad: Tensor | HostGradient) -> Tensor:
        if isinstance(grad, Tensor):
            return grad
        assert self._stepper.offload
        return self._stepper.offload.hooks.stand_in(param, grad, None)

    def _hand_to_worker(
        self, offload: Offload, params: Sequence[Tensor], waiting: Mapping[int, Any]
    ) -> None:
        def update(step: Step, transfer: Transfer) -> None:
            try:
                transfer.select_device()
                if not self._errors:
                    self._run(step)
            except BaseException as error:
                self._errors.append(error)

        grads = {id(param): self._as_tensor(param, waiting[id(param)]) for param in params}
        if not self._errors and (step := self._prepare(params, grads)) and step.transfer:
            offload.worker.submit(partial(update, step, step.transfer))

    def _prepare(self, params: Sequence[Tensor], grads: Mapping[int, Tensor]) -> Step | None:
        """Checks a part of the step, and queues its copies. None if one launch has taken it."""
        stepper, offload = self._stepper, self._stepper.offload
        slots = [slot for param in params for slot in self._slots[id(param)]]
        # A bucket comes up twice if a weight was frozen after an earlier backward, for example.
        if offload and not self._buckets.isdisjoint(filter(None, map(offload.bucket_of, params))):
            self._await_updates()
        with self._preparing:
            step = stepper.prepare(stepper.table_of(slots), self._states, self._grad_factor, grads)
        if step is None:
            self._stepped += slots
        elif offload and step.transfer:
            self._transfers.append(step.transfer)
            self._buckets.update(step.transfer.buckets)
        return step

    def _run(self, step: Step) -> None:
        try:
            step.run(self._past)
            self._shared.update(step.shared)
        finally:
            self._stepped += step.stepped

    def _update(self, params: Sequence[Tensor]) -> None:
        """On this thread, which keeps kernels and collectives in order with backward's own."""
        taken = [param for param in params if id(param) in self._waiting]
        with Uninterrupted(), torch.no_grad():
            try:
                for param in taken:
                    param.grad = self._as_tensor(param, self._waiting.pop(id(param)))
                if step := self._prepare(params, {}):
                    if step.transfer and self._stepper.offload:
                        self._stepper.offload.worker.join()
                    if not self._errors:
                        self._run(step)
            finally:
                for param in taken:
                    param.grad = self._placeholders[id(param)]

    def _await_updates(self) -> None:
        if self._stepper.offload:
            self._stepper.offload.worker.join()
        for transfer in self._transfers:
            transfer.end()

    def _stop_taking(self) -> None:
        self._updated.clear()
        self._hooks.clear()
        if self._stepper.offload:
            self._stepper.offload.preparer.join()

    def finish(self) -> None:
        """Updates what is left, including weights whose gradients came before the block."""
        hooked = set(self._hooks.params)
        self._stop_taking()
        self._guard()
        if not self._placeholders:
            self._stepper.ordinals.retain(self._states)
        left = []
        for param in self._params:
            if param.grad is not self._placeholders.get(id(param), param.grad):
                raise RuntimeError(
                    f"{self._slots[id(param)][0].name}: its gradient was dropped or replaced "
                    "inside step_in_backward(), after backward had given it to the step. To skip "
                    "a batch, decide before backward, or pass undo=True and call rollback()."
                )
            if id(param) in self._waiting or (
                id(param) not in self._placeholders and param.grad is not None
            ):
                left.append(param)
        # A weight that was lazy or frozen when the block began may have a rule that was not seen.
        if not hooked >= set(map(id, left)) and (
            cause := self._stepper.why_all_gradients(self._states)
        ):
            raise RuntimeError(f"{cause} of every gradient; call backward() and then step()")
        if left and not self._errors:
            self._update(left)
        with Uninterrupted(), torch.no_grad():
            self._end_offload()
            if self._errors:
                raise self._errors[0]
            stepper, stepped = self._stepper, set(self._stepped)
            others = (slot for slot in stepper.slots if slot not in stepped and stepper.averages)
            stepper.set_shared(self._shared, self._past)
            stepper.finish_step(averages.find(others, self._states), self._states, self._past)
            stepper.skipped, stepper.past = False, self._past

    def _end_offload(self) -> None:
        if offload := self._stepper.offload:
            offload.worker.join()
            offload.end_step(self._transfers)
        # A released gradient that anything still refers to would be copied out of its buffer.
        self._transfers.clear()
        self._waiting.clear()

    def abandon(self, error: BaseException) -> None:
        """Takes back what it can, and makes `error` say what became of the step."""
        with Uninterrupted():
            self._stop_taking()
            self._end_offload()
            self._errors.clear()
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
