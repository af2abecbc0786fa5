"""An optimizer's offload: the host's buffers, and the two ways in which gradients reach them.

A gradient that stays on the device is downloaded with its bucket, early if possible. A released
one goes through its device's queue as backward makes it, and is freed on the device.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from hoststep._placement import shards
from hoststep._placement.checks import check_copyable, is_addressable
from hoststep._placement.offload.arena import Arena
from hoststep._placement.offload.buckets import Layout
from hoststep._placement.offload.buffers import Bucket, Buffers, Mirror
from hoststep._placement.offload.device import free_cached_pinned_memory
from hoststep._placement.offload.early_copies import EarlyCopies
from hoststep._placement.offload.gradients import GradientQueue, HostGradient
from hoststep._placement.offload.hooks import finished_gradient, is_aliased, is_reached
from hoststep._placement.offload.released import ReleasedGradient, ReleaseHooks, reclaim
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
        self.preparer = JobThread("hoststep-prepare")
        """Checks the next part of a step in backward, while the worker updates the last."""
        self._arena, self._lock = Arena(), threading.RLock()
        self.hooks = ReleaseHooks(self._release_gradient)
        self._releasing: dict[int, Tensor] = {}
        self._in_block: dict[int, Tensor] = {}
        """The weights whose gradients a step in backward takes, and passes to `send`."""
        self._state_bytes: Callable[[], int] = int
        self._block_bytes: Callable[[], int] = int
        self._grad_dtypes: dict[int, torch.dtype] = {}
        self._sum_after: dict[int, int] = {}
        self._queues: dict[torch.device, GradientQueue] = {}
        self._occupants: dict[int, weakref.ref[HostGradient]] = {}
        """The released gradients in the buffers. One lives while `.grad` or the user holds it."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Frees every buffer first, so that the next ones can have the same pinned memory."""
        while self._occupants:
            if occupant := self._occupants.popitem()[1]():
                occupant.move_out()
        for queue in self._queues.values():
            queue.drain()
        self._arena.start_afresh()
        self._buffers, self._queues = Buffers(self._arena), {}
        self._early = EarlyCopies(self._buffers, self._is_queued)
        self._checked: dict[tuple[int, ...], object] = {}

    def retain(self, params: Iterable[Tensor]) -> None:
        """Frees the buffers of all other weights. Host tensors may all be new afterwards."""
        with self._lock:
            kept = set(map(id, params))
            if not self._releasing.keys() <= kept:
                still = [param for key, param in self._releasing.items() if key in kept]
                self.release(still, self._state_bytes)
            if not self._buffers.mirrors.keys() <= kept:
                self._start_afresh()
                free_cached_pinned_memory()

    def release(self, params: Sequence[Tensor], state_bytes: Callable[[], int]) -> None:
        """From now on these weights' gradients, and no others, leave the device during backward.

        `state_bytes` is kept until a backward needs buffers, so it must not refer to the owner.
        """
        with self._lock:
            before, self._state_bytes = self._releasing, state_bytes
            self._releasing = dict(zip(map(id, params), params, strict=True))
            for key in before.keys() - self._releasing.keys():
                reclaim(before[key])
                self.hooks.remove([key])
            self.hooks.add(self._releasing[key] for key in self._releasing.keys() - before.keys())

    def stop_releasing(self) -> None:
        self.release([], int)

    def begin_block(self, params: Sequence[Tensor], state_bytes: Callable[[], int]) -> None:
        """Until `end_step`, the hooks leave these weights' gradients to a step in backward."""
        self._in_block = dict(zip(map(id, params), params, strict=True))
        self._block_bytes = state_bytes

    def _occupant(self, key: int) -> HostGradient | None:
        return ref() if (ref := self._occupants.get(key)) else None

    def _is_queued(self, bucket: Bucket) -> bool:
        """If one of its gradients is released, all are: its download would overwrite that one."""
        keys = (segment.key for segment in bucket.segments)
        return any(k in self._releasing or k in self._in_block or self._occupant(k) for k in keys)

    def _receive(self, mirror: Mirror, grad: Tensor, owned: bool = False) -> HostGradient:
        """Sends a plain gradient to the weight's buffer."""
        key = id(mirror.param)
        if (ref := self._occupants.get(key)) and (occupant := ref()):
            occupant.move_out()
        for bucket in mirror.buckets:
            bucket.grads.filled = False
        queue = self._queues[mirror.layout.device]
        gradient = HostGradient(mirror, queue, self._sum_after.get(key, 0))
        gradient.receive(grad, False, owned)
        self._occupants[key] = weakref.ref(gradient)
        return gradient

    def send(self, param: Tensor, grad: Tensor | None) -> HostGradient | None:
        """During backward, sends a finished gradient to the host. None if it must stay."""
        if type(grad) is not Tensor:
            grad = finished_gradient(param, grad)
        # A sparse gradient is small, and one that is part of a graph is still needed there.
        if type(grad) is not Tensor or grad.layout is not torch.strided or grad.requires_grad:
            return None
        with self._lock:
            mirror = self._buffers.mirrors.get(id(param))
            if mirror is None or not mirror.layout.fits(grad):
                if grad.is_meta or not is_addressable(shards.local(param)):
                    return None  # The step will say what is wrong.
                self._grad_dtypes[id(param)] = grad.dtype
                self._make_room_for_backward(param, afresh=mirror is not None)
                mirror = self._buffers.mirrors[id(param)]
            storage = grad.untyped_storage()
            owned = storage.nbytes() == grad.nbytes and not is_aliased(storage)
            gradient = self._receive(mirror, grad, owned)
            gradient.queue.flush_soon()
        return gradient

    def _release_gradient(self, param: Tensor) -> None:
        if id(param) not in self._in_block and (source := self.send(param, grad := param.grad)):
            param.grad = self.hooks.stand_in(param, source, grad)

    def _make_room_for_backward(self, first: Tensor, afresh: bool) -> None:
        """For all the gradients that are coming, so that they pack as they would at a step."""
        if afresh:
            self._start_afresh()
        # FSDP2 hands over gradients itself, so autograd cannot say which are coming.
        by_fsdp = shards.is_sharded(first) and not is_reached(first)
        coming = []
        for key, param in (self._in_block or self._releasing).items():
            if key in self._buffers.mirrors or not is_addressable(shards.local(param)):
                continue
            if param is first or (param.requires_grad if by_fsdp else is_reached(param)):
                declared = None if param is first else getattr(param, "grad_dtype", param.dtype)
                dtype = declared or self._grad_dtypes.get(key, param.dtype)
                coming.append((param, Layout.of(shards.local(param), dtype)))
        self._add(coming, (self._block_bytes if self._in_block else self._state_bytes)())

    def _add(self, new: Sequence[tuple[Tensor, Layout]], state_bytes: int) -> None:
        self._buffers.add(new, state_bytes)
        for place in self._buffers.devices.keys() - self._queues.keys():
            self._queues[place] = GradientQueue(
                *self._buffers.devices[place], self.worker, self._lock
            )

    def bucket_of(self, param: Tensor) -> Bucket | None:
        """Its first, if it has buffers yet. A bucket can be in only one transfer at a time."""
        mirror = self._buffers.mirrors.get(id(param))
        return mirror.buckets[0] if mirror else None

    def in_background(
        self, bucket: Bucket, job: Callable[[], None], on_error: Callable[[BaseException], None]
    ) -> None:
        """Has the preparer run `job`, on a stream that stands where the current one does now.

        By then the model's own stream may have been given all the rest of backward.
        """
        device = bucket.device
        self._flush()
        event = device.record_event(device.current_stream())

        def run() -> None:
            try:
                device.select()
                device.wait_event(device.checksums, event)
                device.submit(device.checksums, job)
                device.copy_thread.join()  # Or its checksums would come after the next job's wait.
            except BaseException as error:
                on_error(error)

        self.preparer.submit(run)

    def _flush(self) -> None:
        with self._lock:
            for queue in self._queues.values():
                queue.flush()

    def begin_transfer(
        self,
        names: Sequence[str],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        state_bytes: Callable[[], int],
    ) -> Transfer:
        """The more `state_bytes` the host holds anyway, the more pinned memory may go unused."""
        with self._lock:
            self._check(names, weights, grads, state_bytes)
            mirrors = {id(weight): self._buffers.mirrors[id(weight)] for weight in weights}
            queued = set(filter(self._is_queued, {m.buckets[0] for m in mirrors.values()}))
            kept, released = {}, {}
            for key, grad in dict(zip(map(id, weights), grads, strict=True)).items():
                mirror, hooks = mirrors[key], None
                if isinstance(grad, ReleasedGradient):
                    if grad.source is self._occupant(key) and grad.is_whole():
                        released[key] = grad.source
                        continue
                    hooks, grad = grad.hooks(), grad.on_device()
                if hooks and hooks is not self.hooks:  # This optimizer has replaced another.
                    hooks.remove([key])
                if mirror.buckets[0] in queued:
                    released[key] = self._receive(mirror, grad)
                else:
                    kept[key] = grad
            self._flush()
        return Transfer(mirrors, kept, released, self._early.sent)

    def _check(
        self,
        names: Sequence[str],
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        state_bytes: Callable[[], int],
    ) -> None:
        """Raises unless the tensors can be copied, and sees to it that they have buffers."""
        key, dtypes = tuple(map(id, params)), [grad.dtype for grad in grads]
        weights = list(map(shards.local, params))
        stored = [None if isinstance(grad, ReleasedGradient) else grad for grad in grads]
        addresses = list(map(Tensor.data_ptr, weights))
        facts = addresses, dtypes, list(map(_facts, weights)), list(map(_facts, stored))
        if self._checked.get(key) == facts:
            return
        check_copyable(names, weights, stored)
        wanted = dict(
            zip(key, zip(params, map(Layout.of, weights, dtypes), strict=True), strict=True)
        )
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
            for bucket in self._buffers.buckets:
                bucket.grads.filled = False
            self._in_block, self._block_bytes = {}, int
            # swap_tensors, or another optimizer's step, may have taken the hooks away.
            self.hooks.add(self._releasing.values())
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
