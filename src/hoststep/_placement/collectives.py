"""Moves values between ranks. Each function takes one collective for each mesh dimension."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hoststep._placement import shards

Coordinate = tuple[int, ...]


class Part(NamedTuple):
    """This rank's float64 sums or maxima, and the dimensions of the mesh that hold the rest."""

    tensor: Tensor
    mesh: Any
    mesh_dims: tuple[int, ...]
    is_maximum: bool = False


def _in_order(bits: Tensor) -> Tensor:
    """Makes floats' bits compare as the floats do, or takes that back."""
    return bits ^ (bits >> 63 & 2**63 - 1)


def combine(parts: Sequence[Part]) -> None:
    """Turns each part, in place, into the sum or maximum over its ranks."""
    members: dict[tuple[Any, int, bool], list[Tensor]] = defaultdict(list)
    for tensor, mesh, mesh_dims, is_maximum in parts:
        for dim in mesh_dims:
            members[mesh, dim, is_maximum].append(tensor)
    for (mesh, dim, is_maximum), tensors in members.items():
        # The mesh's device type is the one that its backend takes, wherever the weights are.
        flat = torch.cat([tensor.reshape(-1).to(mesh.device_type) for tensor in tensors])
        if is_maximum:  # As integers, since a backend's maximum of floats may drop a NaN.
            bits = _in_order(flat.masked_fill(flat.isnan(), math.nan).view(torch.int64))
            dist.all_reduce(bits, dist.ReduceOp.MAX, mesh.get_group(dim))
            flat = _in_order(bits).view(torch.float64)
        else:
            dist.all_reduce(flat, group=mesh.get_group(dim))
        pieces = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
        torch._foreach_copy_(tensors, [piece.view(tensor.shape) for piece, tensor in pieces])


@contextmanager
def failing_together(mesh: Any) -> Iterator[None]:
    """If the block raises on one rank, it does on all, so that none is left waiting for it."""
    failures = torch.ones(1, dtype=torch.float64, device=mesh.device_type)
    try:
        yield
        failures.zero_()
    finally:
        combine([Part(failures, mesh, tuple(range(mesh.ndim)))])
    if failures.item():
        raise RuntimeError("a torch_call has raised on another rank")


