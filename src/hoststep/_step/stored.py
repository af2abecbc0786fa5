"""Finds and checks what a state dict holds, live or saved. docs/checkpoints.md has the format."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hoststep._backends.memory import check_backed
from hoststep._formats import Format, Nearest, ScaledBytes, moment_format, weight_format
from hoststep._ir import Buffer
from hoststep._kernels import State
from hoststep._placement.checks import check_addressable
from hoststep._step import conversion, sharding
from hoststep._step.options import number
from hoststep._step.storage import BLOCK_LAYOUT_KEY, ORDINAL_KEY, WEIGHT_DTYPES, expected_form

ONE_SIDE_IS_INT8 = (
    "its moments were not loaded, as only one of the checkpoint and the optimizer has int8 "
    "state; load it with the state_dtype that saved it, then convert with load_state_dict"
)


def keys_of(name: str) -> tuple[str, ...]:
    """A moment's, in every format."""
    return name, *(buffer.name for buffer in ScaledBytes(signed=True).buffers(name))


def holds(state: Mapping[str, Any], name: str) -> bool:
    return any(state.get(key) is not None for key in keys_of(name))


def check_readable(tensor: Tensor, role: str) -> None:
    """torch's own operations do not look whether a tensor's memory is there."""
    shard = sharding.local(tensor)
    if type(shard).__torch_dispatch__ is Tensor.__torch_dispatch__ and not shard._is_zerotensor():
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


def read_block_order(param: Tensor, state: Mapping[str, Any]) -> list[int]:
    """The memory order in which the state's blocks were formed."""
    layout = state.get(BLOCK_LAYOUT_KEY)
    if not isinstance(layout, Tensor) or layout.shape != (2, param.dim()):
        raise ValueError(f"int8 state needs {BLOCK_LAYOUT_KEY!r}, of shape {(2, param.dim())}")
    check_readable(layout, f"state {BLOCK_LAYOUT_KEY!r}")
    order, shards = layout.tolist()
    if shards != sharding.division(param):
        raise ValueError(
            "its int8 state was saved with another sharding; load it as it was sharded, give its "
            "state_dict() to an optimizer with fp32 state, and save that"
        )
    if sorted(order) != list(range(param.dim())):
        raise ValueError(f"state {BLOCK_LAYOUT_KEY!r} has no order of dimensions: {order}")
    return [int(dim) for dim in order]


def find_shaped(state: Mapping[str, Any], key: str, shape: tuple[int, ...]) -> Tensor:
    tensor = state.get(key)
    if tensor is None:
        raise ValueError(f"its state has no {key!r}, only {sorted(map(str, state))}")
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
    if sharding.is_sharded(tensor) != sharding.is_sharded(param) or not (
        buffer.per_block or sharding.same_sharding(tensor, param)
    ):
        raise ValueError(f"state {key!r} must be sharded as the weight is")
    return tensor


def _was_cast(state: Mapping[str, Any]) -> bool:
    """A wrapper's load_state_dict is torch's, which casts all state to the weight's dtype."""
    layout = state.get(BLOCK_LAYOUT_KEY)
    return isinstance(layout, Tensor) and layout.is_floating_point()


def _uncast(
    param: Tensor, state: Mapping[str, Any], buffers: tuple[Buffer, ...]
) -> Mapping[str, Any]:
    if not _was_cast(state):
        return state
    if state[BLOCK_LAYOUT_KEY].dtype is torch.float16:
        raise ValueError(
            "its int8 state has been cast to fp16, which cannot hold its scales; "
            "call the hoststep optimizer's own load_state_dict"
        )
    found = {b: find_shaped(state, b.name, expected_form(param, b)[1]) for b in buffers}
    return {buffer.name: tensor.to(buffer.dtype) for buffer, tensor in found.items()}


def find_moment(
    param: Tensor, state: Mapping[str, Any], name: str, declared: State
) -> tuple[Format, list[Tensor]]:
    """The format that a moment is in, and its checked tensors. Plain values come before codes."""
    _, codes, _ = keys_of(name)
    format: Format
    if name in state or codes not in state:
        dtype = getattr(state.get(name), "dtype", torch.float32)
        if dtype not in WEIGHT_DTYPES:
            raise TypeError(f"state {name!r} has dtype {dtype}, but must be floating-point")
        format = Nearest(dtype.to_real())
    else:
        dtype = getattr(state[codes], "dtype", torch.int8)
        fine = dtype is torch.float16 or (dtype.is_floating_point and _was_cast(state))
        format = moment_format(torch.int8, not declared.nonnegative, fine=fine)
        state = _uncast(param, state, format.buffers(name))
    return format, [find_tensor(param, state, buffer) for buffer in format.buffers(name)]


def decode_moment(
    param: Tensor,
    state: Mapping[str, Any],
    format: Format,
    stored: list[Tensor],
    device: torch.device,
) -> Tensor:
    order = read_block_order(param, state) if len(stored) > 1 else None
    return conversion.decode(param, format, stored, device, order)


def find_residual(param: Tensor, state: Mapping[str, Any], buffer: Buffer) -> Tensor | None:
    """torch.optim casts a residual to floats, and moves the weight without it: that is void."""
    residual = state.get(buffer.name)
    if residual is None or (isinstance(residual, Tensor) and residual.is_floating_point()):
        return None
    if getattr(residual, "dtype", None) is torch.int32:
        residual = find_shaped(state, buffer.name, tuple(param.shape)).short()
    return find_tensor(param, {buffer.name: residual}, buffer)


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
            check_addressable(sharding.local(weight), "the weight")
            return conversion.decode(param, format, [weight, residual], device)
    return weight.to(device, torch.promote_types(param.dtype, torch.float32), copy=True)
