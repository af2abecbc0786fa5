"""Sets a group up for shared memory, by collectives on its gloo backend."""

import os
import time
import warnings
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from hoststep._backends import requested_target
from hoststep._backends.cpu import collective, waiting
from hoststep._backends.cpu.targets import choose_target
from hoststep._kernels.allreduce import staging_kernel
from hoststep.distributed._channel import Channel
from hoststep.distributed._communicator import Communicator
from hoststep.distributed._segment import Agree, SharingFailed, share

# Longer than a sleeper takes to wake, or two ranks would keep putting each other to sleep.
_SPIN_SECONDS = 200e-6
# With more ranks than cores, the awaited rank may need the core that spins.
_CROWDED_SPIN_SECONDS = 2e-6


def _largest(gloo: dist.ProcessGroupGloo, values: Sequence[int]) -> list[int]:
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
    work = gloo.allreduce(tensor, dist.ReduceOp.MAX)  # type: ignore[attr-defined]
    pause = 1e-4
    while not work.is_completed():  # gloo's own wait is deaf to Ctrl-C.
        time.sleep(pause)
        pause = min(1.5 * pause, waiting.NAP_SECONDS)
    work.wait()
    return tensor.tolist()


def _cores_of_group(agree: Agree) -> int:
    mine = os.sched_getaffinity(0)
    (highest,) = agree([max(mine)])
    return sum(agree([core in mine for core in range(highest + 1)]))


def _open_channel(gloo: dist.ProcessGroupGloo) -> Channel | None:
    rank, ranks, agree = gloo.rank(), gloo.size(), partial(_largest, gloo)
    target = choose_target(requested_target())
    if agree([not waiting.can_wait(target)]) == [True]:
        raise SharingFailed("shared memory needs Linux on x86-64 or ARM64")
    segment = share(rank, ranks, collective.REGION_BYTES, agree)
    if segment is None:
        return None
    if ranks > collective.MOST_RANKS:
        segment.close()
        raise SharingFailed(f"shared memory serves at most {collective.MOST_RANKS} ranks")
    spin = _SPIN_SECONDS if ranks <= _cores_of_group(agree) else _CROWDED_SPIN_SECONDS
    staging = staging_kernel(streaming=not target.shares_through_cache)
    endpoint = collective.Endpoint(segment.memory, rank, target, staging, spin)
    return Channel(segment, endpoint, rank, ranks, lambda: gloo.options._timeout)


def connect(gloo: dist.ProcessGroupGloo) -> Communicator | None:
    """A collective. All ranks get a communicator, or none does."""
    if gloo.size() == 1:
        return None
    try:
        channel = _open_channel(gloo)
    except SharingFailed as reason:
        warnings.warn(f"hoststep's allreduce falls back to gloo: {reason}", RuntimeWarning, 2)
        return None
    return None if channel is None else Communicator(channel)
