"""Looks up and checks what a weight's state dict holds. docs/checkpoint-format.md has the keys."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hoststep._backends.memory import check_backed, is_wrapper
from hoststep._formats import Format, Nearest, ScaledBytes, moment_format, weight_format
from hoststep._ir import Buffer
from hoststep._kernels import AVERAGE, Rule, State
from hoststep._options import number
from hoststep._placement import shards
from hoststep._placement.checks import check_addressable
from hoststep._state import borrowed, conversion, receivers
from hoststep._state.tensors import (
    BLOCK_LAYOUT_KEY,
    ORDINAL_KEY,
    RESIDUAL_KEY,
    WEIGHT_DTYPES,
    StateDict,
    block_layout,
    expected_form,
    line_shape,
)

ANOTHER_SHARDING = (
    "its int8 state was saved with another sharding, and has not been converted; load it with "
    "set_state_dict into an optimizer that has taken no step"
)

_formed_for = WeakIdKeyDictionary()
"""For each live block layout, the shape of the weight whose blocks it describes."""


class Keys(NamedTuple):
    """A moment is under `values`, or as int8 state under `codes` and `scales`."""

    values: str
    codes: str
    scales: str


@cache
def keys_of(name: str) -> Keys:
    return Keys(name, *(buffer.name for buffer in ScaledBytes(signed=True).buffers(name)))


@cache
def _our_keys(rule: Rule) -> frozenset[str]:
    beside = "step", RESIDUAL_KEY, ORDINAL_KEY, BLOCK_LAYOUT_KEY, AVERAGE
    return frozenset(beside).union(*map(keys_of, rule.states))


def users_own(state: Mapping[str, Any], rule: Rule) -> StateDict:
    return {key: value for key, value in state.items() if key not in _our_keys(rule)}


def is_unstarted(state: Mapping[str, Any]) -> bool:
    """Whether it has a count of 0: it was made ahead of the first step, for a load to fill."""
    count = state.get("step")
    if isinstance(count, Tensor) and count.numel() == 1:
        check_readable(count, "state 'step'")
        return not count
    return isinstance(count, int | float) and count == 0


def in_force(param: Tensor, state: Mapping[str, Any], rule: Rule) -> Mapping[str, Any]:
    """Live state, ready to be written, less the parts that a change by the user has outdated."""
    state = receivers.unwrapped(state)
    borrowed.settle(state.values())
    outdated = {
        key  # The weight has grown, or been pruned.
        for key in (RESIDUAL_KEY, AVERAGE)
        if isinstance(state.get(key), Tensor) and state[key].shape != param.shape
    }
    if BLOCK_LAYOUT_KEY in state:
        coded = [keys for keys in map(keys_of, rule.states) if keys.codes in state]
        replaced = [keys for keys in coded if state.get(keys.values) is not None]
        outdated.update(*((keys.codes, keys.scales) for keys in replaced))
        if coded == replaced:
            outdated.add(BLOCK_LAYOUT_KEY)
    return {k: value for k, value in state.items() if k not in outdated} if outdated else state


def missing(state: Mapping[str, Any], key: str) -> ValueError:
    return ValueError(f"its state has no {key!r}, only {sorted(map(str, state))}")


def holds(state: Mapping[str, Any], name: str) -> bool:
    return any(state.get(key) is not None for key in keys_of(name))


def check_readable(tensor: Tensor, role: str) -> None:
    """Raises for freed storage, which torch's own operations would read without a check."""
    shard = shards.local(tensor)
    if not is_wrapper(shard) and not shard._is_zerotensor():
        check_backed(shard, role)


def read_number(state: Mapping[str, Any], key: str) -> float:
    if isinstance(found := state.get(key), Tensor):
        check_readable(found, f"state {key!r}")
    try:
        return number(found)
    except TypeError:
        raise ValueError(f"state {key!r} must be a number, not {found!r}") from None


def read_step(state: Mapping[str, Any]) -> float:
    if not 0 <= (step := read_number(state, "step")) < math.inf:
        raise ValueError(f"state 'step' must be a count that is not negative, not {step!r}")
    return step


