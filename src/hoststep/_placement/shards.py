"""DTensors: the local shard that a kernel works on, and sums over the whole tensor."""

import math
import sys
import zlib
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)
_COUNT_BITS = 24
_MOST_ROUNDS, _LARGEST_STRIDE = 4, 128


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


def is_here(tensor: Any) -> bool:
    """False on a rank outside a DTensor's mesh."""
    return not is_sharded(tensor) or tensor.device_mesh.get_coordinate() is not None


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


class Round(NamedTuple):
    """How one dimension of a mesh divides a tensor. `stride` is a strided shard's split_factor."""

    dim: int
    ranks: int
    stride: int = 1

    def parts(self, size: int) -> list[Tensor]:
        from torch.distributed.tensor.placement_types import Shard, _StridedShard

        strided = _StridedShard(self.dim, split_factor=self.stride)
        return parts(size, strided if self.stride > 1 else Shard(self.dim), self.ranks)


def _rounds(tensor: Any) -> list[Round]:
    split = split_of(tensor)
    pairs = [(tensor.placements[d], split.mesh.size(d)) for d in split.mesh_dims] if split else []
    return [Round(p.dim, ranks, int(getattr(p, "split_factor", 1))) for p, ranks in pairs]


def _checksum(rounds: Sequence[Round]) -> int:
    if len(rounds) <= 1 and all(round.stride == 1 for round in rounds):
        return 0
    return zlib.crc32(repr(list(map(tuple, rounds))).encode())


def division(tensor: Any) -> list[int]:
    """A number for each dimension. Tensors that agree on them have the same shards, in one order.

    They are the shard counts, unless the tensor is divided in several rounds: two rounds of two
    make other shards than one of four. Then a checksum of the rounds lies above the counts.
    """
    return [count | _checksum(_rounds(tensor)) << _COUNT_BITS for count in shard_counts(tensor)]


def _ways_to_divide(counts: list[int], most_rounds: int) -> Iterator[list[Round]]:
    if max(counts, default=1) == 1:
        yield []
    for dim, count in enumerate(counts if most_rounds else ()):
        for ranks in (n for n in range(2, count + 1) if count % n == 0):
            rest = [*counts[:dim], count // ranks, *counts[dim + 1 :]]
            yield from ([Round(dim, ranks), *r] for r in _ways_to_divide(rest, most_rounds - 1))


@lru_cache(maxsize=64)
def rounds_behind(division: tuple[int, ...]) -> list[Round] | None:
    """The inverse of `division`, found by trying the meshes that there could have been."""
    counts = [number % 2**_COUNT_BITS for number in division]
    if min(counts, default=1) < 1:
        return None
    for plain in _ways_to_divide(counts, _MOST_ROUNDS):
        strided = (
            [*plain[:place], round._replace(stride=stride), *plain[place + 1 :]]
            for place, round in enumerate(plain)
            for stride in range(2, _LARGEST_STRIDE + 1)
        )
        for rounds in chain([plain], strided):
            if all(number >> _COUNT_BITS == _checksum(rounds) for number in division):
                return rounds
    return None


def every_shard(shape: Sequence[int], rounds: Sequence[Round]) -> list[list[Tensor]]:
    """For each shard in turn, the indices that it holds along each dimension."""
    every = [[torch.arange(size, device="cpu") for size in shape]]
    for round in rounds:
        dim = round.dim
        every = [
            [*shard[:dim], shard[dim][part], *shard[dim + 1 :]]
            for shard in every
            for part in round.parts(len(shard[dim]))
        ]
    return every


def _own_number(tensor: Any) -> int:
    """This rank's place among `every_shard`."""
    number, split = 0, split_of(tensor)
    for dim in split.mesh_dims if split else ():
        number = number * tensor.device_mesh.size(dim) + tensor.device_mesh.get_local_rank(dim)
    return number


def own_indices(tensor: Any) -> list[Tensor]:
    return every_shard(tensor.shape, _rounds(tensor))[_own_number(tensor)]


def parts(size: int, placement: Any, ranks: int) -> list[Tensor]:
    """For one Shard or _StridedShard: the indices along its dimension that each rank holds."""
    indices = torch.arange(size, device="cpu").view(*[1] * placement.dim, size)
    split, _ = placement._split_tensor(indices, ranks, with_padding=False, contiguous=False)
    return [part.flatten() for part in split]


@lru_cache(maxsize=1024)
def _longest_part(size: int, rounds: tuple[Round, ...]) -> int:
    for round in rounds:
        size = max(map(len, round.parts(size))) if round.stride > 1 else -(-size // round.ranks)
    return size


def largest_shard(tensor: Tensor) -> int:
    """The most elements that any rank holds."""
    return math.prod(
        _longest_part(size, tuple(round for round in _rounds(tensor) if round.dim == dim))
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
    if any(p.dim != 0 or hasattr(p, "split_factor") for p in placements):
        return _own_number(tensor) * largest_shard(tensor)
    first_row, rows = 0, tensor.shape[0]
    for dim in split.mesh_dims:
        share = -(-rows // split.mesh.size(dim))
        skipped = min(split.mesh.get_local_rank(dim) * share, rows)
        first_row, rows = first_row + skipped, min(share, rows - skipped)
    return first_row * math.prod(tensor.shape[1:])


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


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. For a DTensor it is a collective."""
    if is_sharded(tensor) and is_here(tensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return local(tensor)


def own_part(whole: Tensor, like: Any) -> Tensor:
    """What this rank would hold of a plain tensor, if that were sharded as `like` is."""
    if not is_here(like):
        return whole.new_empty(0)
    split = split_of(like)
    for mesh_dim in split.mesh_dims if split else ():
        mesh, placement = like.device_mesh, like.placements[mesh_dim]
        every = parts(whole.shape[placement.dim], placement, mesh.size(mesh_dim))
        own = every[mesh.get_local_rank(mesh_dim)].to(whole.device)
        whole = whole.index_select(placement.dim, own)
    return whole
