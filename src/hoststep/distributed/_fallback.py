"""Allreduce through gloo, for a group that has no shared memory."""

from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from hoststep.distributed._checks import why_unwritable
from hoststep.distributed._staging import is_plain, plain_copy, write_back
from hoststep.distributed._work import PendingWork, Tensors

_UNUSED_TAG = 2**30


def _hang_up(gloo: Any) -> None:
    """gloo has no abort, but it closes its connections when a receive times out."""
    if gloo.size() == 1:
        return
    peer, nothing = (gloo.rank() + 1) % gloo.size(), torch.empty(1, device="cpu")
    for device in range(len(gloo.options._devices)):  # The tag chooses among them.
        with suppress(RuntimeError):
            gloo.recv([nothing], peer, _UNUSED_TAG + device).wait(timedelta(milliseconds=1))


def require_usable(gloo: dist.ProcessGroupGloo | None, tensors: Tensors) -> None:
    """A refusal fails the group, or the others would wait and then sum this rank's next call."""
    for tensor in tensors:
        if reason := why_unwritable(tensor):
            if gloo is not None:
                _hang_up(gloo)
            raise dist.DistBackendError(f"hoststep allreduce failed: {reason}")


def needs_staging(tensor: torch.Tensor) -> bool:
    """gloo takes every strided tensor for a plain one."""
    return tensor.layout is torch.strided and not is_plain(tensor)


def all_reduce(gloo: Any, tensor: torch.Tensor, opts: dist.AllreduceOptions) -> dist.Work:
    require_usable(gloo, [tensor])
    if not needs_staging(tensor):
        return cast(dist.Work, gloo.allreduce([tensor], opts))
    staged, work = plain_copy(tensor), PendingWork([tensor])

    def finish(future: torch.futures.Future[Tensors]) -> None:
        work.run(lambda: write_back(tensor, future.value()[0]))

    gloo.allreduce([staged], opts).get_future().add_done_callback(finish)
    return work


def all_reduce_coalesced(gloo: Any, tensors: Tensors, opts: Any) -> dist.Work:
    require_usable(gloo, tensors)
    return cast(dist.Work, gloo.allreduce_coalesced(tensors, opts))
