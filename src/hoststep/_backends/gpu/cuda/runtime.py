"""One CUDA device's context, streams and copies."""

import ctypes
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from hoststep._backends.gpu.cuda import system
from hoststep._backends.gpu.cuda.driver import (
    CAPABILITY_ATTRIBUTES,
    EVENT_DISABLE_TIMING,
    JIT_ERROR_LOG_OPTIONS,
    CudaError,
    Driver,
)
from hoststep._backends.gpu.cuda.ptx import ptx
from hoststep._backends.gpu.layout import GROUP, WORD, Variant

STAGING_BYTES = 2**18


class _Staging(NamedTuple):
    """Pinned memory, from which a copy to the device need not wait."""

    address: int
    event: int
    """Recorded after the last work that was queued while this one was being filled."""


class CudaRuntime:
    """Nothing here is ever freed: there is one for each device, for as long as the process runs."""

    def __init__(self, ordinal: int) -> None:
        self._driver = driver = Driver()
        self._ordinal, self._process = ordinal, os.getpid()
        device = driver.number("cuDeviceGet", ordinal)
        self.capability = tuple(
            driver.number("cuDeviceGetAttribute", each, device) for each in CAPABILITY_ATTRIBUTES
        )
        self.name = "{} (cuda:{}, sm_{}{})".format(
            driver.name_of(device), ordinal, *self.capability
        )
        self.driver_version = driver.number("cuDriverGetVersion")
        self._context = driver.handle("cuDevicePrimaryCtxRetain", device)  # The one torch uses.
        self._stream = 0
        self._stagings: deque[_Staging] = deque()
        """The oldest first. The last is being filled."""
        self._filled = 0
        self._arguments = (ctypes.c_uint64 * 3)()
        first = ctypes.addressof(self._arguments)
        self._pointers = (ctypes.c_void_p * 3)(*range(first, first + 3 * WORD, WORD))

    @contextmanager
    def current_stream(self) -> Iterator[int]:
        if os.getpid() != self._process:
            raise RuntimeError(
                "CUDA cannot be used in a process that was forked after it started. "
                "Start processes with the 'spawn' method"
            )
        driver, stream = self._driver, system.current_stream(self._ordinal)
        # A new thread, such as autograd's, has no context, and any thread may have another GPU's.
        is_foreign = driver.handle("cuCtxGetCurrent") != self._context
        if is_foreign:
            driver.cuCtxPushCurrent_v2(self._context)
        try:
            self._enter(stream)
            try:
                yield stream
            finally:
                driver.cuEventRecord(self._stagings[-1].event, stream)
        finally:
            if is_foreign:
                driver.handle("cuCtxPopCurrent_v2")

    def _enter(self, stream: int) -> None:
        if self._driver.is_capturing(stream):
            raise RuntimeError(
                "a hoststep step cannot be captured in a CUDA graph: its step counts and "
                "hyperparameters are worked out on the host, and a replay would repeat them. "
                "Capture the forward and backward passes, and call step() outside the graph"
            )
        if not self._stagings:
            self._stagings.append(self._new_staging())
        elif stream != self._stream:
            self._driver.cuStreamWaitEvent(stream, self._stagings[-1].event, 0)
        self._stream = stream

    def _new_staging(self) -> _Staging:
        address = self._driver.handle("cuMemHostAlloc", STAGING_BYTES, 0)
        return _Staging(address, self._driver.handle("cuEventCreate", EVENT_DISABLE_TIMING))

    def _next_staging(self) -> None:
        """Fills the oldest again if the device has read all of it. It never waits for that."""
        self._driver.cuEventRecord(self._stagings[-1].event, self._stream)
        if self._driver.has_happened(self._stagings[0].event):
            self._stagings.rotate(-1)
        else:
            self._stagings.append(self._new_staging())
        self._filled = 0

    def load(self, variant: Variant) -> dict[str, int]:
        driver, log = self._driver, ctypes.create_string_buffer(4096)
        options = (ctypes.c_int * 2)(*JIT_ERROR_LOG_OPTIONS)
        values = (ctypes.c_void_p * 2)(ctypes.addressof(log), len(log))
        text = ctypes.create_string_buffer(ptx(variant).encode())
        try:
            module = driver.handle("cuModuleLoadDataEx", text, len(options), options, values)
        except CudaError as error:
            reason = f"{error}\n{log.value.decode(errors='replace')}".strip()
            message = f"{self.name} could not load {variant.kernel}: {reason}"
            raise CudaError(message, error.code) from None
        return {
            name: driver.handle("cuModuleGetFunction", module, name.encode())
            for name in variant.entries
        }

    def allocate(self, size: int) -> Tensor:
        return system.allocate(self._ordinal, size)

    def send(self, memory: Tensor, offset: int, source: int, size: int) -> None:
        for done in range(0, size, STAGING_BYTES):
            part = min(size - done, STAGING_BYTES)
            if self._filled + part > STAGING_BYTES:
                self._next_staging()
            staged = self._stagings[-1].address + self._filled
            self._filled += part
            ctypes.memmove(staged, source + done, part)
            destination = memory.data_ptr() + offset + done
            self._driver.cuMemcpyHtoDAsync_v2(destination, staged, part, self._stream)

    def run(self, entry: int, groups: int, arguments: tuple[int, int, int]) -> None:
        self._arguments[:] = list(arguments)  # The driver copies them before it returns.
        grid, block = (groups, 1, 1), (GROUP, 1, 1)
        self._driver.cuLaunchKernel(entry, *grid, *block, 0, self._stream, self._pointers, None)

    def fetch(self, memory: Tensor) -> Tensor:
        copy = torch.empty(len(memory), dtype=torch.uint8, device="cpu")
        source, size = memory.data_ptr(), len(memory)
        self._driver.cuMemcpyDtoHAsync_v2(copy.data_ptr(), source, size, self._stream)
        self._driver.cuStreamSynchronize(self._stream)
        return copy
