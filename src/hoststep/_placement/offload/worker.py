"""A thread of offload's own, which works while other threads go on feeding the device."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")


class Worker:
    """Runs jobs in order. Its thread starts with the first, and ends when this is dropped."""

    def __init__(self, name: str = "hoststep") -> None:
        self._name = name
        self._start()

    def _start(self) -> None:
        self._pool, self._process = ThreadPoolExecutor(1, self._name), os.getpid()

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._start()
        return self._pool.submit(job)
