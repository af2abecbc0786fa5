"""How each dtype, operation and layout is reduced. Strides never choose the route."""

from collections.abc import Callable
from functools import reduce
from typing import NoReturn

import torch
from torch.autograd.graph import increment_version

from hoststep.distributed._channel import Channel, require_in_place
from hoststep.distributed._checks import share_memory, why_unreadable, why_unwritable
from hoststep.distributed._errors import Refused, Unwritten
from hoststep.distributed._staging import is_plain, plain_copy, write_back, writing_to
from hoststep.distributed._work import Tensors

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_GATHERED_BYTES = 256 * 1024  # From each rank at a time.


def all_reduce(channel: Channel, tensor: torch.Tensor, op: str) -> None:
    if channel.sum(tensor, op):
        return
    if is_plain(tensor):
        _reduce_gathered(channel, tensor, op)
        increment_version(tensor)
    elif reason := why_unreadable(tensor):
        _refuse(channel, reason)
    elif tensor.layout is torch.strided:
        staged = plain_copy(tensor)
        if not channel.sum(staged, op):
            _reduce_gathered(channel, staged, op)
        write_back(tensor, staged)
    else:
        _reduce_sparse(channel, tensor, op)


def all_reduce_coalesced(channel: Channel, tensors: Tensors, op: str) -> None:
    for tensor in tensors:
        if reason := why_unwritable(tensor):
            _refuse(channel, reason)
    sources = tensors
    if share_memory(tensors):  # Or one's result would be a term of the next.
        sources = [plain_copy(each) if each.layout is torch.strided else each for each in tensors]
    kinds = [(tensor.numel(), tensor.dtype) for tensor in tensors]
    channel.compare(f"{op} of {len(tensors)} tensors {kinds}")
    unwritten = None
    for tensor, source in zip(tensors, sources, strict=True):
        try:
            all_reduce(channel, source, op)
            if source is not tensor:
                write_back(tensor, source)
        except Unwritten as error:  # The other ranks go on to the next tensor.
            unwritten = error
    if unwritten is not None:
        raise unwritten


def _refuse(channel: Channel, reason: str) -> NoReturn:
    """Takes the call's first step, so that every rank raises and learns why."""
    channel.compare(f"an unusable tensor ({reason})")
    raise Refused(f"hoststep allreduce refused: {reason}")


def _reduce_gathered(channel: Channel, tensor: torch.Tensor, op: str) -> None:
    pieces = tensor.detach().view(-1).split(_GATHERED_BYTES // tensor.itemsize)
    channel.compare(f"{op} of {tensor.numel()} {tensor.dtype}")
    _require_defined(tensor.dtype, op)
    with writing_to(tensor):
        for piece in pieces:
            total = _combine(channel.gather(piece), op)
            require_in_place(piece, piece.data_ptr(), piece.nbytes)
            piece.copy_(total)


def _combine(rows: torch.Tensor, op: str) -> torch.Tensor:
    total = reduce(_COMBINE[op], rows.unbind())
    return total.div_(len(rows)) if op == "AVG" else total


def _require_defined(dtype: torch.dtype, op: str) -> None:
    try:
        _combine(torch.zeros((2, 1), dtype=dtype, device="cpu"), op)
    except (KeyError, RuntimeError):
        raise Refused(f"hoststep allreduce cannot take the {op} of {dtype}") from None


def _reduce_sparse(channel: Channel, tensor: torch.Tensor, op: str) -> None:
    description = f"{op} of {tuple(tensor.shape)} {tensor.dtype} in {tensor.layout}"
    if tensor.is_sparse:
        description += f" with {tensor.sparse_dim()} sparse dimensions"
        mine = tensor.detach().clone()  # This cannot be freed while the rank waits.
    channel.compare(description)
    if not tensor.is_sparse or op not in ("SUM", "AVG"):
        raise Refused(f"hoststep allreduce cannot take the {description}")
    _require_defined(tensor.dtype, op)
    with writing_to(tensor):
        mine = mine.coalesce()
        counts = channel.gather(torch.tensor(len(mine.values()), device="cpu")).tolist()
        indices = _gather_uneven(channel, mine.indices().t(), counts).t()
        values = _gather_uneven(channel, mine.values(), counts)
        if values.dtype in (torch.bfloat16, torch.float16):
            values = values.float()
        total = torch.sparse_coo_tensor(
            indices, values, tensor.shape, device="cpu", check_invariants=False
        ).coalesce()
        tensor.copy_((total / channel.ranks if op == "AVG" else total).to(tensor.dtype))


def _gather_uneven(channel: Channel, entries: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """Concatenates the ranks' entries, of which each has its count."""
    padded = entries.new_zeros((max(counts), *entries.shape[1:]))
    padded[: len(entries)] = entries
    rows = channel.gather(padded).unbind()
    return torch.cat([row[:count] for row, count in zip(rows, counts, strict=True)])
