"""Gives a weight's state in the form that its kernel takes: new, live or loaded.

Between steps a user may replace, cast, move or grow state, or change a group's `state_dtype`. All
of that is converted as a checkpoint would be.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hoststep._formats import Format, Nearest
from hoststep._ir import Buffer
from hoststep._kernels import AVERAGE, State
from hoststep._placement import shards
from hoststep._placement.layout import memory_order
from hoststep._state import conversion, lookup, receivers
from hoststep._state.storage import Storage
from hoststep._state.tensors import (
    BLOCK_LAYOUT_KEY,
    IN_GROUP,
    StateDict,
    allocate,
    allocate_line,
    block_layout,
    state_device,
)

Keeps = Callable[[str, Tensor], bool]
"""Whether a checkpoint's tensor may become the optimizer's own, under its key."""

WIDE_COUNT = 2**24
"""From this count on, adding 1 in fp32 would change nothing, so the count is float64."""


def conformed(
    param: Tensor,
    state: Mapping[str, Any],
    storage: Storage,
    options: Mapping[str, Any],
    keeps: Keeps | None = None,
) -> StateDict:
    """All that the state dict must hold. `state` keeps its meaning. Only a load passes `keeps`."""
    # Whatever mode this runs in, later steps must be able to write what it makes.
    with torch.inference_mode(False), torch.no_grad():
        return _Conformer(param, state, storage, options, keeps).run()


def initial_value(declared: State, options: Mapping[str, Any]) -> Any:
    return options[declared.init] if isinstance(declared.init, str) else declared.init


def _is_ordered_like(tensor: Tensor, param: Tensor) -> bool:
    order = memory_order(shards.local(param))
    return memory_order(shards.local(tensor))[: len(order)] == order


def _cell(number: float, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(number, dtype=dtype, device="cpu")


class _Conformer:
    """Live state gets whatever it lacks. A checkpoint's is left for the next step to complete."""

    def __init__(
        self,
        param: Tensor,
        state: Mapping[str, Any],
        storage: Storage,
        options: Mapping[str, Any],
        keeps: Keeps | None,
    ) -> None:
        self.param, self.storage, self.options, self.keeps = param, storage, options, keeps
        self.declared = {n: s for n, s in storage.rule.states.items() if s.per not in IN_GROUP}
        self.device = state_device(param, options)
        self.live = keeps is None
        self.state = lookup.in_force(param, state, storage.rule) if self.live else state

    def run(self) -> StateDict:
        state, storage = self.state, self.storage
        present = {name for name in self.declared if lookup.holds(state, name)}
        # Where the rule does not read the count, other libraries save none.
        counted = state.get("step") is not None or (bool(present) and storage.needs_count)
        used = storage.trace.states.keys() & self.declared.keys()
        # Opaque state may be None at any step.
        required = {name for name in used if self.declared[name].per != "opaque"}
        late = storage.rule.left_unused.get(self.param.dim(), frozenset())
        late = late if self.live else frozenset()
        begun = bool(present & used) or (counted and (storage.needs_count or required <= late))
        made: StateDict = {"step": self._count(counted, begun)}
        for name in self.declared:
            if name in present:
                made |= self._found(name)
            elif name in required:
                if begun and name not in storage.optional | late:
                    raise lookup.missing(state, name)
                made |= self._new(name) if self.live else {}
            elif name in used and (self.live or name in state):
                made[name] = None
        made |= self._residual() | self._average()
        if any(lookup.keys_of(name).codes in made for name in self.declared):
            made[BLOCK_LAYOUT_KEY] = self._layout()
        return made | lookup.users_own(state, storage.rule)

    def _count(self, counted: bool, begun: bool) -> Tensor:
        if self.live and not begun:
            return _cell(0)
        # State without a count is from a library that saves none, after at least one step.
        count = lookup.read_step(self.state) if counted else 1
        return self._number("step", count, torch.float32 if count < WIDE_COUNT else torch.float64)

    def _number(self, key: str, number: float, dtype: torch.dtype = torch.float32) -> Tensor:
        found = self.state.get(key)
        if self.live and type(found) is Tensor and found.dtype is dtype and found.is_cpu:
            return found
        return _cell(number, dtype)

    def _new(self, name: str) -> StateDict:
        param, declared, precise = self.param, self.declared[name], self.storage.precise
        initial = initial_value(declared, self.options)
        if declared.per == "tensor":
            return {name: _cell(initial)}
        if declared.per != "element":
            line = allocate_line(param, declared, precise, self.device)
            shards.local(line).fill_(initial)
            return {name: line}
        format = self.storage.format_of(name)
        if initial:
            values = allocate(param, Buffer(name, precise), self.device)
            values.fill_(complex(initial, initial) if param.is_complex() else initial)
            made = conversion.encode(param, name, values, format, self.device)
        else:
            made = {buffer.name: self._zeros(buffer) for buffer in format.buffers(name)}
        if (scales := made.get(lookup.keys_of(name).scales)) is not None:
            receivers.note_first_scale(scales, abs(initial))
        return made

    def _zeros(self, buffer: Buffer) -> Tensor:
        return allocate(self.param, buffer, self.device).zero_()

    def _found(self, name: str) -> StateDict:
        declared = self.declared[name]
        if declared.per == "opaque":
            tensor = lookup.find_opaque(self.state, name)
            if not tensor.numel() and lookup.is_unstarted(self.state):  # A saved `Receiver`.
                return {name: None}
            kept = self._may_keep(name, tensor)
            return {name: tensor if kept else tensor.detach().to(self.device, copy=True)}
        if declared.per == "tensor":
            found = {name: self._number(name, lookup.read_number(self.state, name))}
        else:
            found = self._moment(name) if declared.per == "element" else {name: self._line(name)}
        return self._new(name) if self._began_at_no_lr(name, found) else found

    def _began_at_no_lr(self, name: str, found: StateDict) -> bool:
        """State that starts at lr is zero if torch.distributed.checkpoint made it, with lr=0."""
        return (
            self.live
            and self.declared[name].init == "lr"
            and name in self.storage.trace.states
            and self.state.get("step") is not None
            and lookup.read_step(self.state) == 0
            and not any(shards.local(tensor).any() for tensor in found.values())
        )

    def _line(self, name: str) -> Tensor:
        declared, precise = self.declared[name], self.storage.precise
        found, placed = lookup.find_line(self.param, self.state, name, declared)
        if placed and found.dtype is precise and self._may_keep(name, found):
            return found
        line = allocate_line(self.param, declared, precise, self.device)
        shards.local(line).copy_(shards.local(found) if placed else shards.own_part(found, line))
        return line

    def _moment(self, name: str) -> StateDict:
        format, found = lookup.find_moment(self.param, self.state, name, self.declared[name])
        coarse = self.storage.format_of(name, refined=False)
        # A load gives back what was saved, and leaves it to the next step to refine it.
        as_saved = not self.live and coarse.buffers(name) == format.buffers(name)
        wanted = coarse if as_saved else self.storage.format_of(name)
        return self._converted(name, format, found, wanted)

    def _converted(
        self, name: str, format: Format, found: list[Tensor], wanted: Format
    ) -> StateDict:
        param, buffers = self.param, wanted.buffers(name)
        order = lookup.read_block_order(param, self.state) if len(found) > 1 else None
        if format.buffers(name) == buffers and order in (None, block_layout(param)[0]):
            return {b.name: self._take(b, tensor) for b, tensor in zip(buffers, found, strict=True)}
        values = found[0]
        if order is not None:
            values = conversion.decode(param, format, found, self.device, order)
        return conversion.encode(param, name, values, wanted, self.device)

    def _may_keep(self, key: str, tensor: Tensor) -> bool:
        return tensor.device == self.device and (self.keeps is None or self.keeps(key, tensor))

    def _take(self, buffer: Buffer, tensor: Tensor) -> Tensor:
        ordered = buffer.per_block or _is_ordered_like(tensor, self.param)
        if ordered and self._may_keep(buffer.name, tensor):
            return tensor
        return allocate(self.param, buffer, self.device).copy_(tensor.detach())

    def _residual(self) -> StateDict:
        made = {}
        for buffer in self.storage.residuals:
            found = lookup.find_residual(self.param, self.state, buffer)
            made[buffer.name] = self._zeros(buffer) if found is None else self._take(buffer, found)
        return made

    def _average(self) -> StateDict:
        """It starts from the weight at the first step, and a step without `ema_decay` ends it."""
        param, source = self.param, self.state
        absent = source.get(AVERAGE) is None
        if not self.live:
            return {} if absent else self._as_average(source)
        if not self.storage.averaged:
            return {}
        if not (absent or lookup.is_unstarted(source)):
            return self._as_average(source)
        weight = lookup.master_weight(param, source, self.options["rounding"], self.device)
        if absent:
            return self._as_average({AVERAGE: weight})
        made = self._as_average(source)  # In place, as an earlier `state_dict()` refers to it.
        shards.local(made[AVERAGE]).copy_(shards.local(weight))
        return made

    def _as_average(self, source: Mapping[str, Any]) -> StateDict:
        format, found = lookup.find_moment(self.param, source, AVERAGE, State())
        return self._converted(AVERAGE, format, found, Nearest(self.storage.precise))

    def _layout(self) -> Tensor:
        found = self.state.get(BLOCK_LAYOUT_KEY)
        if self.live and isinstance(found, Tensor) and lookup.is_layout_of(self.param, found):
            return found
        return lookup.new_layout(self.param)
