"""The allreduce that goes round torch.distributed's dispatch."""

import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import distributed_c10d

from hoststep.distributed._backend import HoststepGroup
from hoststep.distributed._communicator import Communicator
from hoststep.distributed._connect import connect
from hoststep.distributed._fallback import needs_staging, require_usable
from hoststep.distributed._staging import plain_copy, writing_to

_communicators: dict[int, Communicator | None] = {}  # By the id of a living group.


def all_reduce(tensor: Tensor, group: dist.ProcessGroup | None = None) -> None:
    """Replaces `tensor` with its sum over the ranks of `group`, with the least overhead.

    The group's backend may be "hoststep" or "gloo". On a gloo group the first call sets up
    shared memory, and every rank must use this function for the same calls. Other backends,
    other devices and groups that span hosts go to `torch.distributed.all_reduce`.

    Args:
        tensor: Summed in place. Every rank passes the same dtype and number of elements.
        group: The default group if None.

    Raises:
        torch.distributed.DistBackendError: The ranks disagree, one is dead or too late, or a
            tensor's storage has been freed.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"all_reduce takes a tensor, not {type(tensor).__name__}")
    if tensor.is_cpu and not is_dynamo_compiling():
        # dist.group.WORLD reads this through one more property.
        chosen = distributed_c10d._world.default_pg if group is None else group
        communicator = _communicators.get(id(chosen)) or _look_up(chosen)
        if communicator is not None:
            communicator.all_reduce([tensor], "SUM")
            return
        staging = False
        if isinstance(chosen, dist.ProcessGroup):
            require_usable(_gloo_of(chosen), [tensor])
            staging = needs_staging(tensor)
    else:
        staging = tensor.layout is torch.strided and not tensor.is_contiguous()
    if staging:
        staged = plain_copy(tensor)
        dist.all_reduce(staged, group=group)
        with writing_to(tensor):
            tensor.copy_(staged)
    else:
        dist.all_reduce(tensor, group=group)


def _look_up(group: object) -> Communicator | None:
    if not isinstance(group, dist.ProcessGroup):
        return None  # There is no group, or this rank is not in it. torch says which.
    if id(group) not in _communicators:
        _communicators[id(group)] = _communicator_for(group)
        weakref.finalize(group, _communicators.pop, id(group))
    return _communicators[id(group)]


def _gloo_of(group: dist.ProcessGroup) -> dist.ProcessGroupGloo | None:
    cpu = torch.device("cpu")
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    return backend if isinstance(backend, dist.ProcessGroupGloo) else None


def _communicator_for(group: dist.ProcessGroup) -> Communicator | None:
    if isinstance(group, HoststepGroup):
        return group.communicator
    gloo = _gloo_of(group)
    communicator = None if gloo is None else connect(gloo)
    if communicator is not None:
        weakref.finalize(group, communicator.release)
    return communicator
