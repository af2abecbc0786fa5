"""Offload's own threads, which work while the caller goes on feeding the device."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

_Result = TypeVar("_Result")


def _run_unguarded(job: Callable[[], _Result]) -> _Result:
    with torch.DisableTorchFunctionSubclass():  # A step in backward hides weights from others.
        return job()


class JobThread:
    """Runs jobs in order. It starts with the first job, and ends when it is dropped."""

    def __init__(self, name: str) -> None:
        self._name, self._process = name, -1

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._pool, self._process = ThreadPoolExecutor(1, self._name), os.getpid()
        return self._pool.submit(_run_unguarded, job)

    def join(self) -> None:
        """Waits until every job has run."""
        if self._process == os.getpid():
            self.submit(int).result()


class CopyThread:
    """Queues a device's copies, at some thirty calls into torch a bucket, beside the update."""

    def __init__(self, select_device: Callable[[], None] | None) -> None:
        """Without a device to select there is nothing to queue, and jobs run at once."""
        self._select_device, self._thread = select_device, JobThread("hoststep-copy")
        self._jobs: deque[Future[None]] = deque()

    def submit(self, job: Callable[[], None]) -> Future[None] | None:
        if (select_device := self._select_device) is None:
            job()
            return None
        inference = torch.is_inference_mode_enabled()

        def run() -> None:
            select_device()
            with torch.inference_mode(inference):
                job()

        self._jobs.append(future := self._thread.submit(run))
        return future

    def join(self) -> None:
        """Waits until every job has run, and raises the first error."""
        jobs = [self._jobs.popleft() for _ in range(len(self._jobs))]
        wait(jobs[-1:])
        for job in jobs:
            job.result()
