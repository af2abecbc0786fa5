"""DTensors: the local shard that a kernel works on, and sums over the whole tensor."""

import math
import sys
import zlib
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)


def is_sharded(tensor: object) -> bool:
    if type(tensor) in _PLAIN:
        return False
    # Importing DTensor is slow, and whoever has one has done it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part. `to_local` would give the same, through autograd."""
    if is_sharded(tensor):
        tensor = tensor._local_tensor
        if type(tensor).__name__ == "AsyncCollectiveTensor":  # As `redistribute` can leave it.
            tensor = tensor.wait()
    plain: Tensor = tensor
    return plain


def same_sharding(first: Any, second: Any) -> bool:
    if is_sharded(first) and is_sharded(second):
        return bool(
            first.device_mesh == second.device_mesh and first.placements == second.placements
        )
    return not is_sharded(first) and not is_sharded(second)


class Split(NamedTuple):
    """The dimensions of a mesh over which a tensor is divided rather than replicated."""

    mesh: Any
    mesh_dims: tuple[int, ...]


def split_of(tensor: Any) -> Split | None:
    if not is_sharded(tensor):
        return None
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("a weight cannot have a Partial placement")
    mesh = tensor.device_mesh
    dims = [d for d, p in enumerate(tensor.placements) if not p.is_replicate() and mesh.size(d) > 1]
    # A rank outside the mesh holds nothing, and belongs to none of its groups.
    return Split(mesh, tuple(dims)) if dims and mesh.get_coordinate() is not None else None


def shard_counts(tensor: Any) -> list[int]:
    """Into how many parts each dimension is divided."""
    counts = [1] * tensor.dim()
    if split := split_of(tensor):
        for mesh_dim in split.mesh_dims:
            counts[tensor.placements[mesh_dim].dim] *= split.mesh.size(mesh_dim)
    return counts


def division(tensor: Any) -> list[int]:
    """A number for each dimension. Tensors that agree on them have the same shards, in one order.

    They are the shard counts, unless the tensor is divided in several rounds: two rounds of two
    make other shards than one of four. Then a checksum of the rounds lies above the counts.
    """
    counts, split = shard_counts(tensor), split_of(tensor)
    if split is None:
        return counts
    placements = [tensor.placements[mesh_dim] for mesh_dim in split.mesh_dims]
    rounds = [
        (placement.dim, split.mesh.size(mesh_dim), int(getattr(placement, "split_factor", 1)))
        for placement, mesh_dim in zip(placements, split.mesh_dims, strict=True)
    ]
    if len(rounds) == 1 and rounds[0][-1] == 1:
        return counts
    return [count | zlib.crc32(repr(rounds).encode()) << 24 for count in counts]


def parts(size: int, placement: Any, ranks: int) -> list[Tensor]:
    """For one Shard or _StridedShard: the indices along its dimension that each rank holds."""
    indices = torch.arange(size, device="cpu").view(*[1] * placement.dim, size)
    split, _ = placement._split_tensor(indices, ranks, with_padding=False, contiguous=False)
    return [part.flatten() for part in split]


@lru_cache(maxsize=1024)
def _longest_part(size: int, rounds: tuple[tuple[Any, int], ...]) -> int:
    for placement, ranks in rounds:
        strided = hasattr(placement, "split_factor")
        size = max(map(len, parts(size, placement, ranks))) if strided else -(-size // ranks)
    return size


def largest_shard(tensor: Any) -> int:
    """The most elements that any rank holds."""
    split = split_of(tensor)
    rounds = [(tensor.placements[d], split.mesh.size(d)) for d in split.mesh_dims] if split else []
    return math.prod(
        _longest_part(size, tuple(round for round in rounds if round[0].dim == dim))
        for dim, size in enumerate(tensor.shape)
    )


def first_index(tensor: Any) -> int:
    """The index of this shard's first element.

    Shards of dimension 0 are ranges of the whole tensor. Others get a range of their own.
    """
    split = split_of(tensor)
    if split is None:
        return 0
    placements = [tensor.placements[dim] for dim in split.mesh_dims]
    by_rows = all(p.dim == 0 and not hasattr(p, "split_factor") for p in placements)
    shard, first_row, rows = 0, 0, tensor.shape[0]
    for dim in split.mesh_dims:
        rank, ranks = split.mesh.get_local_rank(dim), split.mesh.size(dim)
        shard = shard * ranks + rank
        share = -(-rows // ranks)
        skipped = min(rank * share, rows)
        first_row, rows = first_row + skipped, min(share, rows - skipped)
    return first_row * math.prod(tensor.shape[1:]) if by_rows else shard * largest_shard(tensor)


def wrap(shard: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Tensor:
    """A contiguous DTensor of `shape`. `from_local` would move `shard` to the mesh's device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides = torch.empty(tuple(shape), device="meta").stride()
    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), strides, shard.dtype))
    wrapped: Tensor = DTensor(shard, spec, requires_grad=False)
    return wrapped


def one_per_shard(like: Any, values: Tensor) -> Tensor:
    """A DTensor on `like`'s mesh that lays each shard's 1-D `values`, of one length, end to end."""
    from torch.distributed.tensor import Replicate, Shard

    placements = [Replicate() if p.is_replicate() else Shard(0) for p in like.placements]
    length = len(values) * math.prod(shard_counts(like))
    return wrap(values, like.device_mesh, placements, (length,))


def placements_along(like: Any, dims: Container[int]) -> tuple[Any, ...]:
    """Those of `like` once it is reduced to `dims`: what divided another dimension replicates."""
    from torch.distributed.tensor import Replicate

    return tuple(p if getattr(p, "dim", None) in dims else Replicate() for p in like.placements)


def own_part(whole: Tensor, like: Any) -> Tensor:
    """What this rank would hold of a plain tensor, if that were sharded as `like` is."""
    if is_sharded(like) and like.device_mesh.get_coordinate() is None:
        return whole.new_empty(0)
    split = split_of(like)
    for mesh_dim in split.mesh_dims if split else ():
        mesh, placement = like.device_mesh, like.placements[mesh_dim]
        every = parts(whole.shape[placement.dim], placement, mesh.size(mesh_dim))
        own = every[mesh.get_local_rank(mesh_dim)].to(whole.device)
        whole = whole.index_select(placement.dim, own)
    return whole
