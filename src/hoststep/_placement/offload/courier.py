"""Queues a device's copies from a thread of its own, so that the host's update need not stop.

Queueing a bucket takes some thirty calls into torch, and a step queues each bucket three times.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch

from hoststep._placement.offload.worker import Worker


class Courier:
    """Jobs run in the order in which they are handed over."""

    def __init__(self, select_device: Callable[[], None] | None) -> None:
        """Without a device to select there is nothing to queue, and jobs run at once."""
        self._select_device, self._worker = select_device, Worker("hoststep-courier")
        self._jobs: deque[Future[None]] = deque()

    def hand_over(self, job: Callable[[], None]) -> Future[None] | None:
        if (select_device := self._select_device) is None:
            job()
            return None
        inference = torch.is_inference_mode_enabled()

        def run() -> None:
            select_device()
            with torch.inference_mode(inference):
                job()

        self._jobs.append(future := self._worker.submit(run))
        return future

    def settle(self) -> None:
        """Until every job has run. Raises the first error."""
        jobs = [self._jobs.popleft() for _ in range(len(self._jobs))]
        wait(jobs[-1:])
        for job in jobs:
            job.result()