def choose_owners(mesh: Any, sizes: Sequence[int]) -> list[Coordinate]:
    """The largest first, each to the rank that has least so far."""
    loads, owners = [0] * mesh.size(), [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    spans = [(math.prod(mesh.shape[dim + 1 :]), size) for dim, size in enumerate(mesh.shape)]
    return [tuple(owner // span % size for span, size in spans) for owner in owners]


class _Division(NamedTuple):
    """What one dimension of the mesh does to a tensor of `shape`."""

    shape: tuple[int, ...]
    dim: int
    indices: list[Tensor] | None
    """Along `dim`, for each rank. None if every rank has all of it."""

    def shape_of(self, rank: int) -> tuple[int, ...]:
        if self.indices is None:
            return self.shape
        return *self.shape[: self.dim], len(self.indices[rank]), *self.shape[self.dim + 1 :]

    def part(self, whole: Tensor, rank: int) -> Tensor:
        if self.indices is None:
            return whole
        return whole.index_select(self.dim, self.indices[rank].to(whole.device))


class Route(NamedTuple):
    """The way from a tensor's shards to the rank that owns it, or with None to every rank."""

    divisions: list[_Division]
    owner: Coordinate | None

    @staticmethod
    def of(weight: Any, dims: Collection[int], owner: Coordinate | None) -> "Route":
        """For a tensor that varies along `dims` of the DTensor `weight`."""
        mesh, divisions = weight.device_mesh, []
        shape = tuple(size if dim in dims else 1 for dim, size in enumerate(weight.shape))
        for placement, ranks, rank in zip(
            weight.placements, mesh.shape, mesh.get_coordinate(), strict=True
        ):
            dim = -1 if placement.is_replicate() else placement.dim
            indices = shards.parts(shape[dim], placement, ranks) if dim in dims else None
            divisions.append(_Division(shape, dim, indices))
            shape = divisions[-1].shape_of(rank)
        return Route(divisions, owner)


def _exchange(
    mesh: Any,
    dim: int,
    sent: Sequence[Sequence[Tensor]],
    shapes: Sequence[Sequence[tuple[int, ...]]],
    dtypes: Collection[torch.dtype],
) -> list[Iterator[Tensor]]:
    """Sends each rank its tensors, and gives those of `shapes` that come from each."""
    dtype, device = reduce(torch.promote_types, dtypes, torch.float32), mesh.device_type
    flat = [tensor.to(device, dtype).reshape(-1) for own in sent for tensor in own]
    outgoing = torch.cat([torch.empty(0, dtype=dtype, device=device), *flat])
    sizes = [[math.prod(shape) for shape in own] for own in shapes]
    totals = list(map(sum, sizes)), [sum(tensor.numel() for tensor in own) for own in sent]
    incoming = outgoing.new_empty(sum(totals[0]))
    dist.all_to_all_single(incoming, outgoing, *totals, group=mesh.get_group(dim))
    pieces = map(Tensor.split, incoming.split(totals[0]), sizes)
    return [map(Tensor.view, own, wanted) for own, wanted in zip(pieces, shapes, strict=True)]


def gather(mesh: Any, shards_of: Sequence[tuple[Route, Tensor]]) -> list[Tensor | None]:
    """Each tensor whole where this rank owns it, and otherwise None."""
    held: dict[int, Tensor] = {index: tensor for index, (_, tensor) in enumerate(shards_of)}
    for dim in reversed(range(mesh.ndim)):
        ranks, here = range(mesh.size(dim)), mesh.get_local_rank(dim)
        routes = {index: shards_of[index][0] for index in held}
        takers = {i: ranks if r.owner is None else [r.owner[dim]] for i, r in routes.items()}
        divided = {i: r.divisions[dim] for i, r in routes.items() if r.divisions[dim].indices}
        mine = {index: division for index, division in divided.items() if here in takers[index]}
        if divided:
            sent = [[held[i] for i in divided if rank in takers[i]] for rank in ranks]
            shapes = [[division.shape_of(rank) for division in mine.values()] for rank in ranks]
            received = _exchange(mesh, dim, sent, shapes, {held[i].dtype for i in divided})
        for index, (shape, along, indices) in mine.items():
            joined = torch.cat([next(of_rank) for of_rank in received], along)
            places = torch.cat(indices or []).to(joined.device)
            held[index] = joined.new_empty(shape).index_copy_(along, places, joined)
        held = {index: tensor for index, tensor in held.items() if here in takers[index]}
    return [held[i].to(own.dtype) if i in held else None for i, (_, own) in enumerate(shards_of)]


def scatter(mesh: Any, wholes: Sequence[tuple[Route, Tensor | None, torch.dtype]]) -> list[Tensor]:
    """This rank's shard of each tensor, from the rank that has it whole."""
    held = {index: whole for index, (_, whole, _) in enumerate(wholes) if whole is not None}
    here = tuple(mesh.get_coordinate())
    for dim in range(mesh.ndim):
        ranks, coming = range(mesh.size(dim)), []
        for index, ((divisions, owner), _, dtype) in enumerate(wholes):
            if owner is None:
                held[index] = divisions[dim].part(held[index], here[dim])
            elif owner[dim + 1 :] == here[dim + 1 :] and len(ranks) > 1:
                coming.append((index, divisions[dim], owner[dim], dtype))
        if coming:
            mine = [(held[i], division) for i, division, source, _ in coming if source == here[dim]]
            sent = [[division.part(whole, rank) for whole, division in mine] for rank in ranks]
            shapes = [[d.shape_of(here[dim]) for _, d, s, _ in coming if s == r] for r in ranks]
            received = _exchange(mesh, dim, sent, shapes, {dtype for *_, dtype in coming})
            held |= {index: next(received[source]) for index, _, source, _ in coming}
    return [held[index] for index in range(len(wholes))]
