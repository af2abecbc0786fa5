"""A schedule bound to one weight's tensors, and how far a step has come with it."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from hoststep._backends import Row
from hoststep._ir import Value
from hoststep._kernels.passes import Call, Loop, Map, Schedule
from hoststep._kernels.tracing.traced import Dims
from hoststep._placement.binding import bind
from hoststep._placement.layout import Order, Picks, dense_strides


class Job:
    """It has rows for each pass, and its own scratch. It keeps no other tensor alive."""

    def __init__(
        self,
        schedule: Schedule,
        tensors: Mapping[str, Tensor],
        order: Order,
        row: Row | None = None,
        picks: Tensor | None = None,
        picked: Collection[str] = (),
        is_empty: bool = False,
        **row_options: Any,
    ) -> None:
        """`tensors` go by name, and are walked in `order`. Of the `picked`, only rows `picks` are.

        `row` works out the scalars and the cells. Without one, the schedule is one Map, whose row
        does that too. A weight that `is_empty` only counts: a mean of nothing would be NaN.
        """
        self.schedule, self._order = schedule, order
        self.shape, self.device = tuple(tensors["grad"].shape), tensors["weight"].device
        self.uses: dict[str, list[tuple[Row, int]]] = defaultdict(list)
        """For each name, the rows that hold its address, and where."""
        self.first = schedule.first_write if is_empty else 0
        """The pass that a step starts at."""
        self.rows: list[list[Row]] = [[]] * (self.first + 1)
        if row and is_empty:
            self.row: Row = row
            return
        kept = (name for name, scratch in schedule.scratch.items() if not scratch.transient)
        self.scratch = {name: self._allocate(name) for name in kept}
        tensors, small = {**tensors, **self.scratch}, {*self.scratch, *schedule.lines}
        row_options |= {"scalars": row.scalars} if row else {}

        def bound(loop: Loop) -> Row:
            kernel, shape = loop.kernel, self.shape_over(loop.dims)
            given = [tensors.get(buffer.name) for buffer in kernel.buffers]
            for place, (buffer, tensor) in enumerate(zip(kernel.buffers, given, strict=True)):
                if tensor is not None and (buffer.name in small):
                    as_it_is = buffer.uniform or buffer in kernel.results
                    given[place] = tensor if as_it_is else tensor.expand(shape)
            chosen = tuple(buffer.name in picked for buffer in kernel.buffers)
            plane = loop.plane and tuple(math.prod(self.shape_over(d)) for d in loop.plane)
            planes = self.shape_over(loop.dims.difference(*loop.plane)) if loop.plane else ()
            made = bind(
                kernel,
                given,
                (shape, order, self.device),
                Picks(picks, chosen) if picks is not None and any(chosen) else None,
                plane=plane,
                planes=math.prod(planes),
                **row_options,
            )
            for place, buffer in enumerate(kernel.buffers):
                self.uses[buffer.name].append((made, place))
            return made

        maps = (each.before if isinstance(each, Call) else each for each in schedule.passes)
        self.rows = [list(map(bound, m.loops)) if isinstance(m, Map) else [] for m in maps]
        self.row = row or self.rows[0][0]

    def shape_over(self, dims: Dims) -> tuple[int, ...]:
        """A complex weight's last dimension, of two reals, goes with all the others."""
        if dims == self.schedule.dims:
            return self.shape
        return tuple(size if dim in dims else 1 for dim, size in enumerate(self.shape))

    @torch.inference_mode(False)
    def _allocate(self, name: str) -> Tensor:
        dtype, dims, _ = self.schedule.scratch[name]
        shape = self.shape_over(dims)
        strides = dense_strides(shape, self._order)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def provide(self, name: str) -> Tensor:
        """New memory for a call's argument or result. The caller keeps it while rows use it."""
        tensor = self._allocate(name)
        for row, place in self.uses[name]:
            row.addresses[place] = tensor.data_ptr()
        return tensor

    def scalar(self, source: Any) -> float:
        """One of the schedule's, as it is at this step."""
        return self.row.scalars[self.schedule.scalars.index(source)]


class Cursor:
    """One job during one step. Its passes run from `at` up to `stop`."""

    __slots__ = (
        "at",
        "is_first",
        "is_ghost",
        "job",
        "results",
        "slot",
        "state",
        "stop",
        "transients",
    )

    def __init__(self, job: Job, slot: Any, state: Mapping[str, Any], is_ghost: bool = False):
        """A ghost has no gradient on this rank. It goes on, with zeros, if another rank has one."""
        self.job, self.slot, self.state, self.is_ghost = job, slot, state, is_ghost
        self.at, self.stop = job.first, len(job.rows)
        self.is_first = bool(state) and not state["step"]
        self.transients: list[Tensor] = []
        self.results: dict[Value, Any] = {}
        """What calls have given, where a later call or opaque state takes it as it is."""
