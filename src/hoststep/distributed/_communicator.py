"""Puts a group's allreduces in order, whether they are synchronous or not."""

import os
import threading
import weakref
from datetime import timedelta
from functools import partial

import torch

from hoststep.distributed import _routes
from hoststep.distributed._channel import Channel
from hoststep.distributed._errors import Refused
from hoststep.distributed._work import PendingWork, Tensors
from hoststep.distributed._worker import Worker


class Communicator:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.RLock()  # A signal handler that calls in gets an error, not a hang.
        self._worker = Worker()
        _living.add(self)

    def all_reduce(self, tensors: Tensors, op: str, timeout: timedelta | None = None) -> None:
        """Runs on the calling thread, after whatever was started before."""
        channel = self._channel
        try:
            if self._worker.unfinished:
                self._worker.drain()
            with self._lock:
                channel.call_timeout = timeout
                if len(tensors) == 1:
                    _routes.all_reduce(channel, tensors[0], op)
                else:
                    _routes.all_reduce_coalesced(channel, tensors, op)
        except Refused:
            raise
        except BaseException:
            # Otherwise this rank's next call could be paired with the others' present one.
            channel.abandon()
            raise

    def start(self, tensors: Tensors, op: str, timeout: timedelta | None) -> PendingWork:
        work = PendingWork(tensors, on_interrupt=self._channel.abandon)
        job = partial(work.run, partial(self.all_reduce, tensors, op, timeout))
        if self._worker.is_calling():
            job()  # From a future's callback, which may wait for it, as PowerSGD's does.
            return work
        self._worker.submit(job)
        if torch._C._current_graph_task_id() != -1:
            # DDP waits in C++ when backward ends, deaf to Ctrl-C. So wait here just before.
            torch.autograd.Variable._execution_engine.queue_callback(work.block)  # type: ignore[arg-type]
        return work

    def abort(self) -> None:
        """Closes, and fails whatever has not finished."""
        self._channel.abandon()
        self.close()

    def release(self) -> None:
        """For a group that is garbage, or a process that is exiting: neither waits for peers."""
        if self._worker.unfinished:
            self._channel.abandon()
        self.close()

    def close(self) -> None:
        """Finishes the calls that were started."""
        self._worker.stop()
        with self._lock:
            self._channel.close("the group has been destroyed")

    def _disown(self) -> None:
        """In a forked child, which would otherwise take steps in its parent's name."""
        self._lock, self._worker = threading.RLock(), Worker()
        self._channel.close("a forked process cannot use its parent's group")


_living: weakref.WeakSet[Communicator] = weakref.WeakSet()


def _disown_all() -> None:
    for communicator in _living:
        communicator._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
