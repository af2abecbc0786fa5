"""Checks tensors, then runs kernels over all of them at once."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain, compress
from operator import add, ne, or_
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._backends import Passes, Row, Table, make_table, requested_target
from hoststep._ir import Kernel
from hoststep._placement import overlap
from hoststep._placement.checks import check_addressable, check_backed, check_device, is_backed
from hoststep._placement.layout import Walk, plan_walk
from hoststep._placement.watch import Watch, storage_sizes


class Task(NamedTuple):
    """One kernel over one tensor's buffers."""

    name: str
    """For error messages."""
    kernel: Kernel
    tensors: Sequence[Tensor]
    """Real, and in the order of `kernel.buffers`. Kernels walk the first in its memory order."""
    cohort: int = 0
    """Which scalars it takes. Tasks of a cohort have one kernel."""
    ordinal: int = 0
    first_index: int = 0
    stages: tuple[tuple[int, int], ...] = ((0, 0),)
    """Stages can be run one at a time. Each pair is a first element, and the stage that runs from
    there. A task has several only if its buffers are plain arrays and its kernel has no sums."""


class _Part(NamedTuple):
    """Rows that can run at the same time: one device, one stage, no shared memory."""

    table: Table
    tasks: list[int]
    slots: list[int]
    """For each of the table's buffers: which of the launch's tensors, and how far into it."""
    offsets: list[int]


def _check(task: Task) -> Walk:
    try:
        for buffer, tensor in zip(task.kernel.buffers, task.tensors, strict=True):
            check_addressable(tensor, buffer.name)
            if tensor.device != task.tensors[0].device:
                lead = f"{task.kernel.buffers[0].name} is on {task.tensors[0].device}"
                raise ValueError(f"{buffer.name} is on {tensor.device}, but {lead}")
        check_device(task.tensors[0].device, task.kernel.buffers[0].name)
        walk = plan_walk(task.kernel, tuple((t.dtype, t.shape, t.stride()) for t in task.tensors))
        for buffer, tensor, extent in zip(
            task.kernel.buffers, task.tensors, walk.extents, strict=True
        ):
            check_backed(tensor, buffer.name, extent)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{task.name}: {error}") from None
    return walk


