"""Slots for tensors that DeepSpeed's contract hands over bare, at every call."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._backends import Formulas, Work, launch, requested_target
from hoststep._backends import Numbers as RowNumbers
from hoststep._backends.cpu.jit import address_of
from hoststep._backends.cpu.launch import circumstances, workshop
from hoststep._backends.memory import check_backed
from hoststep._backends.words import doubles, start_of
from hoststep._formats import Flushed, Nearest
from hoststep._ir import F64, Kernel, constant
from hoststep._kernels import Update, formula_for
from hoststep._kernels.passes import Schedule
from hoststep._kernels.schedule import one_map
from hoststep._placement import shards
from hoststep._placement.checks import Naming, check_addressable
from hoststep._placement.layout import memory_order
from hoststep._probe import native
from hoststep._probe.records import CallRecord, Role, Verdict
from hoststep._probe.slot import Slot
from hoststep._probe.table import Given, Table
from hoststep._probe.watches import Form, Watch
from hoststep._step.executor import Executor
from hoststep._step.job import Cursor, Job
from hoststep._step.norm import Norm, norm_row
from hoststep.deepspeed._rules import Variant
from hoststep.deepspeed._settings import NUMBER_NAMES, USUAL, Numbers, check_call

HOST = ("cpu",)
HOST_OR_XPU = ("cpu", "xpu")

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PACKERS = [struct.Struct(f"{count}d").pack_into for count in range(1 + len(NUMBER_NAMES))]
_MOST_KEPT_SLOTS = 1 << 16


class Contract(NamedTuple):
    devices: tuple[str, ...]
    mixed: bool = False
    """Whether a gradient's dtype may differ from its weight's."""
    measured: bool = False


def _roles(variant: Variant) -> list[str]:
    moments = [name.replace("sum", "exp_avg_sq") for name in variant.moments]
    return ["the weight", "the gradient", *moments, "the copy"]


@cache
def _schedule(variant: Variant, mixed: bool, *dtypes: torch.dtype) -> Schedule:
    """Everything rounds to nearest, as in DeepSpeed."""
    weight, grad, *others = dtypes
    moments, copy = others[: len(variant.moments)], others[len(variant.moments) :]
    allowed: list[tuple[torch.dtype, ...]] = [_DTYPES, _DTYPES if mixed else (weight,)]
    allowed += [(torch.float32, weight)] * len(moments) + [_DTYPES]
    for role, dtype, choices in zip(_roles(variant), dtypes, allowed, strict=False):
        if dtype not in choices:
            wanted = " or ".join(map(str, dict.fromkeys(choices)))
            raise TypeError(f"{role} has dtype {dtype}, but must have {wanted}")
    formats = tuple(
        zip(variant.moments, (Flushed(Nearest(dtype)) for dtype in moments), strict=True)
    )
    copy_dtype = copy[0] if copy else None
    return one_map(
        Update(variant.trace, Nearest(weight), grad, formats, copy_dtype=copy_dtype), 1, True
    )


@cache
def _formulas(kernel: Kernel) -> Formulas:
    return Formulas((), NUMBER_NAMES, tuple(map(formula_for, kernel.scalars)), {}, constant(0, F64))


def _placement(tensor: Tensor) -> tuple[object, ...]:
    return tuple(getattr(tensor, name, None) for name in ("device_mesh", "placements", "shape"))


def _local(variant: Variant, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    for role, tensor in zip(_roles(variant), tensors, strict=False):
        if _placement(tensor) != _placement(tensors[0]):
            raise ValueError(f"{role} is not sharded as the weight is")
    return tuple(map(shards.local, tensors))


def conformed(variant: Variant, tensors: Sequence[Tensor]) -> list[Tensor]:
    """In the weight's shape: DeepSpeed asks only for equal lengths."""
    views = []
    for role, tensor in zip(_roles(variant), tensors, strict=False):
        check_addressable(tensor, role)
        length, shape = tensors[0].numel(), tensors[0].shape
        if tensor.numel() != length:
            raise ValueError(f"{role} has {tensor.numel()} elements, but the weight has {length}")
        if tensor.shape != shape and not tensor.is_contiguous():
            raise ValueError(f"{role} must be contiguous, or have the weight's shape")
        if tensor.shape != shape:
            check_backed(tensor, role)
        views.append(tensor if tensor.shape == shape else tensor.view(shape))
    return views


