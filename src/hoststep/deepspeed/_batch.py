"""Checks tensors against DeepSpeed's contract, and gathers their updates into one launch."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._formats import Flushed, Nearest
from hoststep._ir import Kernel
from hoststep._kernels import Update, update_kernel
from hoststep._launch import Task, sharding
from hoststep._placement.checks import check_addressable
from hoststep._rules import Rule
from hoststep.deepspeed._launches import Loan, borrow

HOST = ("cpu",)
HOST_OR_XPU = ("cpu", "xpu")

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _roles(rule: Rule) -> list[str]:
    moments = [moment.name.replace("sum", "exp_avg_sq") for moment in rule.moments]
    return ["the weight", "the gradient", *moments, "the copy"]


@cache
def _kernel(rule: Rule, mixed: bool, *dtypes: torch.dtype) -> Kernel:
    """Everything rounds to nearest, as in DeepSpeed."""
    weight, grad, *others = dtypes
    moments, copy = others[: len(rule.moments)], others[len(rule.moments) :]
    allowed: list[tuple[torch.dtype, ...]] = [_DTYPES, _DTYPES if mixed else (weight,)]
    allowed += [(torch.float32, weight)] * len(moments) + [_DTYPES]
    for role, dtype, choices in zip(_roles(rule), dtypes, allowed, strict=False):
        if dtype not in choices:
            wanted = " or ".join(map(str, dict.fromkeys(choices)))
            raise TypeError(f"{role} has dtype {dtype}, but must have {wanted}")
    formats = tuple(Flushed(Nearest(dtype)) for dtype in moments)
    return update_kernel(
        Update(rule, Nearest(weight), grad, formats, copy_dtype=copy[0] if copy else None)
    )


def _placement(tensor: Tensor) -> tuple[object, ...]:
    return tuple(getattr(tensor, name, None) for name in ("device_mesh", "placements", "shape"))


def _conformed(rule: Rule, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Local shards, in the weight's shape: DeepSpeed asks only for equal lengths."""
    roles = _roles(rule)
    if sharding.is_sharded(tensors[0]):
        for role, tensor in zip(roles, tensors, strict=False):
            if _placement(tensor) != _placement(tensors[0]):
                raise ValueError(f"{role} is not sharded as the weight is")
        tensors = list(map(sharding.local, tensors))
    conformed = []
    for role, tensor in zip(roles, tensors, strict=False):
        check_addressable(tensor, role)
        length, shape = tensors[0].numel(), tensors[0].shape
        if tensor.numel() != length:
            raise ValueError(f"{role} has {tensor.numel()} elements, but the weight has {length}")
        if tensor.shape != shape and not tensor.is_contiguous():
            raise ValueError(f"{role} must be contiguous, or have the weight's shape")
        conformed.append(tensor if tensor.shape == shape else tensor.view(shape))
    return conformed


class Row(NamedTuple):
    name: str
    tensors: Sequence[Tensor]
    """The weight, its gradient, its moments and, if wanted, its copy."""
    source: int
    """The index of its scalars."""


class Batch:
    """Updates by one rule. Nothing is written until all of them have passed every check."""

    def __init__(self, rule: Rule, devices: tuple[str, ...], *, mixed: bool = False) -> None:
        """`mixed` lets a gradient's dtype differ from its weight's."""
        self.rule = rule
        self.rows: list[Row] = []
        self.scalars: list[Mapping[str, float]] = []
        self._devices = devices
        self._mixed = mixed

    def add_scalars(self, scalars: Mapping[str, float]) -> int:
        self.scalars.append(scalars)
        return len(self.scalars) - 1

    def add(self, name: str, tensors: Sequence[Tensor], source: int) -> None:
        self.rows.append(Row(name, tensors, source))

    def tasks(self) -> tuple[list[Task], list[int]]:
        """Checks the rows. Also gives the source of each cohort's scalars."""
        tasks = []
        cohorts: dict[tuple[int, Kernel], int] = {}
        for name, tensors, source in self.rows:
            try:
                tensors = _conformed(self.rule, tensors)
                if (device := tensors[0].device).type not in self._devices:
                    wanted = " or ".join(self._devices)
                    raise ValueError(f"the weight is on {device}, but must be on {wanted}")
                kernel = _kernel(self.rule, self._mixed, *[tensor.dtype for tensor in tensors])
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}: {error}") from None
            cohort = cohorts.setdefault((source, kernel), len(cohorts))
            tasks.append(Task(name, kernel, tensors, cohort))
        return tasks, [source for source, _ in cohorts]

    def _look_up(
        self, rows: Sequence[Sequence[Tensor]], purpose: str
    ) -> tuple[Hashable, Loan | None]:
        try:
            # The last tensor tells apart the buffers that one weight is copied to in turn.
            addresses = [(row[0].data_ptr(), row[-1].data_ptr(), len(row)) for row in rows]
        except (AttributeError, RuntimeError):  # Not tensors with memory, as the checks will say.
            return None, None
        sources = [row.source for row in self.rows]
        key = purpose, self.rule, self._devices, self._mixed, *sources, *addresses
        return key, borrow(key, list(chain.from_iterable(rows)))

    def prepared(self) -> Loan:
        """Checks and compiles, unless a launch for just such tensors has been kept."""
        _, loan = self._look_up([row.tensors for row in self.rows], "given")
        if loan is not None:
            return loan
        tasks, sources = self.tasks()
        unchanged = all(
            given is taken
            for row, task in zip(self.rows, tasks, strict=True)
            for given, taken in zip(row.tensors, task.tensors, strict=True)
        )
        key, loan = self._look_up([t.tensors for t in tasks], "given" if unchanged else "conformed")
        loan = loan or Loan(key, tasks, sources)
        # The launch sees only their local shards.
        increment_version(
            [row.tensors[0] for row in self.rows if sharding.is_sharded(row.tensors[0])]
        )
        return loan

    def run(self) -> None:
        with self.prepared() as loan:
            loan.run(self.scalars)


def update_one(
    name: str, rule: Rule, tensors: Sequence[Tensor], scalars: Mapping[str, float]
) -> None:
    batch = Batch(rule, HOST)
    batch.add(name, tensors, batch.add_scalars(scalars))
    batch.run()


def update_lists(
    name: str,
    rule: Rule,
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    scalars: Mapping[str, float],
) -> None:
    """`tensor_lists` are the gradients, the weights, then each moment's tensors."""
    if chunk_size < 1:
        raise ValueError(f"{name}: chunk_size must be positive, not {chunk_size}")
    if noop_flag is not None and noop_flag.any():
        raise ValueError(
            f"{name}: noop_flag is set, which DeepSpeed ignores; skip the call instead"
        )
    lengths = [len(tensors) for tensors in tensor_lists]
    if len(lengths) != 2 + len(rule.moments) or len(set(lengths)) != 1:
        raise ValueError(
            f"{name} takes {2 + len(rule.moments)} lists of one length, not lists of {lengths}"
        )
    grads, weights, *moments = tensor_lists
    batch = Batch(rule, HOST_OR_XPU)
    source = batch.add_scalars(scalars)
    for index, tensors in enumerate(zip(weights, grads, *moments, strict=True)):
        batch.add(f"{name}, tensor {index}", tensors, source)
    batch.run()