def read_ordinal(state: Mapping[str, Any]) -> int:
    ordinal = state[ORDINAL_KEY]
    if type(ordinal) is not int or not 0 <= ordinal < 2**32:
        raise ValueError(f"state {ORDINAL_KEY!r} must be a 32-bit count, not {ordinal!r}")
    return ordinal


def new_layout(param: Tensor) -> Tensor:
    layout = torch.tensor(block_layout(param), dtype=torch.int64, device="cpu")
    _formed_for[layout] = param.shape
    return layout


def is_layout_of(param: Tensor, layout: Tensor) -> bool:
    """Whether it is what `new_layout` would give. If so, it is tied to this shape from now on."""
    plain = type(layout) is Tensor and layout.layout is torch.strided and layout.is_cpu
    if not (plain and layout.dtype is torch.int64 and layout.is_contiguous()):
        return False
    check_readable(layout, f"state {BLOCK_LAYOUT_KEY!r}")
    alike = layout.tolist() == block_layout(param)
    return alike and _formed_for.setdefault(layout, param.shape) == param.shape


def read_block_layout(param: Tensor, state: Mapping[str, Any]) -> list[list[int]]:
    """The memory order and the division into shards in which the state's blocks were formed."""
    layout = state.get(BLOCK_LAYOUT_KEY)
    if not isinstance(layout, Tensor) or layout.shape != (2, param.dim()):
        raise ValueError(f"int8 state needs {BLOCK_LAYOUT_KEY!r}, of shape {(2, param.dim())}")
    check_readable(layout, f"state {BLOCK_LAYOUT_KEY!r}")
    if (shape := _formed_for.get(layout, param.shape)) != param.shape:
        raise ValueError(
            f"its int8 state was made for a weight of shape {tuple(shape)}, and cannot be resized; "
            "grow or prune the moments of state_dict(portable=True) instead"
        )
    order, division = layout.tolist()
    if sorted(order) != list(range(param.dim())):
        raise ValueError(f"state {BLOCK_LAYOUT_KEY!r} has no order of dimensions: {order}")
    return [list(map(int, order)), list(map(int, division))]


def read_block_order(param: Tensor, state: Mapping[str, Any]) -> list[int]:
    order, division = read_block_layout(param, state)
    if division != shards.division(param):
        raise ValueError(ANOTHER_SHARDING)
    return order


def find_shaped(state: Mapping[str, Any], key: str, shape: tuple[int, ...]) -> Tensor:
    tensor = state.get(key)
    if tensor is None:
        raise missing(state, key)
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        raise TypeError(f"state {key!r} must be a dense tensor")
    if tensor.shape != shape:
        raise ValueError(f"state {key!r} has shape {tuple(tensor.shape)}, but must have {shape}")
    check_readable(tensor, f"state {key!r}")
    return tensor


def find_tensor(param: Tensor, state: Mapping[str, Any], buffer: Buffer) -> Tensor:
    """The state's tensor for `buffer`, if it has the right dtype, shape and sharding."""
    dtype, shape = expected_form(param, buffer)
    key, tensor = buffer.name, find_shaped(state, buffer.name, shape)
    if tensor.dtype is not dtype:
        raise TypeError(f"state {key!r} has dtype {tensor.dtype}, but must have {dtype}")
    if shards.is_sharded(tensor) != shards.is_sharded(param) or not (
        buffer.per_block or shards.same_sharding(tensor, param)
    ):
        raise ValueError(f"state {key!r} must be sharded as the weight is")
    return tensor


def find_line(
    param: Any, state: Mapping[str, Any], name: str, declared: State
) -> tuple[Tensor, bool]:
    """State by row or column, and whether it is placed as it must be. If not, it is whole."""
    line: Any = find_shaped(state, name, line_shape(param, declared))
    if not shards.is_sharded(line):
        return line, not shards.is_sharded(param)
    if shards.is_sharded(param) and line.device_mesh == param.device_mesh:
        wanted = shards.placements_along(param, declared.dims(param.dim()))
        if line.placements == wanted:
            return line, True
    if shards.local(line).shape != line.shape or not all(p.is_replicate() for p in line.placements):
        raise ValueError(f"state {name!r} must be whole, or sharded as the weight is")
    return shards.local(line), not shards.is_sharded(param)