class _Slot(Slot):
    variant: Variant | None = None

    def __init__(self) -> None:
        super().__init__("")
        self.numbers = doubles(len(NUMBER_NAMES))

    def build(self, variant: Variant, contract: Contract, tensors: tuple[Tensor, ...]) -> None:
        views = conformed(variant, tensors)
        if (device := views[0].device).type not in contract.devices:
            raise ValueError(
                f"the weight is on {device}, but must be on {' or '.join(contract.devices)}"
            )
        passes = _schedule(variant, contract.mixed, *[view.dtype for view in views])
        named = {
            buffer.name: view for buffer, view in zip(passes.update.buffers, views, strict=False)
        }
        numbers = RowNumbers(_formulas(passes.update), self.numbers, self.numbers)
        self.job = Job(passes, named, memory_order(views[0]), numbers=numbers)
        roles = [Role.WRITTEN, Role.READ, *[Role.WRITTEN] * (len(tensors) - 2)]
        watches = [
            Watch("", place, role, Form.of(t))
            for place, (role, t) in enumerate(zip(roles, tensors, strict=True))
        ]
        self.norm_row = norm_row(views[1]) if contract.measured else None
        links = [(1, self.norm_row, 0)] if self.norm_row else []
        self.fill(watches, self.job.row, links, special=not self.job.row.is_native)


class Updates:
    """A slot for each place in a list. `prepare` checks every tensor, and `run` then updates them.

    A slot's tensors are the weight, its gradient, its moments and, if wanted, its copy.
    """

    def __init__(self, contract: Contract, length: int) -> None:
        self._contract, self._target = contract, requested_target()
        self.table = Table([_Slot() for _ in range(length)])
        self.ready_for: object = None
        self.norm = Norm()

    def make_ready(self, variant: Variant) -> None:
        """After a run of its one slot: lets `update` do both `prepare` and `run`, while it fits."""
        if not isinstance(probe := native.find(), str):
            now, self._workshop = circumstances(), workshop()
            self._call = CallRecord(
                table=self.table.address,
                numbers=start_of(self.table.slots[0].numbers),
                limits=start_of(USUAL),
                launch=address_of(self._workshop.call),
                workshop=self._workshop.address,
            )
            self.update, self.call = probe.update, ctypes.addressof(self._call)
            self.ready_for = variant, now

    def prepare(
        self, variants: Sequence[Variant], given: Given, name_of: Callable[[int], str]
    ) -> tuple[list[Tensor], list[list[int]] | None]:
        """Gives what `run` takes. A slot that is given None sits out."""
        table, target = self.table, requested_target()
        for slot, variant in zip(table.slots, variants, strict=True):
            if slot.variant is not variant or target != self._target:
                slot.forget()
                slot.variant = variant
        self._target, self.ready_for = target, None
        written: list[Tensor] = []
        verdict = table.probe(None, None, given, [], written)
        if not verdict:
            return written, None
        shells: list[Tensor] = []
        while verdict & Verdict.DIFFERS:
            for index in table.differing():
                slot, tensors = table.slots[index], given[index]
                assert tensors
                with Naming(name_of(index)):
                    if shards.is_sharded(tensors[0]):
                        shells.append(tensors[0])
                        given[index] = _local(variants[index], tensors)
                    else:
                        slot.build(variants[index], self._contract, _with_storage(given, index))
            written.clear()
            verdict = table.probe(None, None, given, [], written)
        for index in table.active() if verdict & Verdict.TANGLED else ():
            table.slots[index].name = name_of(index)
        return written + shells, table.untangle(given) if verdict & Verdict.TANGLED else [
            table.active()
        ]

    def run(
        self,
        prepared: tuple[list[Tensor], list[list[int]] | None],
        numbers: Sequence[Numbers | None],
        hints: int = 0,
    ) -> None:
        """The caller still holds the list that `prepare` was given."""
        (written, waves), slots = prepared, self.table.slots
        for slot, own in zip(slots, numbers, strict=True):
            if own:
                _PACKERS[len(own)](slot.numbers, 0, *own)
        increment_version(written)
        if waves is None:
            self.table.launch(Work.STEP | hints)
        for wave in waves or ():
            launch([slots[index].row for index in wave], Work.SCALARS)
            Executor(lambda _: None).run([Cursor(slots[i].job, slots[i], {}) for i in wave])


