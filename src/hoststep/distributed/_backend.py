"""The process group: allreduce through shared memory, and everything else through gloo."""

import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hoststep.distributed import _fallback
from hoststep.distributed._connect import connect
from hoststep.distributed._forwarding import ForwardingGroup
from hoststep.distributed._work import FinishedWork, Tensors

NAME = "hoststep"
_OP_NAMES = {op: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_NO_TIME = timedelta(0)


def _require_cpu(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise ValueError(
            f"the {NAME} backend takes CPU tensors; give {tensor.device.type} tensors a group "
            "of their own, with torch.distributed.new_group(backend=...)"
        )


class HoststepGroup(ForwardingGroup):
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        super().__init__(gloo)
        self._gloo = gloo
        self.communicator = connect(self._gloo)
        if self.communicator is not None:
            weakref.finalize(self, self.communicator.release)

    def getBackendName(self) -> str:
        return NAME

    def allreduce(  # type: ignore[override]
        self,
        tensors: Tensors | torch.Tensor,
        opts: Any = None,
        timeout: timedelta | None = None,
        *,
        op: Any = None,
    ) -> dist.Work:
        """Takes options, or an operation and a timeout, as the method that it overrides does."""
        if isinstance(tensors, torch.Tensor):
            tensors = [tensors]
        if len(tensors) != 1:
            raise ValueError(f"allreduce takes one tensor from each rank, not {len(tensors)}")
        if not isinstance(opts, dist.AllreduceOptions):
            op, opts = op if opts is None else opts, dist.AllreduceOptions()
            opts.reduceOp = dist.ReduceOp.SUM if op is None else op
            if timeout is not None:
                opts.timeout = timeout
        _require_cpu(tensors[0])
        if self.communicator is None:
            return _fallback.all_reduce(self._gloo, tensors[0], opts)
        return self._through_shared_memory(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        opts = opts or dist.AllreduceCoalescedOptions()
        for tensor in tensors:
            _require_cpu(tensor)
        if self.communicator is None:
            return _fallback.all_reduce_coalesced(self._gloo, tensors, opts)
        return self._through_shared_memory(list(tensors), opts)

    def _through_shared_memory(self, tensors: Tensors, opts: Any) -> dist.Work:
        assert self.communicator is not None
        op, timeout = _OP_NAMES[opts.reduceOp.op], opts.timeout
        if timeout <= _NO_TIME:
            timeout = None
        if getattr(opts, "asyncOp", True):  # Older releases of torch do not say.
            return self.communicator.start(tensors, op, timeout)
        self.communicator.all_reduce(tensors, op, timeout)
        return FinishedWork(tensors)

    def shutdown(self) -> None:
        if self.communicator is not None:
            self.communicator.close()
        super().shutdown()

    def abort(self) -> None:
        if self.communicator is not None:
            self.communicator.abort()
        super().abort()
