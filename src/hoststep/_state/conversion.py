"""Moves a moment between formats and layouts, with the kernels that a step uses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hoststep._formats import Format, Nearest, ScaledBytes
from hoststep._kernels import conversion_kernel, noise_scalars
from hoststep._placement.binding import bind, run_once
from hoststep._placement.layout import dense_strides
from hoststep._state.tensors import allocate, raw, raw_buffer


def _convert(
    source: Format, stored: Sequence[Tensor], destination: Format, into: Sequence[Tensor]
) -> None:
    run_once(bind(conversion_kernel(source, destination), [*stored, *into]), noise_scalars(0, 0))


def _laid_out(tensor: Tensor, strides: Sequence[int], device: torch.device) -> Tensor:
    if tensor.stride() == tuple(strides) and tensor.device == device:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(
        tensor
    )


def decode(
    param: Tensor,
    format: Format,
    stored: Sequence[Tensor],
    device: torch.device,
    order: Sequence[int] | None = None,
) -> Tensor:
    """New fp32 values, shaped as `param`. `order` is the one in which blocks were formed."""
    plain = Nearest(torch.float32)
    values = allocate(param, plain.buffers("values")[0], device)
    into = raw(values)
    views = [
        raw_buffer(tensor, buffer, into.numel()).detach().to(device)
        for tensor, buffer in zip(stored, format.buffers(""), strict=True)
    ]
    if order is not None:
        whole_order = (*order, *range(len(order), into.dim()))
        views[0] = _laid_out(views[0], dense_strides(into.shape, whole_order), device)
        views[1:] = [view.contiguous() for view in views[1:]]
    _convert(format, views, plain, [into])
    return values


def encode(
    param: Tensor, name: str, values: Tensor, format: Format, device: torch.device
) -> dict[str, Tensor]:
    """State tensors, by key, that hold the float `values` in `format`."""
    buffers = format.buffers(name)
    stored = [allocate(param, buffer, device) for buffer in buffers]
    source = raw(values.resolve_conj()).detach().resolve_neg()
    if isinstance(format, ScaledBytes) and not format.signed and source.lt(0).any():
        raise ValueError(
            f"state {name!r} is declared nonnegative, and has negative values that int8 cannot hold"
        )
    into = [
        raw_buffer(t, buffer, source.numel()) for t, buffer in zip(stored, buffers, strict=True)
    ]
    # The source leads the walk, and so decides which elements share a block.
    source = _laid_out(source, into[0].stride(), device)
    _convert(Nearest(source.dtype), [source], format, into)
    return {buffer.name: tensor for buffer, tensor in zip(buffers, stored, strict=True)}
