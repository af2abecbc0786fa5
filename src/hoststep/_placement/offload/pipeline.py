"""An optimizer's offload: the host's copies, and the way that gradients take to them."""

import threading
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from hoststep._placement.checks import check_copyable, is_addressable
from hoststep._placement.offload.arena import Arena
from hoststep._placement.offload.buckets import Form
from hoststep._placement.offload.early_copies import EarlyCopies
from hoststep._placement.offload.hooks import GradientHooks, is_reached
from hoststep._placement.offload.host_gradient import HostGradient
from hoststep._placement.offload.mirrors import Mirrors, Train
from hoststep._placement.offload.release import Release
from hoststep._placement.offload.released import ReleasedGradient
from hoststep._placement.offload.transfer import Transfer
from hoststep._placement.offload.worker import Worker

_MOST_CHECKS_KEPT = 1024


def _facts(tensor: Tensor | None) -> tuple[object, ...]:
    """All that the checks of a tensor depend on, but for its address."""
    if tensor is None:
        return ()
    reach = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), reach


class Offload:
    """A step calls `begin_transfer`, once or for each part of the weights, and then `end_step`."""

    def __init__(self) -> None:
        self.worker = Worker()
        self._arena, self._lock = Arena(), threading.RLock()
        self._hooks = GradientHooks(self._release_gradient)
        self._releasing: dict[int, Tensor] | None = None
        """The weights whose gradients leave the device, by id."""
        self._state_bytes = 0
        self._grad_dtypes: dict[int, torch.dtype] = {}
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._arena.start_afresh()
        self._mirrors = Mirrors(self._arena)
        self._early = EarlyCopies(self._mirrors)
        self._early.paused = self._releasing is not None
        self._release = Release(self._mirrors, self.worker)
        self._checked: dict[tuple[int, ...], object] = {}

    def retain(self, params: Iterable[Tensor]) -> None:
        """Lets go of weights that have left the optimizer. Host tensors may all be new after."""
        if not self._mirrors.numbers.keys() <= set(map(id, params)):
            self._start_afresh()

    def release(self, params: Sequence[Tensor], state_bytes: Callable[[], int]) -> None:
        """From now on, these weights' gradients leave the device as backward makes them."""
        with self._lock:
            wanted = {id(param): param for param in params}
            if self._releasing is None or self._releasing.keys() != wanted.keys():
                self._hooks.clear()
                self._hooks.add(params)
                self._releasing, self._early.paused = wanted, True
                self._state_bytes = self._state_bytes if self._mirrors.params else state_bytes()
                self._mirrors.distrust_gradients()

    def stop_releasing(self) -> None:
        with self._lock:
            if self._releasing is not None:
                self._hooks.clear()
                self._release.vacate()
                self._releasing, self._early.paused = None, False

    def _release_gradient(self, param: Tensor) -> None:
        grad = param.grad
        # A sparse gradient is small, and one that is part of a graph is still needed there.
        if type(grad) is not Tensor or grad.layout is not torch.strided or grad.requires_grad:
            return
        with self._lock:
            mirrors, form = self._mirrors, Form.of(param, grad.dtype)
            tensor = mirrors.numbers.get(id(param))
            if tensor is None or mirrors.forms[tensor] != form:
                if grad.is_meta or not is_addressable(param):  # The step will say what is wrong.
                    return
                self._grad_dtypes[id(param)] = grad.dtype
                self._make_room_for_backward(param, afresh=tensor is not None)
                tensor = self._mirrors.numbers[id(param)]
            param.grad = ReleasedGradient.of(self._release.receive(tensor, grad), param)

    def _make_room_for_backward(self, first: Tensor, afresh: bool) -> None:
        """For all the gradients that are coming, so that they pack as they would at a step."""
        if afresh:
            self._start_afresh()
        coming = [
            param
            for key, param in (self._releasing or {}).items()
            if key not in self._mirrors.numbers
            and (param is first or (is_addressable(param) and is_reached(param)))
        ]
        dtypes = [
            getattr(p, "grad_dtype", p.dtype) or self._grad_dtypes.get(id(p), p.dtype)
            for p in coming
        ]
        dtypes[list(map(id, coming)).index(id(first))] = self._grad_dtypes[id(first)]
        self._mirrors.add(coming, list(map(Form.of, coming, dtypes)), self._state_bytes)

    def train_of(self, param: Tensor) -> tuple[Train, list[Tensor]] | None:
        """The train that it crosses in, and all of that train's weights."""
        mirrors = self._mirrors
        if (tensor := mirrors.numbers.get(id(param))) is None:
            return None
        train = mirrors.train_of[tensor]
        return train, [mirrors.params[member] for member in train.tensors]

    def begin_transfer(
        self,
        names: Sequence[str],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        state_bytes: Callable[[], int],
    ) -> Transfer:
        """The more `state_bytes` the host holds anyway, the more pinned memory may go unused."""
        with self._lock:
            if self._releasing is None:
                grads = [g.on_device() if isinstance(g, ReleasedGradient) else g for g in grads]
            self._check(names, weights, grads, state_bytes)
            numbers = [self._mirrors.numbers[id(weight)] for weight in weights]
            by_number = dict(zip(numbers, grads, strict=True))
            if self._releasing is None:
                return Transfer(self._mirrors, by_number, None, self._early.sent)
            released = {n: self._release.receive(n, grad) for n, grad in by_number.items()}
            self._release.dispatch()
            return Transfer(self._mirrors, by_number, released, ())

    def _check(
        self,
        names: Sequence[str],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        state_bytes: Callable[[], int],
    ) -> None:
        key, dtypes = tuple(map(id, weights)), [grad.dtype for grad in grads]
        stored = [None if isinstance(grad, ReleasedGradient) else grad for grad in grads]
        addresses = list(map(Tensor.data_ptr, weights))
        facts = addresses, dtypes, list(map(_facts, weights)), list(map(_facts, stored))
        if self._checked.get(key) != facts:
            check_copyable(names, weights, stored)
            self._make_room(weights, dtypes, state_bytes)
            if len(self._checked) >= _MOST_CHECKS_KEPT or 2 * len(key) > len(self._mirrors.params):
                self._checked.clear()
            self._checked[key] = facts

    def _make_room(
        self,
        weights: Sequence[Tensor],
        grad_dtypes: Sequence[torch.dtype],
        state_bytes: Callable[[], int],
    ) -> None:
        wanted = {id(w): (w, Form.of(w, g)) for w, g in zip(weights, grad_dtypes, strict=True)}
        numbers, forms = self._mirrors.numbers, self._mirrors.forms
        if any(k in numbers and forms[numbers[k]] != form for k, (_, form) in wanted.items()):
            self._start_afresh()
        if new := [pair for key, pair in wanted.items() if key not in self._mirrors.numbers]:
            self._mirrors.add([w for w, _ in new], [form for _, form in new], state_bytes())

    def end_step(self, transfers: Sequence[Transfer]) -> None:
        """Each transfer has been updated, or never will be."""
        with self._lock:
            released: dict[int, HostGradient] = {}
            for transfer in transfers:
                transfer.end()
            current = [transfer for transfer in transfers if transfer.mirrors is self._mirrors]
            for link in self._mirrors.links.values():  # A transfer may have been given up.
                link.courier.settle()
            self._mirrors.distrust_gradients()
            if self._releasing is None:
                tensors = {tensor for transfer in current for tensor in transfer.tensors}
                self._early.learn(tensors, {train for each in current for train in each.stale})
            for transfer in current:
                released |= transfer.released or {}
            self._release.end_step(released)
