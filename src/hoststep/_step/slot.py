"""The slot of an optimizer's parameter: builds it, and runs it when one kernel is not enough."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from hoststep._backends import Formulas, Numbers, Row, Work, launch, runs_on_sycl
from hoststep._backends.memory import check_backed
from hoststep._backends.words import doubles
from hoststep._ir import F64, Kernel, Value, constant, scalar, select
from hoststep._kernels import COUNT_BEFORE, Update, formula_for, update_kernel
from hoststep._kernels.tracing.paths import formula_of
from hoststep._placement import shards
from hoststep._placement.binding import bind, check
from hoststep._placement.checks import Naming, check_addressable, check_writable
from hoststep._placement.layout import dense_like, memory_order
from hoststep._probe.records import Role
from hoststep._probe.slot import Slot
from hoststep._probe.watches import Form, Watch
from hoststep._state.storage import Storage
from hoststep._state.stored import read_step
from hoststep._state.tensors import BLOCK_LAYOUT_KEY, StateDict, raw
from hoststep._step.gradient import Gradient
from hoststep._step.group import Group
from hoststep._step.norm import is_measured, norm_row
from hoststep._step.sparse import Selection
from hoststep._step.stages import Operands, Stages

_BAD_COUNT = -1.0
_MOST_STEPS = 2.0**64
_NO_KERNEL = Kernel("only numbers", [], {})
_WORTH_TRADING = 1 << 16


@cache
def _stages(update: Update, storage: Storage, ndim: int) -> Stages:
    return Stages(update, storage.rule.states, ndim)


@cache
def _formulas(
    storage: Storage,
    sources: tuple[str | Value, ...],
    options: tuple[str, ...],
    maximize: bool,
    ndim: int,
) -> Formulas:
    cells = {"state.step": COUNT_BEFORE + 1.0}
    for name in storage.cells[1:]:
        formula = formula_of(storage.trace.states[name])
        cells[f"state.{name}"] = scalar(f"state.{name}", F64) if formula is None else formula
    is_count = (COUNT_BEFORE >= 0.0) & (COUNT_BEFORE < _MOST_STEPS)
    fault = select(is_count, storage.trace.fault, constant(_BAD_COUNT, F64))
    own = "weight.numel", *(f"weight.size{dim}" for dim in range(ndim))
    return Formulas(options, own, tuple(formula_for(s, maximize) for s in sources), cells, fault)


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
    split: shards.Split | None = None
    stages: Stages | None = None
    """If Python runs its update. Its row then works out only the scalars and the cells."""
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

    def tensors(self, weight: Tensor, grad: Tensor, state: StateDict) -> tuple[Any, ...]:
        """What its watches are for."""
        return weight, grad, *map(shards.local, map(state.get, self.storage.keys))

    def build(
        self, weight: Tensor, gradient: Gradient, state: StateDict, storage: Storage, ordinal: int
    ) -> None:
        """Checks and compiles. `weight` is the local one, or with offload its copy on the host."""
        self.forget()
        param, options, (grad, selection, named) = self.weight, self.group.read, gradient
        self.storage, self.split = storage, shards.split_of(param)
        _check_stages(param, storage)
        written = storage.written(weight, state)
        for key in (*storage.cells, *storage.lines):
            check_addressable(state[key], f"state {key!r}")
            check_writable(state[key], f"state {key!r}")
        by_python = storage.staged or selection is not None or named is not None
        self.trades = (
            options["undo"]
            and self.may_trade
            and not (by_python or options["offload"])
            and param.numel() >= _WORTH_TRADING
            and all(owns_its_memory(state[buffer.name]) for buffer in storage.buffers)
        )
        update = Update(
            storage.trace,
            storage.weight,
            raw(grad).dtype,
            storage.moments,
            clipped=options["max_grad_norm"] is not None,
            averaged=storage.averaged,
            undo=options["undo"],
            trade=self.trades,
            masked=named is not None,
        )
        # A sparse gradient's backups are made as it runs.
        kept = written if options["undo"] and selection is None else []
        if len(self.backups) != len(kept) or not all(map(_suits, self.backups, kept)):
            self.backups = list(map(dense_like, kept))
        self._row_options: dict[str, Any] = {
            "ordinal": ordinal,
            "first_index": shards.first_index(param),
        }
        self.stages = _stages(update, storage, param.dim()) if by_python else None
        kernel, watched = update_kernel(update), self.tensors(weight, grad, state)
        sources = self.stages.sources if self.stages else kernel.scalars
        formulas = _formulas(storage, sources, self.group.names, options["maximize"], param.dim())
        own = doubles(1 + param.dim())
        for place, size in enumerate((param.numel() * (1 + param.is_complex()), *param.shape)):
            own[place] = size
        numbers, buffers = Numbers(formulas, self.group.numbers, own), 2 + len(storage.buffers)
        if self.stages:
            _check_gradient(grad)
            whole_grad = raw(grad).new_empty(()).expand(written[0].shape)
            check(
                update_kernel(replace(update, undo=False, masked=False)),
                [written[0], whole_grad, *written[1:]],
            )
            row = Row(_NO_KERNEL, 0, None, weight.device, numbers=numbers, spare=len(watched))
            places = [len(storage.cells) + place for place in range(buffers)] + list(
                range(len(storage.cells))
            )
        else:
            tensors = [written[0], raw(grad), *written[1:], *self.backups]
            apart = bool(self.split)
            row = bind(
                kernel,
                tensors,
                numbers=numbers,
                spare=len(watched),
                apart=apart,
                **self._row_options,
            )
            places = [*range(buffers), *range(len(tensors), len(tensors) + len(storage.cells))]
        places += range(max(places) + 1, max(places) + 1 + len(watched) - len(places))
        watches = [
            _watch(key, place, tensor, storage)
            for key, place, tensor in zip(
                ("weight", "grad", *storage.keys), places, watched, strict=True
            )
        ]
        found_natively = weight is param and not (by_python or self.trades)
        self._built_for = _outline(gradient, state)
        special = options["undo"] or not found_natively
        self.fill(
            watches,
            row,
            norm_row(raw(grad)) if is_measured(options) else None,
            len(state) * found_natively,
            special,
        )

    def may_fit(self, gradient: Gradient, state: StateDict) -> bool:
        """Whether the probe can tell. If so, it now expects as many sparse rows as there are."""
        if not self.watches or _outline(gradient, state) != self._built_for:
            return False
        if gradient.selection is not None:
            _check_gradient(values := gradient.values)
            weight, grad, *others = self.watches.each
            watches = [weight, grad._replace(form=Form.of(values)), *others]
            self.fill(watches, self.row, self.norm_row and norm_row(raw(values)), special=True)
        buffers = self.storage.buffers if self.trades else ()
        return all(owns_its_memory(state.get(buffer.name)) for buffer in buffers)

    def refuse(self, state: StateDict) -> NoReturn:
        """Raises the fault that its formulas have found."""
        numbers = self.row.numbers
        assert numbers
        with Naming(self.name):
            if read_step(state) >= _MOST_STEPS:
                raise ValueError("state 'step' must be a count below 2**64")
            named: dict[str, float] = dict(zip(self.group.names, numbers.options, strict=True))
            named |= zip(numbers.formulas.own, numbers.own, strict=True)
            named |= {f"state.{key}": state[key].item() for key in self.storage.cells}
            raise self.storage.trace.error_for(named) or RuntimeError(
                "its options changed during the step"
            )

    def run_stages(
        self, given: Sequence[Tensor], gradient: Gradient, factors: tuple[float, float]
    ) -> Sequence[Tensor]:
        """Takes the step. Gives the backups."""
        stages, storage, (_, selection, named) = self.stages, self.storage, gradient
        assert stages
        state = dict(zip(storage.keys, given[2:], strict=True))
        whole, grad = storage.written(given[0], state), raw(given[1])
        lines = {name: state[name] for name in storage.lines}
        written, backups, rows = whole, self.backups, None
        if selection is not None:
            lines = {name: selection.take(line) for name, line in lines.items()}
            if _is_in_place(selection, grad):
                (rows,) = selection.index
            else:
                written = list(map(selection.take, whole, storage.per_block))
            if self.group.read["undo"]:
                likes = written if rows is None else [grad] * len(whole)
                backups = [
                    dense_like(like, tensor.dtype)
                    for like, tensor in zip(likes, whole, strict=True)
                ]
        tensors = [written[0], grad, *written[1:], *backups, *([] if named is None else [named])]
        picked = (
            [place != 1 and place <= len(whole) for place in range(len(tensors))]
            if rows is not None
            else ()
        )

        launch([self.row], Work.SCALARS, factors)
        scalars: Mapping[Any, float] = dict(zip(stages.sources, self.row.scalars, strict=False))
        small = Operands(
            stages, tensors, lines, scalars, self.weight.device, self._row_options, rows, picked
        ).run()
        launch([self.row], Work.CELLS)
        if selection is not None and rows is None:
            for tensor, values, blocked in zip(whole, written, storage.per_block, strict=True):
                selection.put(tensor, values, blocked)
        # One line's new value may be another's old one.
        for name, values in {name: values.clone() for name, values in small.items()}.items():
            if name not in lines:
                state[name].data.fill_(values.item())
            elif selection is None:
                state[name].detach().copy_(values)
            else:
                selection.put(state[name], values.expand_as(lines[name]))
        return backups


def _is_in_place(selection: Selection, grad: Tensor) -> bool:
    """Whether kernels can reach the named rows themselves."""
    return len(selection.index) == 1 and selection.blocks is None and not runs_on_sycl(grad.device)


def _check_stages(param: Tensor, storage: Storage) -> None:
    name = storage.rule.name
    if storage.staged and shards.is_sharded(param):
        raise ValueError(
            f"{name} needs a whole tensor in one place, and a DTensor holds only a part; "
            f"use {name} with DDP, or an element-wise optimizer or Lamb with FSDP2"
        )
    if storage.staged and param.is_complex():
        raise TypeError(f"{name} does not support complex weights")


def _watch(key: str, place: int, tensor: Tensor, storage: Storage) -> Watch:
    if key == BLOCK_LAYOUT_KEY:  # torch.distributed.checkpoint may load another's into it.
        return Watch(key, place, Role.READ, Form.of(tensor), tuple(tensor.flatten().tolist()))
    role = Role.READ if key == "grad" else Role.COUNTED if key in storage.cells else Role.WRITTEN
    return Watch(key, place, role, Form.of(tensor))
