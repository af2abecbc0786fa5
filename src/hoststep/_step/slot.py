"""The slot of an optimizer's parameter: its rule, its placement, and its rows."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from hoststep._backends import Formulas, Numbers, Row, follows_picks
from hoststep._backends.memory import check_backed
from hoststep._backends.words import doubles
from hoststep._ir import F64, Kernel, Value, constant, scalar, select
from hoststep._kernels import COUNT_BEFORE, Update, formula_for
from hoststep._kernels.passes import Schedule
from hoststep._kernels.schedule import schedule
from hoststep._kernels.tracing.paths import formula_of
from hoststep._placement import shards
from hoststep._placement.binding import check
from hoststep._placement.checks import Naming, check_addressable, check_writable
from hoststep._placement.layout import Order, dense_like, memory_order
from hoststep._probe.records import Role
from hoststep._probe.slot import Slot
from hoststep._probe.watches import Form, Watch
from hoststep._state.conform import WIDE_COUNT
from hoststep._state.lookup import read_step
from hoststep._state.storage import Storage, storage_for
from hoststep._state.tensors import BLOCK_LAYOUT_KEY, StateDict, raw
from hoststep._step.gradient import Gradient
from hoststep._step.group import Group
from hoststep._step.job import Job
from hoststep._step.norm import Norm, is_measured, norm_row

_BAD_COUNT = -1.0
_MOST_STEPS = 2.0**64
_NO_KERNEL = Kernel("only numbers", [], {})
_WORTH_TRADING = 1 << 16


@cache
def _formulas(
    results: tuple[Value, ...],
    cells: tuple[tuple[str, Value], ...],
    fault: Value,
    options: tuple[str, ...],
    ndim: int,
    wide_count: bool,
) -> Formulas:
    is_count = (COUNT_BEFORE >= 0.0) & ((_MOST_STEPS if wide_count else WIDE_COUNT) > COUNT_BEFORE)
    fault = select(is_count, fault, constant(_BAD_COUNT, F64))
    own = "weight.numel", *(f"weight.size{dim}" for dim in range(ndim))
    return Formulas(
        options, own, results, dict(cells), fault, frozenset(["state.step"] * wide_count)
    )


def owns_its_memory(tensor: Any) -> bool:
    if (
        type(tensor) is not Tensor
        or not tensor.is_cpu
        or tensor.is_complex()
        or tensor.layout is not torch.strided
    ):
        return False
    storage = tensor.untyped_storage()
    whole = storage.nbytes() == tensor.nbytes and tensor.data_ptr() == storage.data_ptr()
    return whole and storage.resizable() and tensor.data_ptr() % 64 == 0 and not tensor.is_shared()


def _suits(backup: Tensor, tensor: Tensor) -> bool:
    alike = (backup.shape, backup.dtype, backup.device) == (
        tensor.shape,
        tensor.dtype,
        tensor.device,
    )
    return alike and memory_order(backup) == memory_order(tensor)


def _outline(gradient: Gradient, state: StateDict) -> tuple[object, ...]:
    """What a slot depends on that its watches do not hold."""
    return len(state), gradient.values.dtype, gradient.selection is None, gradient.named is None


def _check_gradient(values: Tensor) -> None:
    check_addressable(values, "grad")
    check_backed(values, "grad")


class ParameterSlot(Slot):
    storage: Storage
    schedule: Schedule
    job: Job | None = None
    """None for a sparse gradient, which needs a new one at every step."""
    norm_row: Row | None = None
    split: shards.Split | None = None
    offloaded = False
    backups: Sequence[Tensor] = ()
    trades = False
    """Whether new state goes to the backups, which then trade memory with the state tensors.

    That saves writing both. Weights cannot trade, as models hold views of them.
    """
    may_trade = True
    _built_for: tuple[object, ...] = ()

    def __init__(self, name: str, weight: Tensor, group: Group, position: int) -> None:
        super().__init__(name, weight)
        self.group, self.position = group, position
        with suppress(ValueError):  # `build` raises it, if the weight is ever updated.
            self.split = shards.split_of(weight)

    def options(self) -> dict[str, Any]:
        """Its group's at this step, with its own placement."""
        return self.group.current() | {"offload": self.offloaded}

    def find_storage(self) -> Storage:
        return storage_for(self.weight, self.group.rule, self.options())

    def tensors(self, weight: Tensor, grad: Tensor, state: StateDict) -> tuple[Any, ...]:
        """What its watches are for."""
        return weight, grad, *map(shards.local, map(state.get, self.storage.keys))

    def _update_for(self, storage: Storage, grad_dtype: torch.dtype, masked: bool) -> Update:
        options = self.group.read
        return Update(
            storage.trace,
            storage.weight,
            grad_dtype,
            storage.moments,
            tuple(storage.rule.states.items()),
            clipped=options["max_grad_norm"] is not None,
            gated=options["skip_nonfinite"],
            averaged=storage.averaged,
            warms_up=storage.averaged and options["ema_warmup"],
            checked=storage.checked,
            undo=options["undo"],
            masked=masked,
        )

    def _schedule(self, update: Update, order: Order) -> Schedule:
        mesh_dims = self.split.mesh_dims if self.split else ()
        divided = frozenset(self.weight.placements[dim].dim for dim in mesh_dims)
        ndim = self.weight.dim()  # Outside its mesh, a local tensor has one dimension.
        return schedule(update, order[:ndim] if len(order) >= ndim else (*range(ndim),), divided)

    def involves_other_ranks(self) -> bool:
        """It can tell before it has been built."""
        if self.split is None or not self.weight.numel():
            return False
        update = self._update_for(self.find_storage(), self.weight.dtype, masked=False)
        return self._schedule(update, memory_order(shards.local(self.weight))).combines

    def build(
        self,
        weight: Tensor,
        gradient: Gradient,
        state: StateDict,
        storage: Storage,
        ordinal: int,
        norm: Norm,
    ) -> None:
        """Checks and compiles. `weight` is the local one, or with offload its copy on the host."""
        self.forget()
        param, options, (grad, selection, named) = self.weight, self.group.read, gradient
        self.storage, self.split = storage, shards.split_of(param)
        written = storage.written(weight, state)
        for key in (*storage.cells, *storage.lines):
            check_addressable(shards.local(state[key]), f"state {key!r}")
            check_writable(shards.local(state[key]), f"state {key!r}")
        _check_gradient(grad)
        self._update = self._update_for(storage, raw(grad).dtype, masked=named is not None)
        order, is_sparse = memory_order(written[0]), selection is not None or named is not None
        self.schedule = self._schedule(self._update, order)
        if param.is_complex() and any(dims for _, dims, _ in self.schedule.scratch.values()):
            raise TypeError(f"{storage.rule.name} does not support complex weights")
        is_one_row = self.schedule.is_one_map and not is_sparse
        self.trades = (
            options["undo"]
            and self.may_trade
            and is_one_row
            and not self.offloaded
            and param.numel() >= _WORTH_TRADING
            and all(owns_its_memory(state[buffer.name]) for buffer in storage.buffers)
        )
        if self.trades:
            self.schedule = self._schedule(replace(self._update, trade=True), order)
        # A sparse gradient's backups are made as it runs.
        kept = written if options["undo"] and selection is None else []
        if len(self.backups) != len(kept) or not all(map(_suits, self.backups, kept)):
            self.backups = list(map(dense_like, kept))
        self._factors = norm.factors(weight.device) if is_measured(options) else {}
        self._row_options: dict[str, Any] = {
            "ordinal": ordinal,
            "first_index": shards.first_index(param),
        }

        watched, cells = self.tensors(weight, grad, state), len(storage.cells)
        numbers: dict[str, Any] = {"numbers": self._numbers(state), "spare": len(watched)}
        lines = {name: raw(state[name]) for name in storage.lines}
        tensors = self._by_name(written, raw(grad), self.backups, lines)
        row = None if is_one_row else Row(_NO_KERNEL, 0, None, torch.device("cpu"), **numbers)
        if is_sparse:
            kernel, self.job = self.schedule.update, None
            whole = {b.name: tensors[b.name] for b in kernel.buffers[2 : 1 + len(written)]}
            check(kernel, [written[0], *(whole.get(b.name) for b in kernel.buffers[1:])])
        else:
            of_rows = self._row_options | (numbers if is_one_row else {})
            is_empty = not (param.numel() and shards.is_here(param))
            self.job = Job(self.schedule, tensors, order, row, is_empty=is_empty, **of_rows)
            row = self.job.row
        assert row

        # A row's addresses are its kernel's buffers, then the cells, then spare ones.
        places = {buffer.name: place for place, buffer in enumerate(row.kernel.buffers)}
        keys = ("weight", "grad", *storage.keys)
        for key in (*storage.cells, *keys):
            places.setdefault(key, len(places))
        watches = [_watch(k, places[k], t, storage) for k, t in zip(keys, watched, strict=True)]
        uses = self.job.uses if self.job and not is_one_row else {}
        links = [(places[key], *use) for key in keys for use in uses.get(key, ())]
        self.norm_row = norm_row(raw(grad)) if is_measured(options) else None
        links += [(places["grad"], self.norm_row, 0)] if self.norm_row else []
        found_natively = weight is param and not (is_sparse or self.trades)
        self._built_for = _outline(gradient, state)
        shares = bool(storage.shared_formulas) or storage.needs_all_weights
        self.only_counts = cells == 1 and not (is_sparse or shares or self.schedule.needs_host)
        """Whether the host's part of an update is just to add one to the count."""
        special = options["undo"] or shares or not (found_natively and is_one_row)
        self.fill(watches, row, links, len(state) * found_natively, special)

    def _numbers(self, state: StateDict) -> Numbers:
        param, storage = self.weight, self.storage
        cells = {"state.step": COUNT_BEFORE + 1.0}
        for name in storage.cells[1:]:
            formula = formula_of(storage.trace.states[name])
            cells[f"state.{name}"] = scalar(f"state.{name}", F64) if formula is None else formula
        maximize = self.group.read["maximize"]
        formulas = _formulas(
            (
                *(formula_for(source, maximize) for source in self.schedule.scalars),
                *storage.shared_formulas.values(),
            ),
            tuple(cells.items()),
            storage.guarded.fault,
            self.group.names,
            param.dim(),
            state["step"].dtype is torch.float64,
        )
        own = doubles(1 + param.dim())
        for place, size in enumerate((param.numel() * (1 + param.is_complex()), *param.shape)):
            own[place] = size
        return Numbers(formulas, self.group.numbers, own)

    def _by_name(
        self,
        written: Sequence[Tensor],
        grad: Tensor,
        backups: Sequence[Tensor],
        others: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        names = (buffer.name for buffer in self.schedule.update.buffers)
        in_order = zip(names, (written[0], grad, *written[1:], *backups), strict=False)
        return dict(in_order) | dict(others) | self._factors

    def may_fit(self, gradient: Gradient, state: StateDict) -> bool:
        """Whether the probe can tell. If so, it now expects as many sparse rows as there are."""
        if not self.watches or _outline(gradient, state) != self._built_for:
            return False
        if gradient.selection is not None:
            _check_gradient(values := gradient.values)
            weight, grad, *others = self.watches.each
            self.norm_row = self.norm_row and norm_row(raw(values))
            links = [(grad.place, self.norm_row, 0)] if self.norm_row else []
            watches = [weight, grad._replace(form=Form.of(values)), *others]
            self.fill(watches, self.row, links, special=True)
        buffers = self.storage.buffers if self.trades else ()
        return all(owns_its_memory(state.get(buffer.name)) for buffer in buffers)

    def shared_numbers(self) -> Iterable[tuple[str, float]]:
        """The results of `storage.shared_formulas` at this step."""
        results = self.row.scalars[len(self.schedule.scalars) :]
        return zip(self.storage.shared_formulas, results, strict=False)

    def has_outgrown_count(self, state: StateDict) -> bool:
        """fp32 cannot count further, so `build` must give it a float64."""
        return state["step"].dtype is torch.float32 and state["step"].item() >= WIDE_COUNT

    def refuse(self, state: StateDict) -> NoReturn:
        """Raises the fault that its formulas have found."""
        numbers = self.row.numbers
        assert numbers
        with Naming(self.name):
            if read_step(state) >= _MOST_STEPS:
                raise ValueError("state 'step' must be a count below 2**64")
            named = self.group.named_numbers()
            named |= zip(numbers.formulas.own, numbers.own, strict=True)
            named |= {f"state.{key}": state[key].item() for key in self.storage.cells}
            raise self.storage.guarded.error_for(named) or RuntimeError(
                "its options changed during the step"
            )

    def sparse_job(
        self, given: Sequence[Tensor], gradient: Gradient
    ) -> tuple[Job, Sequence[Tensor], list[tuple[Tensor, Tensor, bool]]]:
        """A job for this step's elements, and its backups.

        The list has each tensor whose elements the job has a copy of, that copy, and whether it
        is of blocks. The caller puts them back.
        """
        storage, (_, selection, named) = self.storage, gradient
        state = dict(zip(storage.keys, given[2:], strict=True))
        whole, grad = storage.written(given[0], state), raw(given[1])
        lines = {name: state[name] for name in storage.lines}
        written, backups, order = whole, self.backups, memory_order(whole[0])
        picks, copies = None, []
        if selection is not None:
            lines = {name: selection.take(line) for name, line in lines.items()}
            copies = [(state[name], line, False) for name, line in lines.items()]
            if len(selection.index) == 1 and not storage.has_blocks and follows_picks(grad.device):
                (picks,), order = selection.index, (0, *(dim for dim in order if dim))
            else:
                written = list(map(selection.take, whole, storage.per_block))
                copies += zip(whole, written, storage.per_block, strict=True)
                order = memory_order(written[0])
            if self.group.read["undo"]:
                likes = written if picks is None else [grad] * len(whole)
                backups = [dense_like(x, own.dtype) for x, own in zip(likes, whole, strict=True)]
        others = lines if named is None else lines | {"named": named}
        tensors = self._by_name(written, grad, backups, others)
        picked = "weight", *(buffer.name for buffer in storage.buffers)
        passes = self._schedule(self._update, order) if lines else self.schedule
        job = Job(passes, tensors, order, self.row, picks, picked, **self._row_options)
        return job, backups, copies


def _watch(key: str, place: int, tensor: Tensor, storage: Storage) -> Watch:
    if key == BLOCK_LAYOUT_KEY:  # torch.distributed.checkpoint may load another's into it.
        return Watch(key, place, Role.READ, Form.of(tensor), tuple(tensor.flatten().tolist()))
    role = Role.READ if key == "grad" else Role.COUNTED if key in storage.cells else Role.WRITTEN
    return Watch(key, place, role, Form.of(tensor))
