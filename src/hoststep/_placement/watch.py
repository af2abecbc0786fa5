"""Notices, in a fraction of a microsecond a tensor, that something about it has changed."""

from collections.abc import Sequence

from torch import Tensor, UntypedStorage
from torch._C._dynamo.guards import TensorGuards


def storage_sizes(tensors: Sequence[Tensor]) -> list[int]:
    """An address alone proves nothing: a storage that has shrunk can lie where a larger one did."""
    return list(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))


class Watch:
    """Remembers tensors' class, dtype, device, layout, shape, strides and lazy flags.

    These are torch.compile's guards: reading the same from Python takes seven times as long.
    It keeps no tensor alive.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._length = len(tensors)
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def addresses_if_alike(self, tensors: Sequence[Tensor]) -> list[int] | None:
        if len(tensors) == self._length and self._guards.check(*tensors):
            return list(map(Tensor.data_ptr, tensors))
        return None
