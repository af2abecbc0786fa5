"""Rows described by CPU tensors, so that the same work can run on the CPU and on a GPU."""

import math
from dataclasses import dataclass, field

import torch

from hoststep._backends import Row, Strides, Work, launch
from tests.backends.catalogue import assert_same_bits


def shifted(tensor, by=1):
    """A copy whose address is `by` elements past an aligned one."""
    whole = tensor.new_ones(tensor.numel() + by)
    return whole[by:].view(tensor.shape).copy_(tensor)


@dataclass
class Job:
    """Walks `shape` in order. Tensors broadcast to it, and the kernel's results may be left out."""

    kernel: object
    shape: tuple
    tensors: list
    scalars: dict = field(default_factory=dict)
    span: tuple | None = None
    picks: torch.Tensor | None = None
    """Of the first dimension, for each tensor in which that is longer than in `shape`."""
    options: dict = field(default_factory=dict)

    def _results(self):
        planes, height, width = (1, 1, 1, *self.shape)[-3:]
        lengths = {"width": planes * height, "height": planes * width, None: 1}
        missing = self.kernel.buffers[len(self.tensors) :]
        return [torch.full((lengths[self.kernel.results[b].attr],), 7.0).double() for b in missing]

    def _strides(self, tensors, picks):
        of_buffers, picked = [], []
        for buffer, tensor in zip(self.kernel.buffers, tensors, strict=True):
            walked = buffer in self.kernel.walked
            picked.append(walked and picks is not None and len(tensor) > self.shape[0])
            view = tensor if picked[-1] or not walked else tensor.expand(self.shape)
            is_plain = not picked[-1] and (view.is_contiguous() or not walked)
            of_buffers.append(None if is_plain else view.stride()[::-1])
        addresses = tuple(picks.data_ptr() * each for each in picked) if any(picked) else ()
        return Strides(self.shape[::-1], tuple(of_buffers), addresses) if any(of_buffers) else None

    def on(self, device):
        """A row, and copies of the whole storages that its tensors lie in."""
        storages, tensors = [], []
        for tensor in [*self.tensors, *self._results()]:
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            storages.append(tensor.as_strided((count,), (1,), 0).to(device, copy=True))
            tensors.append(
                storages[-1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            )
        picks = None if self.picks is None else self.picks.to(device, copy=True)
        planes = {"planes": self.shape[0], "plane": self.shape[1:]} if self.kernel.by_line else {}
        strides = self._strides(tensors, picks)
        row = Row(self.kernel, math.prod(self.shape), strides, device, **planes, **self.options)
        for slot, tensor in enumerate(tensors):
            row.addresses[slot] = tensor.data_ptr()
        for slot, source in enumerate(self.kernel.scalars):
            row.scalars[slot] = self.scalars[source]
        row.span, row.picks = self.span or row.span, picks
        return row, storages


def _run(jobs, device, launches):
    rows, storages = zip(*(job.on(device) for job in jobs), strict=True)
    for _ in range(launches):
        launch(rows, Work.KERNELS)
    return [[storage.to("cpu", copy=True) for storage in each] for each in storages]


def assert_as_on_cpu(machine, jobs, launches=1, comparable=lambda _, tensor: tensor, **options):
    """All jobs go in one launch. Gives the storages that came of it."""
    expected = _run(jobs, torch.device("cpu"), launches)
    with machine(**options) as device:
        actual = _run(jobs, device, launches)
    for job, found, right in zip(jobs, actual, expected, strict=True):
        for buffer, one, other in zip(job.kernel.buffers, found, right, strict=True):
            name = f"{buffer.name} of {job.kernel}, {job.shape}"
            assert_same_bits(comparable(buffer, one), comparable(buffer, other), name)
    return actual