class Launch:
    """Construction checks everything and compiles; it writes nothing.

    A launch is bound to its tensors until `release`, and can be bound again to similar ones.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        walks = [_check(task) for task in tasks]
        self._target = requested_target()
        self._kernels = {task.cohort: task.kernel for task in tasks}
        self._sum_counts = [len(task.kernel.sums) for task in tasks]
        ends = list(accumulate((len(task.tensors) for task in tasks), initial=0))
        self._slots = list(map(range, ends, ends[1:]))
        self._extents = [extent for walk in walks for extent in walk.extents]
        self._written = [b in task.kernel.stores for task in tasks for b in task.kernel.buffers]
        self._tensors = tensors = [tensor for task in tasks for tensor in task.tensors]
        self._watch = Watch(tensors)
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._sizes = storage_sizes(tensors)
        self._written_spans = overlap.Spans(
            map(self._span, compress(range(ends[-1]), self._written))
        )
        self._reusable = True
        self._copy_aliased_inputs()
        self._stages = self._divide(tasks, walks)
        self._parts = [part for parts in self._stages.values() for part in parts]
        self._bind_tables()

    def _span(self, slot: int) -> tuple[int, int]:
        return self._addresses[slot], self._addresses[slot] + self._extents[slot]

    def _copy_aliased_inputs(self) -> None:
        """An input that shares memory with an output would change while it is read."""
        for slot, tensor in enumerate(self._tensors):
            if not self._written[slot] and self._written_spans.meets(*self._span(slot)):
                length = self._extents[slot] // tensor.element_size()
                copy = tensor.detach().as_strided((length,), (1,)).clone()
                self._tensors[slot], self._addresses[slot] = copy, copy.data_ptr()
                self._reusable = False

    def _waves(self, tasks: Sequence[Task]) -> list[int]:
        if self._written_spans.disjoint:
            return [0] * len(tasks)
        written = [
            [self._span(slot) for slot in slots if self._written[slot] and self._extents[slot]]
            for slots in self._slots
        ]
        for task, spans in zip(tasks, written, strict=True):
            if not overlap.Spans(spans).disjoint:
                raise ValueError(f"{task.name}: its weight and state tensors overlap in memory")
        return overlap.waves(written)

    def _divide(self, tasks: Sequence[Task], walks: list[Walk]) -> dict[int, list[_Part]]:
        """Each stage's parts, in the order in which they must run."""
        members: dict[tuple[int, int, torch.device], list[tuple[int, int, Row]]] = defaultdict(list)
        for index, (task, walk, wave) in enumerate(
            zip(tasks, walks, self._waves(tasks), strict=True)
        ):
            if len(task.stages) > 1 and (walk.strides or task.kernel.sums):
                raise ValueError(f"{task.name}: this update cannot be divided into stages")
            stop = walk.elements
            for start, stage in reversed(task.stages):
                first = task.first_index + start
                row = Row(task.kernel, stop - start, walk.strides, task.cohort, task.ordinal, first)
                members[stage, wave, task.tensors[0].device].append((index, start, row))
                stop = start
        stages: dict[int, list[_Part]] = defaultdict(list)
        for (stage, _, device), pieces in sorted(members.items(), key=lambda item: item[0][:2]):
            slots = [slot for index, _, _ in pieces for slot in self._slots[index]]
            offsets = [
                start and buffer.length(start) * buffer.dtype.itemsize
                for _, start, row in pieces
                for buffer in row.kernel.buffers
            ]
            table = make_table([row for _, _, row in pieces], device)
            stages[stage].append(_Part(table, [index for index, _, _ in pieces], slots, offsets))
        return dict(stages)

    def _bind_tables(self) -> None:
        if len(self._parts) == 1:
            self._parts[0].table.bind(self._addresses)
            return
        for table, _, slots, offsets in self._parts:
            table.bind(list(map(add, map(self._addresses.__getitem__, slots), offsets)))

    def rebind(self, tensors: list[Tensor]) -> bool:
        """Takes every task's tensors, in one list. False if they need a new launch.

        Inputs may have moved, as gradients do at every step. Nothing else may have changed.
        """
        addresses = self._watch.addresses_if_alike(tensors)
        if addresses is None or not self._reusable or self._target != requested_target():
            return False
        sizes = storage_sizes(tensors)
        if addresses != self._addresses or sizes != self._sizes:
            meets_output = self._written_spans.meets
            changed = map(or_, map(ne, addresses, self._addresses), map(ne, sizes, self._sizes))
            for slot in compress(range(len(addresses)), changed):
                address, extent = addresses[slot], self._extents[slot]
                if (
                    self._written[slot]
                    or not is_backed(tensors[slot], address, extent)
                    or meets_output(address, address + extent)
                ):
                    return False
            self._reusable = False  # Stays so if Ctrl-C comes before the tables agree.
            self._addresses, self._sizes = addresses, sizes
            self._bind_tables()
            self._reusable = True
        self._tensors = tensors
        return True

    def release(self) -> None:
        """Lets go of the tensors, so that freeing a gradient frees its memory."""
        self._tensors = []

    def run(
        self,
        scalars: Sequence[Mapping[str, float]],
        *,
        combine: Callable[[list[list[float]]], list[list[float]]] | None = None,
        stage: int | None = None,
    ) -> None:
        """Runs every task, or those of one stage. `scalars` has an entry for each cohort.

        `combine` turns each task's local sums into global ones, before anything is written.
        """
        if self._slots and not self._tensors:
            raise RuntimeError("the launch has been released")
        ordered: list[Sequence[float]] = [()] * len(scalars)
        for cohort, kernel in self._kernels.items():
            ordered[cohort] = list(map(scalars[cohort].__getitem__, kernel.scalars))
        parts = self._parts if stage is None else self._stages.get(stage, [])
        passes = Passes.BOTH
        if combine is not None:
            for part in parts:
                part.table.run(ordered, Passes.SUMS)
            sums = combine(self.sums())
            for part in parts:
                part.table.write_sums(list(chain.from_iterable(sums[task] for task in part.tasks)))
            passes = Passes.STORES
        if parts and parts[0] is self._parts[0]:
            increment_version(list(compress(self._tensors, self._written)))
        for part in parts:
            part.table.run(ordered, passes)

    def sums(self) -> list[list[float]]:
        """Each task's `kernel.sums`, as the last run found them."""
        sums: list[list[float]] = [[] for _ in self._slots]
        for table, tasks, _, _ in self._parts:
            flat, start = table.read_sums(), 0
            for task in tasks:
                sums[task] = flat[start : start + self._sum_counts[task]]
                start += self._sum_counts[task]
        return sums
