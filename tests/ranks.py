"""Real processes that run the functions that tests send them, as the ranks of one job."""

import multiprocessing
import os
import signal
import sys
import traceback
from multiprocessing.connection import wait

import pytest
import torch

from tests.tools import LOOPBACK

# Ranks are forked from one process that has done the slow imports.
_context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
_context.set_forkserver_preload(
    [
        *("pytest", "hypothesis", "hoststep", "hoststep.distributed", "torch._dynamo"),
        *("torch.distributed.checkpoint", "torch.distributed.fsdp"),
    ]
)


def _serve(pipe, rank, size):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(LOOPBACK)
    os.environ.pop("HOSTSTEP_NUM_THREADS", None)
    torch.set_num_threads(1)
    if hasattr(os, "register_at_fork"):  # Or a child of the rank would hide its death.
        os.register_at_fork(after_in_child=pipe.close)
    last = False
    while not last:
        function, arguments, last = pipe.recv()
        try:
            pipe.send((None, function(rank, size, *arguments)))
        except BaseException:  # pytest's and the checkpoint library's failures are not Exceptions.
            pipe.send((f"rank {rank} of {size}:\n{traceback.format_exc(limit=30)}", None))


class World:
    def __init__(self, size):
        self._processes = {}
        for rank in range(size):
            ours, theirs = _context.Pipe()
            self._processes[ours] = _context.Process(target=_serve, args=(theirs, rank, size))
            self._processes[ours].start()
            theirs.close()

    def run(self, function, *arguments, seconds=120, last=False):
        """Each rank's `function(rank, size, *arguments)`. It fails as soon as one of them does.

        With `last`, each process ends when its function has, and may die before that.
        """
        results = {}
        try:
            for pipe in self._processes:
                pipe.send((function, arguments, last))
            while running := self._processes.keys() - results.keys():
                finished = wait(running, seconds)
                assert finished, "the ranks hang"
                for pipe in finished:
                    try:
                        failure, results[pipe] = pipe.recv()
                    except (EOFError, ConnectionResetError):
                        failure, results[pipe] = None if last else "a rank has died", None
                    if failure:
                        pytest.fail(failure, pytrace=False)
        except BaseException:
            self.close()  # The others may be waiting in a collective.
            raise
        return [results[pipe] for pipe in self._processes]

    def close(self, seconds=0):
        """Gives the exit codes."""
        for process in self._processes.values():
            process.join(seconds)
            process.kill()
            process.join()
        return [process.exitcode for process in self._processes.values()]


def run_to_the_end(size, function, *arguments, seconds=120, killed=()):
    """In new processes. All must exit cleanly, but for those that are meant to be `killed`."""
    world = World(size)
    results = world.run(function, *arguments, seconds=seconds, last=True)
    assert world.close(seconds) == [-signal.SIGKILL if r in killed else 0 for r in range(size)]
    return results
