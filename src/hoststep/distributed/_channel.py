"""Exchanges through shared memory, and what happens when a peer is late, dead or disagrees."""

import hashlib
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version

from hoststep._backends.cpu import collective
from hoststep._backends.cpu.waiting import NAP_SECONDS
from hoststep._backends.memory import is_backed
from hoststep._formats import FLOAT_DTYPES
from hoststep._kernels.allreduce import allreduce_kernel
from hoststep._probe import native
from hoststep.distributed._errors import Refused
from hoststep.distributed._segment import Segment
from hoststep.distributed._staging import is_plain

# The shared failure word holds one of these and a rank.
_DEPARTED, _TIMED_OUT, _GAVE_UP = 1, 2, 3
_FAILURES = {
    _DEPARTED: "rank {} has exited or destroyed the group",
    _TIMED_OUT: "timed out waiting for rank {}",
    _GAVE_UP: "rank {} was interrupted, or failed, during an allreduce",
}
_DESCRIPTION_BYTES = 256


def require_in_place(tensor: torch.Tensor, address: int, size: int) -> None:
    """After a wait, in which another thread may have freed or moved a contiguous tensor."""
    if tensor.data_ptr() != address or not is_backed(tensor, address, size):
        raise dist.DistBackendError(
            "hoststep allreduce failed: the tensor's storage was freed or resized during the call"
        )


def _tag(kind: str) -> int:
    return int.from_bytes(hashlib.blake2b(kind.encode(), digest_size=7).digest(), "little")


class Channel:
    """Every public method but `abandon` and `close` is a collective. One thread at a time."""

    def __init__(
        self,
        segment: Segment,
        endpoint: collective.Endpoint,
        rank: int,
        ranks: int,
        group_timeout: Callable[[], timedelta],
    ) -> None:
        self.ranks = ranks
        self.call_timeout: timedelta | None = None
        self._segment = segment
        self._endpoint = endpoint
        self._begin = endpoint.begin
        probe = native.find()
        self._claim = (lambda tensor, item_size: 0) if isinstance(probe, str) else probe.claim
        self._rank = rank
        self._group_timeout = group_timeout
        self._closed_because = ""
        self._sum_plans: dict[tuple[torch.dtype, str], bytes] = {}
        self._gather_plan = endpoint.staging_plan(_tag("gather"), itemsize=1)

    def sum(self, tensor: torch.Tensor, op: str) -> bool:
        """The SUM or AVG of floats that lie in order. Does nothing, and says so, with any other.

        A small call's time is mostly this method's, so it calls as little Python as it can.
        """
        dtype = tensor.dtype
        plan = self._sum_plans.get((dtype, op)) or self._plan_sum(dtype, op)
        if plan is None:
            return False
        if not (address := self._claim(tensor, dtype.itemsize)):
            if not is_plain(tensor):
                return False
            increment_version(tensor)
            address = tensor.data_ptr()
        elements = tensor.numel()
        if status := self._begin(plan, address, elements):
            resume = partial(self._resume_sum, tensor, plan, address, elements)
            self._see_through(status, resume, f"{op} of {elements} {dtype}")
        return True

    def compare(self, description: str) -> None:
        """Raises Refused unless every rank gives the same description."""
        self._call(self._endpoint.staging_plan(_tag(description), itemsize=0), 0, 0, description)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Stacks every rank's tensor, which is contiguous and of the same shape and dtype."""
        rows = tensor.new_empty((self.ranks, *tensor.shape))
        row_bytes = rows.view(self.ranks, tensor.numel()).view(torch.uint8)
        address = tensor.data_ptr()
        for start in range(0, tensor.nbytes, collective.SLOT_BYTES):
            length = min(collective.SLOT_BYTES, tensor.nbytes - start)
            require_in_place(tensor, address, tensor.nbytes)
            self._call(self._gather_plan, address + start, length, "a gather")
            row_bytes[:, start : start + length] = self._endpoint.staged(length)
        return rows

    def abandon(self) -> None:
        """Fails the group on every rank, because this one can no longer keep in step."""
        if not self._closed_because:
            self._fail(_GAVE_UP, self._rank)

    def close(self, reason: str) -> None:
        if not self._closed_because:
            self._closed_because = reason
            self._endpoint.close()
            self._segment.close()

    def _plan_sum(self, dtype: torch.dtype, op: str) -> bytes | None:
        if dtype not in FLOAT_DTYPES or op not in ("SUM", "AVG"):
            return None
        kernel = allreduce_kernel(dtype, self.ranks, op == "AVG")
        plan = self._sum_plans[dtype, op] = self._endpoint.sum_plan(_tag(kernel.name), kernel)
        return plan

    def _resume_sum(self, tensor: torch.Tensor, plan: bytes, address: int, elements: int) -> int:
        require_in_place(tensor, address, elements * tensor.itemsize)
        return self._endpoint.resume(plan, address, elements)

    def _call(self, plan: bytes, address: int, elements: int, description: str) -> None:
        """For a staging plan, which has read all that it will before it waits."""
        status = self._begin(plan, address, elements)
        resume = partial(self._endpoint.resume, plan, address, elements)
        self._see_through(status, resume, description)

    def _see_through(self, status: int, resume: Callable[[], int], description: str) -> None:
        stalled_at, stalled_since = -1, 0.0
        while status in (collective.STALLED, collective.WOKEN) and not self._closed_because:
            if status == collective.STALLED:
                step = self._endpoint.counters()[self._rank]
                if step != stalled_at:
                    stalled_at, stalled_since = step, time.monotonic() - NAP_SECONDS
                self._check_peers(step, time.monotonic() - stalled_since)
            status = resume()
        if status == collective.DISAGREED:
            raise self._disagreement(description)
        if status != collective.DONE:
            raise self._unavailable()

    def _check_peers(self, step: int, waited: float) -> None:
        # In this order: a peer may take its last step and then leave, which is no fault.
        failed = self._endpoint.failure
        peers = [peer for peer in range(self.ranks) if peer != self._rank]
        departed = [peer for peer in peers if self._segment.has_left(peer)]
        late = [peer for peer, steps in enumerate(self._endpoint.counters()) if steps < step]
        if not late:
            return
        if lost := [peer for peer in late if peer in departed]:
            self._fail(_DEPARTED, lost[0])
        elif waited >= (self.call_timeout or self._group_timeout()).total_seconds():
            self._fail(_TIMED_OUT, late[0])
        elif not failed:
            return
        raise self._unavailable()

    def _fail(self, cause: int, rank: int) -> None:
        if not self._endpoint.failure:
            self._endpoint.failure = cause * self.ranks + rank

    def _unavailable(self) -> dist.DistBackendError:
        if self._closed_because:
            return dist.DistBackendError(f"hoststep allreduce: {self._closed_because}")
        cause, rank = divmod(self._endpoint.failure, self.ranks)
        if not cause:
            return dist.DistBackendError("hoststep allreduce was called during another one")
        return dist.DistBackendError(
            f"hoststep allreduce failed: {_FAILURES[cause].format(rank)}. "
            "The group cannot be used again; destroy it and make a new one"
        )

    def _disagreement(self, description: str) -> Refused:
        padded = description.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        rows = self.gather(torch.frombuffer(bytearray(padded), dtype=torch.uint8)).tolist()
        calls = (f"rank {rank} has {bytes(row).decode().strip()}" for rank, row in enumerate(rows))
        return Refused(f"the ranks disagree about an allreduce: {'; '.join(calls)}")
