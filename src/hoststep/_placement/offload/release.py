"""Gives each released gradient its weight's place on the host."""

import weakref
from collections.abc import Mapping

from torch import Tensor

from hoststep._placement.offload.host_gradient import HostGradient
from hoststep._placement.offload.mirrors import Mirrors
from hoststep._placement.offload.released import ReleasedGradient
from hoststep._placement.offload.shipments import Shipments
from hoststep._placement.offload.worker import Worker


class Release:
    """Tensors go by their number in the mirrors."""

    def __init__(self, mirrors: Mirrors, worker: Worker) -> None:
        self._mirrors, self._worker = mirrors, worker
        self._shipments: dict[object, Shipments] = {}
        self._residents: dict[int, weakref.ref[HostGradient]] = {}
        """A gradient lives for as long as `.grad`, or the user, refers to it."""
        self._summed_after: dict[int, int] = {}

    def _resident(self, tensor: int) -> HostGradient | None:
        ref = self._residents.get(tensor)
        return ref() if ref else None

    def receive(self, tensor: int, grad: Tensor) -> HostGradient:
        """Sends `grad` to the tensor's place, unless it is there already."""
        resident = self._resident(tensor)
        if isinstance(grad, ReleasedGradient):
            if grad.source is resident and grad.is_whole():
                return grad.source
            grad = grad.on_device()
        if resident:
            resident.move_out()
        mirrors = self._mirrors
        form = mirrors.forms[tensor]
        if form.device not in self._shipments:
            link, crossing = mirrors.links[form.device], mirrors.crossings[form.device]
            self._shipments[form.device] = Shipments(link, crossing)
        memory, shipments = mirrors.grad_memory[tensor], self._shipments[form.device]
        gradient = HostGradient(form, memory, shipments, self._worker)
        gradient.summed_after = self._summed_after.get(tensor, 0)
        self._residents[tensor] = weakref.ref(gradient)
        gradient.receive(grad, add=False)
        return gradient

    def dispatch(self) -> None:
        for shipments in self._shipments.values():
            shipments.dispatch()

    def end_step(self, gradients: Mapping[int, HostGradient]) -> None:
        """If this step took a norm, the next is likely to, after as many micro-batches."""
        for tensor, gradient in gradients.items():
            gradient.summed_after = gradient.arrivals * gradient.sum_was_wanted
            self._summed_after[tensor] = gradient.summed_after
            gradient.arrivals, gradient.sum_was_wanted = 0, False
        for shipments in self._shipments.values():
            shipments.drop_all()

    def vacate(self) -> None:
        """Before gradients that stay on the device are copied to the same places."""
        self.end_step({})
        for tensor in list(self._residents):
            if resident := self._resident(tensor):
                resident.move_out()
        self._residents.clear()
