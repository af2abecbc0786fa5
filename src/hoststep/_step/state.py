"""Gives a weight's state in the form that its kernel takes: new, live or loaded.

Between steps a user may replace, cast, move or grow state, or change a group's `state_dtype`. All
of that is converted as a checkpoint would be.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hoststep._formats import Format, Nearest
from hoststep._ir import Buffer
from hoststep._kernels import AVERAGE, State
from hoststep._placement.layout import memory_order
from hoststep._step import conversion, sharding, stored
from hoststep._step.storage import (
    BLOCK_LAYOUT_KEY,
    ORDINAL_KEY,
    RESIDUAL_KEY,
    StateDict,
    Storage,
    allocate,
    block_layout,
    state_device,
)


def is_ordered_like(tensor: Tensor, param: Tensor) -> bool:
    order = memory_order(sharding.local(param))
    return memory_order(sharding.local(tensor))[: len(order)] == order


def _cell(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float32, device="cpu")


@dataclass
class _Conformer:
    param: Tensor
    state: Mapping[str, Any]
    storage: Storage
    options: Mapping[str, Any]
    keeps: Callable[[str, Tensor], bool] | None
    """For a checkpoint: which of its tensors may become the optimizer's. None for live state."""

    def __post_init__(self) -> None:
        self.device, self.live = state_device(self.param, self.options), self.keeps is None

    def _may_keep(self, key: str, tensor: Tensor) -> bool:
        return tensor.device == self.device and (self.keeps is None or self.keeps(key, tensor))

    def _take(self, buffer: Buffer, tensor: Tensor) -> Tensor:
        ordered = buffer.per_block or is_ordered_like(tensor, self.param)
        if ordered and self._may_keep(buffer.name, tensor):
            return tensor
        return allocate(self.param, buffer, self.device).copy_(tensor.detach())

    def _zeros(self, buffers: tuple[Buffer, ...]) -> StateDict:
        return {b.name: allocate(self.param, b, self.device).zero_() for b in buffers}

    def _line_shape(self, name: str) -> tuple[int, ...]:
        dims = self.storage.rule.states[name].dims(self.param.dim())
        return tuple(size if dim in dims else 1 for dim, size in enumerate(self.param.shape))

    def _new(self, name: str) -> StateDict:
        declared, precise = self.storage.rule.states[name], self.storage.precise
        initial = self.options[declared.init] if isinstance(declared.init, str) else declared.init
        if declared.per == "tensor":
            return {name: _cell(initial)}
        if declared.per != "element":
            return {
                name: torch.full(self._line_shape(name), initial, dtype=precise, device=self.device)
            }
        format = self.storage.format_of(name)
        if not initial:
            return self._zeros(format.buffers(name))
        values = allocate(self.param, Buffer(name, precise), self.device)
        values.fill_(complex(initial, initial) if self.param.is_complex() else initial)
        return conversion.encode(self.param, name, values, format, self.device)

    def _moment(self, name: str, format: Format, found: list[Tensor], wanted: Format) -> StateDict:
        param, buffers, blocked = self.param, wanted.buffers(name), len(found) > 1
        in_order = (
            not blocked or stored.read_block_order(param, self.state) == block_layout(param)[0]
        )
        if in_order and format.buffers(name) == buffers:
            return {b.name: self._take(b, tensor) for b, tensor in zip(buffers, found, strict=True)}
        values = (
            stored.decode_moment(param, self.state, format, found, self.device)
            if blocked
            else found[0]
        )
        return conversion.encode(param, name, values, wanted, self.device)

    def _number(self, key: str, number: float) -> Tensor:
        found = self.state.get(key)
        fits = type(found) is Tensor and found.dtype is torch.float32 and found.is_cpu
        return found if self.live and fits and isinstance(found, Tensor) else _cell(number)

    def _found(self, name: str) -> StateDict:
        declared = self.storage.rule.states[name]
        if declared.per == "tensor":
            return {name: self._number(name, stored.read_number(self.state, name))}
        if declared.per == "element":
            format, found = stored.find_moment(self.param, self.state, name, declared)
            coarse = self.storage.format_of(name, refined=False)
            # A load gives back what was saved, and leaves it to the next step to refine it.
            as_saved = not self.live and coarse.buffers(name) == format.buffers(name)
            return self._moment(
                name, format, found, coarse if as_saved else self.storage.format_of(name)
            )
        line = stored.find_shaped(self.state, name, self._line_shape(name))
        keep = line.dtype is self.storage.precise and self._may_keep(name, line)
        return {
            name: line if keep else line.detach().to(self.device, self.storage.precise, copy=True)
        }

    def _is_outgrown(self, key: str) -> bool:
        """A user who grows or prunes a weight cannot be expected to know of all its state."""
        return (
            self.live
            and getattr(self.state.get(key), "shape", self.param.shape) != self.param.shape
        )

    def _beside_the_weight(self, starting: bool) -> StateDict:
        param, state, storage = self.param, self.state, self.storage
        made: StateDict = {}
        for buffer in storage.residuals:
            found = (
                None
                if self._is_outgrown(buffer.name)
                else stored.find_residual(param, state, buffer)
            )
            made |= (
                self._zeros((buffer,))
                if found is None
                else {buffer.name: self._take(buffer, found)}
            )
        source = state
        if state.get(AVERAGE) is None or self._is_outgrown(AVERAGE):
            if not (storage.averaged and starting):
                return made
            source = {
                AVERAGE: stored.master_weight(param, state, self.options["rounding"], self.device)
            }
        format, average = stored.find_moment(param, source, AVERAGE, _SIGNED)
        return made | self._moment(AVERAGE, format, average, Nearest(storage.precise))

    def _is_unstarted(self, name: str) -> bool:
        """torch.distributed.checkpoint has state made while it holds lr at zero."""
        found = self.state.get(name)
        by_lr = (
            self.live and self.storage.rule.states[name].init == "lr" and isinstance(found, Tensor)
        )
        return (
            by_lr
            and stored.read_step(self.state) == 0
            and not sharding.local(self._found(name)[name]).any()
        )

    def run(self) -> StateDict:
        state, storage = self.state, self.storage
        used = [name for name in storage.rule.states if name in storage.trace.states]
        present = [name for name in storage.rule.states if stored.holds(state, name)]
        counted = state.get("step") is not None or (bool(present) and storage.needs_count)
        afresh = not any(name in present for name in used) and not (
            counted and (storage.needs_count or not used)
        )
        count = 0.0
        if not (afresh and self.live):  # Whoever saves no count has taken the first step.
            count = stored.read_step(state) if counted else 1.0
        made: StateDict = {"step": _cell(count) if afresh else self._number("step", count)}
        for name in storage.rule.states:
            if name in present and not self._is_unstarted(name):
                made |= self._found(name)
            elif name in used and (afresh or name in storage.optional or name in present):
                made |= self._new(name) if self.live else {}
            elif name in used:
                self._found(name)  # It raises, and says what is missing.
        made |= self._beside_the_weight(starting=self.live)
        if any(key.endswith("_codes") for key in made):
            made[BLOCK_LAYOUT_KEY] = self._layout()
        ours = {"step", RESIDUAL_KEY, ORDINAL_KEY, BLOCK_LAYOUT_KEY, AVERAGE}
        ours.update(key for name in storage.rule.states for key in stored.keys_of(name))
        return made | {key: value for key, value in state.items() if key not in ours}

    def _layout(self) -> Tensor:
        wanted = torch.tensor(block_layout(self.param), dtype=torch.int64, device="cpu")
        found = self.state.get(BLOCK_LAYOUT_KEY)
        alike = type(found) is Tensor and (found.dtype, found.device, found.stride()) == (
            wanted.dtype,
            wanted.device,
            wanted.stride(),
        )
        return (
            found
            if self.live and alike and isinstance(found, Tensor) and found.equal(wanted)
            else wanted
        )


_SIGNED = State()


def conformed(
    param: Tensor,
    state: Mapping[str, Any],
    storage: Storage,
    options: Mapping[str, Any],
    keeps: Callable[[str, Tensor], bool] | None = None,
) -> StateDict:
    """All that the state dict must hold. It changes nothing. `keeps` marks a checkpoint."""
    # Whatever mode this runs in, later steps must be able to write what it makes.
    with torch.inference_mode(False), torch.no_grad():
        return _Conformer(param, state, storage, options, keeps).run()