def find_opaque(state: Mapping[str, Any], name: str) -> Tensor:
    tensor = state[name]
    if not isinstance(tensor, Tensor) or shards.is_sharded(tensor):
        raise TypeError(f"state {name!r} must be a plain tensor, or None")
    if tensor.layout is torch.strided:
        check_readable(tensor, f"state {name!r}")
    return tensor


def was_cast(state: Mapping[str, Any]) -> bool:
    """A wrapper's load_state_dict is torch's, which casts all state to the weight's dtype."""
    layout = state.get(BLOCK_LAYOUT_KEY)
    return isinstance(layout, Tensor) and layout.is_floating_point()


def _uncast(param: Tensor, state: Mapping[str, Any], buffer: Buffer) -> Tensor:
    if state[BLOCK_LAYOUT_KEY].dtype is torch.float16:
        raise ValueError(
            "its int8 state has been cast to fp16, which cannot hold its scales; "
            "call the hoststep optimizer's own load_state_dict"
        )
    return find_shaped(state, buffer.name, expected_form(param, buffer)[1]).to(buffer.dtype)


def coded_format(state: Mapping[str, Any], name: str, declared: State) -> Format:
    # fp16 holds the codes of either format, so those that were cast are read as fine ones.
    fine = was_cast(state) or getattr(state[keys_of(name).codes], "dtype", None) is torch.float16
    return moment_format(torch.int8, not declared.nonnegative, fine=fine)


def find_moment(
    param: Tensor, state: Mapping[str, Any], name: str, declared: State
) -> tuple[Format, list[Tensor]]:
    """The format that a moment is in, and its checked tensors. Plain values come before codes."""
    codes = keys_of(name).codes
    format: Format
    if state.get(name) is not None or codes not in state:
        found = state.get(name)
        dtype = found.dtype if isinstance(found, Tensor) else torch.float32
        if dtype not in WEIGHT_DTYPES:
            raise TypeError(f"state {name!r} has dtype {dtype}, but must be floating-point")
        format = Nearest(dtype.to_real())
    else:
        format = coded_format(state, name, declared)
        if was_cast(state):
            state = {buffer.name: _uncast(param, state, buffer) for buffer in format.buffers(name)}
    return format, [find_tensor(param, state, buffer) for buffer in format.buffers(name)]


def find_residual(param: Tensor, state: Mapping[str, Any], buffer: Buffer) -> Tensor | None:
    """None for one of floats: torch.optim has cast it, and has moved the weight without it."""
    residual = state.get(buffer.name)
    if residual is None or (isinstance(residual, Tensor) and residual.is_floating_point()):
        return None
    if getattr(residual, "dtype", None) is torch.int32:  # As a DTensor's is saved.
        residual = find_shaped(state, buffer.name, tuple(param.shape)).short()
    return find_tensor(param, {buffer.name: residual}, buffer)


def find_average(param: Tensor, state: Mapping[str, Any]) -> Tensor | None:
    """None until the weight has taken a step, since the average starts from the weight of then."""
    average = state.get(AVERAGE)  # A lazy module's weight has none, and no shape either.
    if not isinstance(average, Tensor) or average.shape != param.shape or is_unstarted(state):
        return None
    borrowed.settle([average])
    return find_shaped(state, AVERAGE, tuple(param.shape))


def master_weight(
    param: Tensor, state: Mapping[str, Any], rounding: str, device: torch.device
) -> Tensor:
    """A copy of the weight at full precision."""
    weight, format = param.detach(), weight_format(param.dtype, rounding)
    if weight.layout is torch.strided:
        check_readable(weight, "the weight")
    for buffer in format.buffers("weight")[1:]:
        fits = getattr(state.get(buffer.name), "shape", None) == param.shape
        if fits and (residual := find_residual(param, state, buffer)) is not None:
            check_addressable(shards.local(weight), "the weight")
            return conversion.decode(param, format, [weight, residual], device)
    return weight.to(device, torch.promote_types(param.dtype, torch.float32), copy=True)
