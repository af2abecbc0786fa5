"""A file in shared memory that every rank of a group has mapped, and that has no name left."""

import mmap
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO

import torch

from hoststep._backends.cpu.collective import DIRECTORY

Agree = Callable[[Sequence[int]], list[int]]
"""A collective: the largest value that any rank gave, for each position."""


class SharingFailed(Exception):
    """Raised by all ranks together, when they may be on one host but cannot share memory."""


class Segment:
    """Each rank locks one byte of the file. The kernel drops a lock when its process ends."""

    def __init__(self, file: BinaryIO, rank: int, ranks: int, region_bytes: int) -> None:
        self._file = file
        # Touching a page that tmpfs cannot supply is a SIGBUS, so reserve them all now.
        os.posix_fallocate(file.fileno(), rank * region_bytes, region_bytes)
        os.ftruncate(file.fileno(), ranks * region_bytes)
        mapping = mmap.mmap(file.fileno(), ranks * region_bytes)
        with torch.inference_mode(False):
            self.memory = torch.frombuffer(mapping, dtype=torch.uint8)
        self._lock(os.F_TLOCK, rank)

    def _lock(self, command: int, rank: int) -> None:
        self._file.seek(rank)
        os.lockf(self._file.fileno(), command, 1)

    def has_left(self, peer: int) -> bool:
        try:
            self._lock(os.F_TEST, peer)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def close(self) -> None:
        self._file.close()
        del self.memory


def _open(path: str, flags: int = 0) -> BinaryIO:
    return open(os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW, 0o600), "r+b", buffering=0)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _together(agree: Agree, attempt: Callable[[], None]) -> None:
    """If any rank's attempt fails, all raise the same error."""
    try:
        attempt()
        number = 0
    except OSError as error:
        number = error.errno or 1
    (number,) = agree([number])
    if number:
        raise OSError(number, os.strerror(number))


def share(rank: int, ranks: int, region_bytes: int, agree: Agree) -> Segment | None:
    """A collective. None if some rank cannot see rank 0's file, as on another host."""
    token = agree([secrets.randbits(63) for _ in range(2)])
    path = os.path.join(DIRECTORY, "hoststep-{:016x}{:016x}".format(*token))
    files: list[BinaryIO] = []
    segments: list[Segment] = []

    def create() -> None:
        if rank == 0:
            files.append(on_failure.enter_context(_open(path, os.O_CREAT | os.O_EXCL)))

    def join() -> None:
        if rank != 0:
            with suppress(FileNotFoundError):
                files.append(on_failure.enter_context(_open(path)))

    def reserve() -> None:
        segments.append(Segment(files[0], rank, ranks, region_bytes))

    with ExitStack() as on_failure:
        try:
            try:
                _together(agree, create)
                _together(agree, join)
            finally:
                # Every rank tries, in case rank 0 was killed. The file is still empty.
                _remove(path)
            if agree([not files]) == [True]:
                return None
            _together(agree, reserve)
        except OSError as error:
            segments.clear()
            raise SharingFailed(
                f"{ranks} ranks could not get {ranks * region_bytes / 2**20:.1f} MiB in "
                f"{DIRECTORY} ({error.strerror}). In Docker, raise --shm-size"
            ) from None
        on_failure.pop_all()
    return segments[0]
