"""An optimizer's offload: the host's buffers, and the two ways in which gradients reach them.

A gradient that stays on the device is downloaded with its bucket, early if possible. A released
one goes through its device's queue as backward makes it, and is freed on the device.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from hoststep._placement.checks import check_copyable, is_addressable
from hoststep._placement.offload.arena import Arena
from hoststep._placement.offload.buckets import Layout
from hoststep._placement.offload.buffers import Bucket, Buffers, Mirror
from hoststep._placement.offload.early_copies import EarlyCopies
from hoststep._placement.offload.gradients import GradientQueue, HostGradient
from hoststep._placement.offload.hooks import GradientHooks, is_reached
from hoststep._placement.offload.released import ReleasedGradient
from hoststep._placement.offload.threads import JobThread
from hoststep._placement.offload.transfer import Transfer

_MOST_CHECKS_KEPT = 1024


def _facts(tensor: Tensor | None) -> tuple[object, ...]:
    """All that the checks of a tensor depend on, but for its address."""
    if tensor is None:
        return ()
    reach = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), reach


class Offload:
    """A step calls `begin_transfer`, once or for each part of the weights, and then `end_step`.

    Its dicts go by the weight's id.
    """

    def __init__(self) -> None:
        self.worker = JobThread("hoststep")
        self._arena, self._lock = Arena(), threading.RLock()
        self._hooks = GradientHooks(self._release_gradient)
        self._releasing: dict[int, Tensor] = {}
        self._state_bytes = 0
        self._grad_dtypes: dict[int, torch.dtype] = {}
        self._sum_after: dict[int, int] = {}
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._arena.start_afresh()
        self._buffers = Buffers(self._arena)
        self._early = EarlyCopies(self._buffers)
        self._queues: dict[torch.device, GradientQueue] = {}
        self._occupants: dict[int, weakref.ref[HostGradient]] = {}
        """The released gradients in the buffers. One lives while `.grad` or the user holds it."""
        self._checked: dict[tuple[int, ...], object] = {}

    def retain(self, params: Iterable[Tensor]) -> None:
        """Lets go of weights that have left the optimizer. Host tensors may all be new after."""
        if not self._buffers.mirrors.keys() <= set(map(id, params)):
            self._start_afresh()

    def release(self, params: Sequence[Tensor], state_bytes: Callable[[], int]) -> None:
        """From now on, these weights' gradients leave the device as backward makes them."""
        with self._lock:
            wanted = {id(param): param for param in params}
            if self._releasing.keys() != wanted.keys():
                self._hooks.clear()
                self._hooks.add(params)
                self._releasing = wanted
                self._state_bytes = self._state_bytes if self._buffers.mirrors else state_bytes()
                self._early.hooks.clear()
                self._distrust_gradients()

    def stop_releasing(self) -> None:
        with self._lock:
            self._hooks.clear()
            self._releasing = {}
            for key in list(self._occupants):
                self._vacate(key)
            for queue in self._queues.values():
                queue.drain()

    def _distrust_gradients(self) -> None:
        for bucket in self._buffers.buckets:
            bucket.grads.filled = False

    def _vacate(self, key: int) -> None:
        if (ref := self._occupants.pop(key, None)) and (occupant := ref()):
            occupant.move_out()

    def _receive(self, mirror: Mirror, grad: Tensor) -> HostGradient:
        """Sends `grad` to the weight's buffer, unless it is there already."""
        key, layout = id(mirror.param), mirror.layout
        if isinstance(grad, ReleasedGradient):
            if (ref := self._occupants.get(key)) and ref() is grad.source and grad.is_whole():
                return grad.source
            grad = grad.on_device()
        self._vacate(key)
        gradient = HostGradient(layout, mirror.grad, self._queues[layout.device])
        gradient.sum_after = self._sum_after.get(key, 0)
        self._occupants[key] = weakref.ref(gradient)
        gradient.receive(grad)
        return gradient

    def _release_gradient(self, param: Tensor) -> None:
        grad = param.grad
        # A sparse gradient is small, and one that is part of a graph is still needed there.
        if type(grad) is not Tensor or grad.layout is not torch.strided or grad.requires_grad:
            return
        with self._lock:
            mirror = self._buffers.mirrors.get(id(param))
            if mirror is None or mirror.layout != Layout.of(param, grad.dtype):
                if grad.is_meta or not is_addressable(param):  # The step will say what is wrong.
                    return
                self._grad_dtypes[id(param)] = grad.dtype
                self._make_room_for_backward(param, afresh=mirror is not None)
                mirror = self._buffers.mirrors[id(param)]
            gradient = self._receive(mirror, grad)
            param.grad = ReleasedGradient.of(gradient, param)
            gradient.queue.flush_soon()

    def _make_room_for_backward(self, first: Tensor, afresh: bool) -> None:
        """For all the gradients that are coming, so that they pack as they would at a step."""
        if afresh:
            self._start_afresh()
        coming = []
        for key, param in self._releasing.items():
            if key not in self._buffers.mirrors and (
                param is first or (is_addressable(param) and is_reached(param))
            ):
                declared = None if param is first else getattr(param, "grad_dtype", param.dtype)
                dtype = declared or self._grad_dtypes.get(key, param.dtype)
                coming.append((param, Layout.of(param, dtype)))
        self._add(coming, self._state_bytes)

    def _add(self, new: Sequence[tuple[Tensor, Layout]], state_bytes: int) -> None:
        self._buffers.add(new, state_bytes)
        for place in self._buffers.devices.keys() - self._queues.keys():
            self._queues[place] = GradientQueue(*self._buffers.devices[place], self.worker)

    def train_of(self, param: Tensor) -> tuple[Bucket, list[Tensor]] | None:
        """Its first bucket and that bucket's weights, if it has buffers yet."""
        mirrors = self._buffers.mirrors
        if (mirror := mirrors.get(id(param))) is None:
            return None
        return mirror.buckets[0], [mirrors[s.key].param for s in mirror.buckets[0].segments]

    def begin_transfer(
        self,
        names: Sequence[str],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        state_bytes: Callable[[], int],
    ) -> Transfer:
        """The more `state_bytes` the host holds anyway, the more pinned memory may go unused."""
        with self._lock:
            if not self._releasing:
                grads = [g.on_device() if isinstance(g, ReleasedGradient) else g for g in grads]
            self._check(names, weights, grads, state_bytes)
            mirrors = {id(weight): self._buffers.mirrors[id(weight)] for weight in weights}
            kept = dict(zip(map(id, weights), grads, strict=True))
            released = {
                key: self._receive(mirror, kept.pop(key))
                for key, mirror in mirrors.items()
                if self._releasing
            }
            for queue in self._queues.values():
                queue.flush()
            return Transfer(mirrors, kept, released, self._early.sent)

    def _check(
        self,
        names: Sequence[str],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        state_bytes: Callable[[], int],
    ) -> None:
        """Raises unless the tensors can be copied, and sees to it that they have buffers."""
        key, dtypes = tuple(map(id, weights)), [grad.dtype for grad in grads]
        stored = [None if isinstance(grad, ReleasedGradient) else grad for grad in grads]
        addresses = list(map(Tensor.data_ptr, weights))
        facts = addresses, dtypes, list(map(_facts, weights)), list(map(_facts, stored))
        if self._checked.get(key) == facts:
            return
        check_copyable(names, weights, stored)
        wanted = {id(w): (w, Layout.of(w, g)) for w, g in zip(weights, dtypes, strict=True)}
        mirrors = self._buffers.mirrors
        if any(k in mirrors and mirrors[k].layout != layout for k, (_, layout) in wanted.items()):
            self._start_afresh()
        if new := [pair for k, pair in wanted.items() if k not in self._buffers.mirrors]:
            self._add(new, state_bytes())
        if len(self._checked) >= _MOST_CHECKS_KEPT or 2 * len(key) > len(self._buffers.mirrors):
            self._checked.clear()
        self._checked[key] = facts

    def end_step(self, transfers: Sequence[Transfer]) -> None:
        """Each transfer has been updated, or never will be."""
        with self._lock:
            for transfer in transfers:
                transfer.end()
            for queue in self._queues.values():
                queue.device.copy_thread.join()  # A transfer may have been given up.
                queue.drain()
            self._distrust_gradients()
            downloaded = {
                key: mirror
                for transfer in transfers
                for key, mirror in transfer.mirrors.items()
                if key not in transfer.released and mirror is self._buffers.mirrors.get(key)
            }
            self._early.learn(downloaded, {b for transfer in transfers for b in transfer.stale})
            # If this step took a norm, the next is likely to, after as many micro-batches.
            for key, grad in (item for each in transfers for item in each.released.items()):
                grad.sum_after = self._sum_after[key] = grad.arrivals * grad.sum_was_wanted
                grad.arrivals, grad.sum_was_wanted = 0, False
