"""Cuts an update into passes, at its reductions and its torch calls.

Whatever one kernel cannot compute from the buffers alone becomes a task, which leaves its result
in scratch. Tasks that are ready at the same time then share a pass.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

from hoststep._ir import (
    BOOL,
    F64,
    I32,
    Buffer,
    Value,
    constant,
    line_max,
    line_sum,
    reachable,
    rewriter,
    select,
    tensor_max,
    tensor_sum,
    walk,
)
from hoststep._ir.interpreter import DTYPES
from hoststep._kernels.passes import (
    Call,
    Combine,
    Loop,
    Map,
    Partial,
    Pass,
    Schedule,
    Scratch,
    Total,
)
from hoststep._kernels.state import all_dims
from hoststep._kernels.tracing.paths import formula_of, is_branch
from hoststep._kernels.tracing.traced import Dims, RuleError
from hoststep._kernels.update import Update, kernel_of, update_kernel

_OF_CALLS = ("torch_call", "result")
_CUTS = ("input", "tensor_sum", "reduce", "total", "opaque", *_OF_CALLS)
"""Values that a kernel loads, and does not compute."""
_NO_DIMS = Dims()


@dataclass(frozen=True)
class _Term:
    """A loop's work on one scratch tensor: a value to store there, or a reduction."""

    buffer: Buffer
    value: Value
    dims: Dims
    reduces: bool = False
    plane: tuple[Dims | None, Dims] | None = None
    """A sum along the width can take any height."""


@dataclass(eq=False)
class _Task:
    work: _Term | Partial | Total | Call | Combine
    needs: list["_Task"] = field(default_factory=list)


def _is_passed_on(value: Value) -> bool:
    """Whether it goes from one call to the next, or to opaque state, as the tensor that it is."""
    if is_branch(value):
        return all(map(_is_passed_on, value.args[1:]))
    return value.op in ("opaque", *_OF_CALLS)


