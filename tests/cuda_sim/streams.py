"""Streams, whose work runs in order and only when something waits for it."""

from collections import deque
from typing import NamedTuple


class Stream:
    def __init__(self, device):
        self.device, self.capturing = device, False
        self._queue = deque()
        self.finished = self._queued = 0

    def push(self, work):
        self._queue.append(work)
        self._queued += 1

    def mark(self):
        return Mark(self, self._queued)

    def run(self, until=None):
        while self.finished < (self._queued if until is None else until):
            work = self._queue.popleft()
            self.finished += 1
            work()


class Mark(NamedTuple):
    """A place in a stream: what an event holds once it is recorded."""

    stream: Stream
    position: int

    def reached(self):
        return self.stream.finished >= self.position

    def reach(self):
        self.stream.run(self.position)
