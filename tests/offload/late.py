"""A stand-in for `device.Device` whose streams run their work as late as the rules allow."""

import contextlib
import inspect
import random
import threading
from collections import deque
from functools import partial
from pathlib import Path

import torch

from hoststep._placement.offload import device as devices
from hoststep._placement.offload.threads import CopyThread


class Stream:
    def __init__(self):
        self.queue, self.given, self.done = deque(), 0, 0

    def push(self, item):
        self.queue.append(item)
        self.given += 1

    def can_advance(self):
        return bool(self.queue) and (not isinstance(self.queue[0], Event) or self.queue[0].query())

    def advance(self):
        item = self.queue.popleft()
        if isinstance(item, Event):
            item.force()
        else:
            with torch.no_grad():
                item()
        self.done += 1


class Event:
    def __init__(self, machine, stream):
        self._machine, self._stream, self._position = machine, stream, stream.given

    def query(self):
        return self._stream.done >= self._position

    def force(self):
        with self._machine.lock, self._machine.running_work():
            while not self.query():
                self._stream.advance()

    def synchronize(self):
        if self._machine.keeps_wait():
            self.force()


def _read_then_land(download):
    """A copy reads the device's tensors some time before its bytes are on the host."""
    parts, *targets = download.args
    in_flight = [target._replace(tensor=target.tensor.clone()) for target in targets]

    def land():
        for target, source in zip(targets, in_flight, strict=True):
            target.tensor.copy_(source.tensor)

    return [partial(download.func, parts, *in_flight, **download.keywords), land]


class Machine:
    """Work runs when something waits for it, and besides that as `schedule` says.

    "late" adds nothing, "at once" everything, names of streams all that those streams can
    do, and a number seeds random progress. The wait at the place `dropped`, or at that line,
    does nothing.
    """

    pins, torch_device = True, torch.device("cpu")

    def __init__(self, schedule, dropped=None):
        self._compute, self.download, self.upload = Stream(), Stream(), Stream()
        self.checksums = Stream()
        self._schedule, self._dropped, self._random = schedule, dropped, random.Random(schedule)
        self.copy_thread = CopyThread(None)
        self.waits, self.lock = set(), threading.RLock()

    def running_work(self):
        return contextlib.nullcontext()

    def keeps_wait(self):
        """A wait's place is the line that makes it, and the line that called there."""
        frame = inspect.currentframe().f_back.f_back
        place = tuple(
            f"{Path(f.f_code.co_filename).name}:{f.f_lineno}" for f in (frame, frame.f_back)
        )
        self.waits.add(place)
        return self._dropped not in (place, place[0])

    def _progress(self):
        streams = {"compute": self._compute, "download": self.download, "upload": self.upload}
        for name, stream in [*streams.items(), ("checksums", self.checksums)]:
            while stream.can_advance() and (
                self._random.random() < 0.4
                if isinstance(self._schedule, int)
                else self._schedule == "at once" or name in self._schedule
            ):
                stream.advance()

    def current_stream(self):
        return self._compute

    def is_capturing(self):
        return False

    def submit(self, stream, work, touched=()):
        in_two = stream is self.download and self._schedule != "at once"
        for item in _read_then_land(work) if in_two else [work]:
            stream.push(item)
        self._progress()

    def _wait_in(self, stream, event, kept):
        if kept:
            stream.push(event)
        self._progress()

    def wait_stream(self, later, earlier):
        self._wait_in(later, Event(self, earlier), self.keeps_wait())

    def wait_event(self, stream, until):
        self._wait_in(stream, until, self.keeps_wait())

    def select(self):
        pass

    def record_event(self, stream):
        return Event(self, stream)

    def begin_a_download(self):
        """Lets the next one read its tensors, and not yet land."""
        while self.download.queue and isinstance(self.download.queue[0], Event):
            self.download.advance()
        if self.download.queue:
            self.download.advance()

    def finish(self):
        for stream in (self._compute, self.download, self.upload, self.checksums):
            Event(self, stream).force()


def rounded_up(size):
    """What torch's pinned allocator sets aside for `size` bytes."""
    return torch.zeros(1 << (size - 1).bit_length(), dtype=torch.uint8)[:size]


def install(monkeypatch, machine):
    monkeypatch.setattr(devices, "Device", lambda _: machine)
    monkeypatch.setattr(devices, "pinned_bytes", rounded_up)
    return machine