class _Scheduler:
    def __init__(self, update: Update, order: tuple[int, ...], divided: Dims) -> None:
        self.update, self.order, self.divided = update, order or (0,), divided
        self.ndim, self.all = len(order), all_dims(len(order))
        self.declared = dict(update.declared)
        self.scratch: dict[str, Scratch] = {}
        self.tasks: list[_Task] = []
        self.makers: dict[Buffer, _Task] = {}
        self.scalars: tuple[str | Value, ...] = ()
        self.dims, self.cut = cache(self._dims), cache(self._cut)
        self.stored, self.call = cache(self._stored), cache(self._call)
        self.lowered: Callable[[Dims], Callable[[Value], Value]] = cache(self._lowering)
        self.is_cut: Callable[[Value], bool] = cache(
            lambda value: value.op in _CUTS or any(map(self.is_cut, value.args))
        )

    def _dims(self, value: Value) -> Dims:
        match value.op:
            case "load":
                return _NO_DIMS if value.attr.uniform else self.all
            case "index" | "torch_call" | "result":
                return self.all
            case "input":
                return self.declared[value.attr.removeprefix("state.")].dims(self.ndim)
            case "tensor_sum" | "total":
                return _NO_DIMS
            case "reduce":
                return Dims(value.attr[1] - value.attr[2])
        return _NO_DIMS.union(*map(self.dims, value.args))

    def _new(self, dtype: torch.dtype, dims: Dims, transient: bool = False) -> Buffer:
        name = f"scratch.{len(self.scratch)}"  # No state's name has a dot.
        self.scratch[name] = Scratch(dtype, dims, transient)
        return Buffer(name, dtype)

    def _add(self, work: _Term | Partial | Total | Call | Combine, reads: Sequence[Value]) -> _Task:
        loaded = (Buffer(x.attr.name, x.attr.dtype) for x in reachable(reads, "load"))
        self.tasks.append(task := _Task(work, [self.makers[b] for b in loaded if b in self.makers]))
        return task

    def _make(self, buffer: Buffer, work: _Term | Partial | Total, *reads: Value) -> Value:
        """Adds the task that fills `buffer`, and gives the load of it."""
        self.makers[buffer] = self._add(work, reads)
        uniform = not self.scratch[buffer.name].dims
        return Buffer(buffer.name, buffer.dtype, uniform=uniform).load()

    def _lowering(self, dims: Dims) -> Callable[[Value], Value]:
        """Rewrites values for a loop over `dims`."""

        def from_outside(value: Value) -> Value | None:
            if value.op in _CUTS:
                return self.cut(value).to(value.type)
            if _NO_DIMS < self.dims(value) < dims:  # Once for each line, not for each element.
                loaded = self.stored(value, self.dims(value))
                return loaded > 0 if value.type is BOOL else loaded
            return None if self.is_cut(value) else value

        return rewriter(from_outside)

    def _term(self, value: Value, dims: Dims, transient: bool = False) -> _Term:
        lowered = self.lowered(dims)(value)
        stored = select(lowered, constant(1, I32), 0) if value.type is BOOL else lowered
        return _Term(self._new(DTYPES[value.type], dims, transient), stored, dims)

    def _stored(self, value: Value, dims: Dims) -> Value:
        term = self._term(value, dims)
        return self._make(term.buffer, term, term.value)

    def _cut(self, value: Value) -> Value:
        match value.op:
            case "input":
                name = value.attr.removeprefix("state.")
                return Buffer(name, DTYPES[value.type], uniform=not self.dims(value)).load()
            case "tensor_sum":
                return self._reduction(value.args[0], False, self.all, self.all)
            case "reduce":
                return self._reduction(value.args[0], value.attr[0] == "amax", *value.attr[1:])
            case "total":
                term, buffer = (
                    self.stored(value.args[0], _NO_DIMS),
                    self._new(torch.float64, Dims()),
                )
                return self._make(buffer, Total(value.attr, term.attr.name, buffer.name), term)
            case "opaque":
                raise RuleError(f"state.{value.attr} is opaque, so only a torch_call can read it")
        task = self.call(value.args[0] if value.op == "result" else value)
        assert isinstance(task.work, Call) and isinstance(task.work.results, dict)
        buffer = self._new(DTYPES[value.type], self.all, transient=True)
        task.work.results[value], self.makers[buffer] = buffer.name, task
        return buffer.load()

    def _reduction(self, term: Value, is_maximum: bool, dims: Dims, reduced: Dims) -> Value:
        """A loop reduces dimensions that are neighbours in memory, so others take several."""
        loaded, left = self.lowered(dims)(term), reduced
        while left:
            fastest_first = [dim for dim in reversed(self.order) if dim in dims]
            start = next(place for place, dim in enumerate(fastest_first) if dim in left)
            kept = [p for p, dim in enumerate(fastest_first) if p > start and dim not in left]
            run, faster = (
                Dims(fastest_first[start : min(kept, default=None)]),
                fastest_first[:start],
            )
            plane: tuple[Dims | None, Dims] | None = None
            if run == dims:
                result = (tensor_max if is_maximum else tensor_sum)(loaded)
            else:
                plane = (run, Dims(faster)) if faster else (None, run)
                along = "height" if faster else "width"
                result = (line_max if is_maximum else line_sum)(loaded, along)
            buffer = self._new(torch.float64, dims - run)
            loaded = self._make(buffer, _Term(buffer, result, dims, True, plane), result)
            dims, left = dims - run, left - run
        if reduced & self.divided:
            loaded = self._make(buffer, Partial(buffer.name, is_maximum, reduced), loaded)
        return loaded

    def calls_behind(self, value: Value) -> list[_Task]:
        """The calls that a value which is passed on may come from."""
        if is_branch(value):
            return [task for arm in value.args[1:] for task in self.calls_behind(arm)]
        if value.op not in _OF_CALLS:
            return []
        return [self.call(value.args[0] if value.op == "result" else value)]

    def _call(self, value: Value) -> _Task:
        arguments: list[str | Value] = []
        terms, earlier = [], []
        for argument, dims in zip(value.args, value.attr.dims, strict=True):
            if dims is None or _is_passed_on(argument):
                earlier += self.calls_behind(argument)
                arguments.append(argument)
            else:
                terms.append(self._term(argument, dims, transient=True))
                arguments.append(terms[-1].buffer.name)
        before = self.map_of(terms)
        task = self._add(Call(value, before, tuple(arguments), {}), [t.value for t in terms])
        task.needs += earlier
        return task

    def map_of(self, terms: Sequence[_Term]) -> Map:
        """Terms over the same elements share a kernel, which reads them once."""
        heights = {(t.dims, t.plane[1]): t.plane[0] for t in terms if t.plane and t.plane[0]}
        alike: dict[tuple[Dims, bool, tuple[Dims, Dims] | None], list[_Term]] = defaultdict(list)
        for term in terms:
            plane = None
            if term.plane:
                height, width = term.plane
                plane = height or heights.get((term.dims, width), term.dims - width), width
            alike[term.dims, term.reduces, plane].append(term)
        loops = []
        for (dims, reduces, plane), members in alike.items():
            made = tuple((term.buffer, term.value) for term in members)
            name = f"a pass of {self.update.trace.name}"
            stores, results = ((), made) if reduces else (made, ())
            loops.append(
                Loop(kernel_of(name, (), stores, results, None, self.scalars), dims, plane)
            )
        return Map(tuple(loops))

    def _in_order(self) -> list[Pass]:
        """Maps go first, so the Combines are the same on all ranks, however shards lie in memory.

        Calls go last, so that their results need not wait for other weights.
        """
        passes: list[Pass] = []
        left = dict.fromkeys(self.tasks)
        while left:
            ready = [task for task in left if not any(need in left for need in task.needs)]
            for kind in _Term, Partial, (Total, Combine), Call:
                if taken := [task for task in ready if isinstance(task.work, kind)]:
                    break
            works: list[Any] = [task.work for task in taken]
            if kind is _Term:
                passes.append(self.map_of(works))
            elif kind is Partial:
                passes.append(Combine(True, tuple(works)))
            elif kind is Call:
                passes += works
            else:
                checks = next((work for work in works if isinstance(work, Combine)), Combine(False))
                passes.append(replace(checks, totals=tuple(w for w in works if w is not checks)))
            left = {task: None for task in left if task not in taken}
        return passes

    def _with_presence(self, passes: list[Pass]) -> list[Pass]:
        """Ranks learn of each other's gradients before, or with, all else that they exchange."""
        place = next((p for p, each in enumerate(passes) if not isinstance(each, Map)), None)
        if place is not None and self.divided:
            first = passes[place]
            if isinstance(first, Combine) and first.over_ranks:
                passes[place] = replace(first, counts_gradients=True)
            else:
                passes.insert(place, Combine(True, counts_gradients=True))
        return passes

    def run(self) -> Schedule:
        update, read = self.update, self.update.reader()
        new = {name: read(value) for name, value in update.trace.states.items()}
        per = {name: self.declared[name].per for name in new}
        buffers, stores = update.stores
        lines = {name: new[name] for name in new if per[name] in ("row", "column")}
        # A number that needs no tensor is worked out with the scalars, and takes no pass.
        numbers = {name: value for name, value in new.items() if formula_of(value) is None}
        cells = {name: new[name] for name in numbers if per[name] == "tensor"}
        shared = {name: new[name] for name in numbers if per[name] in ("optimizer", "group")}
        opaque = {name: new[name] for name in new if per[name] == "opaque"}
        deficits = {
            name: Value("reduce", new[name].type, (-new[name],), ("amax", self.all, self.all))
            for name in update.checked
        }
        totals = list(map(read, update.trace.totals))
        others = (*lines.values(), *cells.values(), *shared.values(), *opaque.values(), *totals)
        roots = (*stores.values(), *others, *deficits.values())
        for value in walk(roots):  # Arguments first, so that no deep graph makes these recurse.
            self.dims(value), self.is_cut(value)
        sums = reachable(roots, "tensor_sum")
        # A kernel can take plain sums itself, and then finds the tensor in the cache.
        if not (
            others
            or (sums and self.divided)
            or any(self.is_cut(total.args[0]) for total in sums)
            or any(reachable(roots, op) for op in _CUTS if op != "tensor_sum")
        ):
            return one_map(update, self.ndim)

        self.scalars = tuple(dict.fromkeys(value.attr for value in reachable(roots, "scalar")))
        for value in walk(roots):  # Likewise.
            if value.op in ("tensor_sum", "reduce", "total", "torch_call"):
                (self.call if value.op == "torch_call" else self.cut)(value)
        lowered = tuple((buffer, self.lowered(self.all)(value)) for buffer, value in stores.items())
        kernel = kernel_of(update.name, buffers, lowered, (), update.gate, self.scalars)
        commits = []
        for name, value in lines.items():
            dims, line = self.declared[name].dims(self.ndim), Buffer(name, DTYPES[value.type])
            copy = ((line, self.stored(value, dims)),)
            commit = kernel_of(f"a line of {update.trace.name}", (), copy, (), update.gate, ())
            commits.append(Loop(commit, dims))
        in_cells, in_shared, in_deficits = (
            {name: self.stored(value.to(F64), _NO_DIMS) for name, value in values.items()}
            for values in (cells, shared, deficits)
        )
        if shared or deficits:
            checks = Combine(False, shared=_names(in_shared), deficits=_names(in_deficits))
            self._add(checks, [*in_shared.values(), *in_deficits.values()])
        for total in totals:  # Other weights may need one that this weight does not.
            self.cut(total)
        for value in opaque.values():
            self.calls_behind(value)
        passes = self._with_presence(self._in_order())
        writes = [Map((Loop(kernel, self.all),)), *[Map(tuple(commits))] * bool(commits)]
        held = self.all, self.scratch, tuple(lines), dict(_names(in_cells))
        return Schedule((*passes, *writes), len(passes), self.scalars, *held, opaque, roots)


def _names(loads: Mapping[str, Value]) -> tuple[tuple[str, str], ...]:
    return tuple((name, load.attr.name) for name, load in loads.items())


def one_map(update: Update, ndim: int, keeps_sums: bool = False) -> Schedule:
    """For an update that is one kernel. With `keeps_sums`, its scratch gets the kernel's sums."""
    kernel, dims = update_kernel(update, keeps_sums), all_dims(ndim)
    scratch = {buffer.name: Scratch(buffer.dtype, _NO_DIMS) for buffer in kernel.results}
    return Schedule((Map((Loop(kernel, dims),)),), 0, kernel.scalars, dims, scratch)


def schedule(update: Update, order: tuple[int, ...], divided: Dims = _NO_DIMS) -> Schedule:
    """For a weight whose dimensions lie in `order`, the slowest first.

    `divided` are those along which other ranks hold parts of it.
    """
    made, key = update.trace.made, (update, order, divided)
    if key not in made:
        made[key] = _Scheduler(update, order, divided).run()
    found: Schedule = made[key]
    return found