def _with_storage(given: Given, index: int) -> tuple[Tensor, ...]:
    """Puts real zeros in place of a gradient that is torch's ZeroTensor."""
    weight, grad, *rest = given[index] or ()
    if isinstance(grad, Tensor) and grad._is_zerotensor():
        grad = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    given[index] = tensors = weight, grad, *rest
    return tensors


class _Kept(threading.local):
    """Ops have no optimizer to keep slots for them, so tensors of one form share theirs."""

    last: Any = SimpleNamespace(ready_for=None)
    """What the last op on one tensor used."""

    def __init__(self) -> None:
        self.updates: dict[Any, Updates] = {}
        self.slots = 0

    def make(self, key: Any, contract: Contract, length: int) -> Updates:
        self.slots += 1 + length
        if self.slots > _MOST_KEPT_SLOTS:
            self.updates, self.slots = {}, 1 + length
        return self.updates.setdefault(key, Updates(contract, length))


_kept = _Kept()


def updates_for(
    variant: Variant, tensors: tuple[Tensor, ...], devices: tuple[str, ...] = HOST, length: int = 1
) -> Updates:
    try:
        key = variant, devices, length, len(tensors), tensors[0].shape, tensors[0].dtype
    except (AttributeError, RuntimeError):  # Not a plain tensor, as the checks will say.
        return Updates(Contract(devices), length)
    return _kept.updates.get(key) or _kept.make(key, Contract(devices), length)


def update_one(name: str, variant: Variant, tensors: tuple[Tensor, ...], numbers: Numbers) -> None:
    """DeepSpeed calls its ops once for each tensor, so the usual case is one native call."""
    now, last = (variant, circumstances()), _kept.last
    if last.ready_for == now and not last.update(last.call, tensors, numbers):
        return
    updates = _kept.last = updates_for(variant, tensors)
    if (
        updates is last
        or updates.ready_for != now
        or updates.update(updates.call, tensors, numbers)
    ):
        check_call(numbers, variant.corrected)
        given: Given = [tensors]
        prepared = updates.prepare((variant,), given, lambda _: name)
        updates.run(prepared, [numbers], Work.IN_A_ROW)
        updates.make_ready(variant)


def update_lists(
    name: str,
    variant: Variant,
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    numbers: Numbers,
) -> None:
    """`tensor_lists` are the gradients, the weights, then each moment's tensors."""
    check_call(numbers, variant.corrected)
    if chunk_size < 1:
        raise ValueError(f"{name}: chunk_size must be positive, not {chunk_size}")
    if noop_flag is not None and noop_flag.any():
        raise ValueError(
            f"{name}: noop_flag is set, which DeepSpeed ignores; skip the call instead"
        )
    lengths = [len(tensors) for tensors in tensor_lists]
    if len(lengths) != 2 + len(variant.moments) or len(set(lengths)) != 1:
        raise ValueError(
            f"{name} takes {2 + len(variant.moments)} lists of one length, not lists of {lengths}"
        )
    grads, weights, *moments = tensor_lists
    given: Given = list(zip(weights, grads, *moments, strict=True))
    if given:
        updates = updates_for(variant, given[0] or (), HOST_OR_XPU, len(given))
        prepared = updates.prepare([variant] * len(given), given, f"{name}, tensor {{}}".format)
        updates.run(prepared, [numbers] * len(given))
