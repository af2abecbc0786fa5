"""The calls of CUDA's driver API, under their names in libcuda."""

import ctypes
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from ctypes import c_char_p, c_int, c_uint, c_uint64
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from tests.cuda_sim import syntax
from tests.cuda_sim.errors import Fault, Unsupported
from tests.cuda_sim.kernel import Kernel
from tests.cuda_sim.library import Library, RefusedError, Status, require
from tests.cuda_sim.memory import Region
from tests.cuda_sim.streams import Stream
from tests.cuda_sim.tensors import GARBAGE, PINNED, Tensors

MOST_THREADS, MOST_SHARED_BYTES, MOST_PARAMETER_BYTES = 1024, 48 * 1024, 4096
LARGEST_BLOCK, LARGEST_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
STAGED_BYTES = 64 * 1024
"""A copy from pageable memory that is larger than this may make the host wait."""
_FIRST_PTX_OF_TARGET = {75: (6, 3), 80: (7, 0), 86: (7, 1), 89: (7, 8), 90: (7, 8), 120: (8, 7)}
_NAMES = {0: ctypes.create_string_buffer(b"CUDA_SUCCESS")} | {
    status: ctypes.create_string_buffer(f"CUDA_ERROR_{status.name}".encode()) for status in Status
}
_ERROR_LOG, _ERROR_LOG_SIZE = 5, 6
_handles = count(0x5EED_0000_0000, 16)


@dataclass
class Counts:
    launches: int = 0
    launched: Counter = field(default_factory=Counter)
    """The same, by the entry's name."""
    modules: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    waits: int = 0
    """The times that the host stopped for a device."""
    instructions: int = 0
    """Summed over threads. This, `loads` and `stores` grow only when a kernel runs."""
    loads: Counter = field(default_factory=Counter)
    """From global memory, by their width in bytes."""
    stores: Counter = field(default_factory=Counter)
    calls: Counter = field(default_factory=Counter)
    seconds: float = 0.0
    """The processor time of the stand-in itself, for a caller to take off its own."""


class _Context(NamedTuple):
    device: int


class _Module(NamedTuple):
    device: int
    kernels: dict


class _Function(NamedTuple):
    module: int
    kernel: Kernel


@dataclass
class _Event:
    device: int
    mark: object = None


@cache
def _compile(text):
    module = syntax.parse(text)
    return module, {entry.name: Kernel(entry) for entry in module.entries}


def _newest_ptx(version):
    """CUDA 11.0 reads PTX 7.0, 12.4 reads 8.4, and so on. 12.6 added none."""
    major, minor = version // 1000, version % 1000 // 10
    return major - 4, minor - (major == 12 and minor >= 6)


def _put(address, value, type=c_uint64):
    require(address)
    type.from_address(address).value = value


class _PerThread(threading.local):
    def __init__(self):
        self.contexts = []
        self.streams = {}


class Driver:
    def __init__(self, devices=1, capability=(8, 0), version=12040, multiprocessors=2, eager=False):
        self.devices, self.capability, self.version = devices, capability, version
        self.multiprocessors = multiprocessors
        self.eager = eager
        """Whether queued work runs at once, as on an idle GPU behind a slow host."""
        self.failures = {}
        """The status that a call returns, by its name, in place of doing its work."""
        self.edit_ptx = str
        """Applied to a module's text as it is loaded: a way to make a GPU that computes wrongly."""
        self.library, self.counts, self.lock = Library(self), Counts(), threading.RLock()
        self.loaded = []
        """The text of every module."""
        self._thread, self.tensors = _PerThread(), Tensors(self)
        self._objects, self._allocations = {}, {}
        self._contexts = [self._handle(_Context(device)) for device in range(devices)]
        self._default_streams = [Stream(device) for device in range(devices)]
        self._started = False

    # What stands for torch.cuda.

    def __enter__(self):
        self._exits = ExitStack()
        self._exits.enter_context(self.tensors.watching())
        return self

    def __exit__(self, error, *_):
        self._exits.close()
        if not error:
            self.synchronize()

    def place(self, tensor, where):
        """Says that the tensor's storage is on one device, or HOST or PINNED. Results follow it."""
        return self.tensors.place(tensor, where)

    def place_of(self, tensor):
        return self.tensors.place_of(tensor)

    def allocate(self, device, size):
        """Bytes that belong to the device's current stream, as `torch.empty` gives them."""
        return self.tensors.allocate(device, size)

    def pinned(self, size):
        return self.place(torch.empty(size, dtype=torch.uint8), PINNED)

    def current_stream(self, device=0):
        """As `torch.cuda.current_stream(device).cuda_stream`: 0 for the default stream."""
        return self._thread.streams.get(device, 0)

    def stream_of(self, device):
        return self.queue_of(self.current_stream(device), device)

    def queue_of(self, handle, device):
        return self._objects[handle] if handle else self._default_streams[device]

    def new_stream(self, device=0):
        """Like torch's, it does not wait for the default stream."""
        return self._handle(Stream(device))

    @contextmanager
    def stream(self, handle, device=0):
        before = self._thread.streams
        self._thread.streams = before | {self.queue_of(handle, device).device: handle}
        try:
            yield
        finally:
            self._thread.streams = before

    @contextmanager
    def capturing(self, device=0):
        """As inside `torch.cuda.graph`, as far as `cuStreamIsCapturing` tells."""
        with self.stream(self.new_stream(device)):
            self.stream_of(device).capturing = True
            yield

    def wait_stream(self, waiting, other, device=0):
        """As `waiting.wait_stream(other)`, for handles."""
        self.queue_of(waiting, device).push(self.queue_of(other, device).mark().reach)

    def synchronize(self, device=None):
        """Runs all queued work, that of the newest stream first. It is not counted as a wait."""
        with self.lock:
            for stream in reversed([*self._default_streams, *self._objects.values()]):
                if isinstance(stream, Stream) and device in (None, stream.device):
                    stream.run()

    def reset_counts(self):
        self.synchronize()
        self.counts = Counts()

    @contextmanager
    def own_time(self):
        """Calls may nest: the outermost sets the total."""
        start = time.thread_time() - self.counts.seconds
        try:
            yield
        finally:
            self.counts.seconds = time.thread_time() - start

    # The library.

    def call(self, method, *arguments):
        name = method.__name__
        with self.own_time(), self.lock:
            self.counts.calls[name] += 1
            needs_no_start = name in ("cuInit", "cuDriverGetVersion", "cuGetErrorName")
            require(self._started or needs_no_start, Status.NOT_INITIALIZED)
            require(name not in self.failures, self.failures.get(name))
            method(*arguments)
            if self.eager:
                self.synchronize()

    def _handle(self, thing):
        self._objects[handle := next(_handles)] = thing
        return handle

    def _find(self, handle, kind, status=Status.INVALID_HANDLE):
        require(isinstance(self._objects.get(handle), kind), status)
        return self._objects[handle]

    def _device(self):
        """Of this thread's current context."""
        require(self._thread.contexts, Status.INVALID_CONTEXT)
        return self._objects[self._thread.contexts[-1]].device

    def _stream(self, handle):
        stream = self._find(handle, Stream) if handle else self._default_streams[self._device()]
        require(stream.device == self._device(), Status.INVALID_HANDLE)
        return stream

    def _check_device(self, device):
        require(0 <= device < self.devices, Status.INVALID_DEVICE)

    def cuInit(self, flags: c_uint):
        require(flags == 0)
        self._started = True

    def cuDriverGetVersion(self, result):
        _put(result, self.version, c_int)

    def cuGetErrorName(self, status: c_int, result):
        require(status in _NAMES)
        _put(result, ctypes.addressof(_NAMES[status]))

    cuGetErrorString = cuGetErrorName

    def cuDeviceGetCount(self, result):
        _put(result, self.devices, c_int)

    def cuDeviceGet(self, result, ordinal: c_int):
        self._check_device(ordinal)
        _put(result, ordinal, c_int)

    def cuDeviceGetName(self, result, length: c_int, device: c_int):
        self._check_device(device)
        _put(result, b"Simulated GPU"[: length - 1], ctypes.c_char * length)

    def cuDeviceGetAttribute(self, result, attribute: c_int, device: c_int):
        self._check_device(device)
        known = dict(enumerate((MOST_THREADS, *LARGEST_BLOCK, *LARGEST_GRID, MOST_SHARED_BYTES), 1))
        known |= {10: 32, 16: self.multiprocessors, 75: self.capability[0], 76: self.capability[1]}
        if attribute not in known:
            raise Unsupported(f"device attribute {attribute}")
        _put(result, known[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, result, device: c_int):
        self._check_device(device)
        _put(result, self._contexts[device])

    def cuCtxGetCurrent(self, result):
        _put(result, self._thread.contexts[-1] if self._thread.contexts else 0)

    def cuCtxGetDevice(self, result):
        _put(result, self._device(), c_int)

    def cuCtxSetCurrent(self, context):
        require(context in (0, *self._contexts), Status.INVALID_CONTEXT)
        self._thread.contexts[-1:] = [context] if context else []

    def cuCtxPushCurrent_v2(self, context):
        require(context in self._contexts, Status.INVALID_CONTEXT)
        self._thread.contexts.append(context)

    def cuCtxPopCurrent_v2(self, result):
        self._device()
        context = self._thread.contexts.pop()
        if result:
            _put(result, context)

    def cuCtxSynchronize(self):
        self.counts.waits += 1
        self.synchronize(self._device())

    def cuModuleLoadData(self, result, image: c_char_p):
        device = self._device()
        require(image.isascii(), Status.INVALID_PTX)
        module, kernels = _compile(self.edit_ptx(image.decode()))
        require(module.version <= _newest_ptx(self.version), Status.UNSUPPORTED_PTX_VERSION)
        require(module.version >= _FIRST_PTX_OF_TARGET[module.target], Status.INVALID_PTX)
        require(divmod(module.target, 10) <= self.capability, Status.INVALID_PTX)
        for kernel in kernels.values():
            require(kernel.bytes_of("shared") <= MOST_SHARED_BYTES, Status.INVALID_PTX)
            require(kernel.bytes_of("param") <= MOST_PARAMETER_BYTES, Status.INVALID_PTX)
        self.loaded.append(image.decode())
        self.counts.modules += 1
        _put(result, self._handle(_Module(device, kernels)))

    def cuModuleLoadDataEx(self, result, image: c_char_p, options: c_uint, names, values):
        require(not options or (names and values))
        given = (c_int * options).from_address(names), (c_uint64 * options).from_address(values)
        given = dict(zip(*given, strict=True))
        try:
            self.cuModuleLoadData(result, image)
        except RefusedError as refusal:
            if room := given.get(_ERROR_LOG_SIZE):
                log = f"ptxas fatal : {refusal.args[0].name}".encode()
                _put(given[_ERROR_LOG], log[: room - 1], ctypes.c_char * room)
            raise

    def cuModuleUnload(self, module):
        self.counts.waits += 1
        self.synchronize(self._find(module, _Module).device)
        del self._objects[module]

    def cuModuleGetFunction(self, result, module, name: c_char_p):
        device, kernels = self._find(module, _Module)
        require(device == self._device(), Status.INVALID_HANDLE)
        require(name.decode() in kernels, Status.NOT_FOUND)
        _put(result, self._handle(_Function(module, kernels[name.decode()])))

    def cuLaunchKernel(
        self,
        function,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream,
        parameters,
        extra,
    ):
        device, grid, block = self._device(), (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
        module, kernel = self._find(function, _Function)
        require(self._find(module, _Module).device == device, Status.INVALID_HANDLE)
        limits = zip(grid + block, LARGEST_GRID + LARGEST_BLOCK, strict=True)
        require(all(0 < size <= most for size, most in limits))
        require(prod(block) <= min(MOST_THREADS, prod(kernel.bounds.get("maxntid", block))))
        require(block == (*kernel.bounds.get("reqntid", block), 1, 1)[:3])
        require(kernel.bytes_of("shared") + shared_bytes <= MOST_SHARED_BYTES)
        require(not extra and (parameters or not kernel.variables["param"]))
        arguments = [
            ctypes.string_at(c_uint64.from_address(parameters + 8 * index).value, variable.size)
            for index, variable in enumerate(kernel.variables["param"])
        ]
        regions = self._regions(device, None, PINNED)
        self._stream(stream).push(
            partial(kernel.run, grid, block, shared_bytes, arguments, regions, self.counts)
        )
        self.counts.launches += 1
        self.counts.launched[kernel.name] += 1

    def _regions(self, *places):
        own = [region for region, where in self._allocations.values() if where in places]
        return own + self.tensors.regions(*places)

    def _region(self, address, size, *places):
        around = (r for r in self._regions(*places) if r.start <= address <= r.stop - size)
        return next(around, None)

    def _on_device(self, address, size):
        region = self._region(address, size, self._device(), None)
        require(region)
        return region

    def _allocate(self, result, size, where):
        require(size)
        memory = np.full(size + 256, GARBAGE, np.uint8)
        start = -(-memory.ctypes.data // 256) * 256
        self._allocations[start] = Region(start, start + size, memory), where
        _put(result, start)

    def cuMemAlloc_v2(self, result, size):
        self._allocate(result, size, self._device())

    def cuMemHostAlloc(self, result, size, flags: c_uint):
        self._device()
        self._allocate(result, size, PINNED)

    def cuMemFree_v2(self, address):
        require(address in self._allocations)
        self.cuCtxSynchronize()
        del self._allocations[address]

    cuMemFreeHost = cuMemFree_v2

    def _queue_copy(self, stream, target, source, size, *kept):
        self._stream(stream).push(lambda kept=kept: ctypes.memmove(target, source, size))

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        """Pinned memory is read when the copy runs, and pageable memory at once."""
        if not (kept := self._region(source, size, PINNED)):
            kept = source = ctypes.string_at(source, size)
            if size > STAGED_BYTES:
                self.cuStreamSynchronize(stream)
        self._queue_copy(stream, target, source, size, kept, self._on_device(target, size))
        self.counts.bytes_to_device += size

    def cuMemcpyDtoHAsync_v2(self, target, source, size, stream):
        pinned = self._region(target, size, PINNED)
        self._queue_copy(stream, target, source, size, pinned, self._on_device(source, size))
        self.counts.bytes_to_host += size
        if not pinned:
            self.cuStreamSynchronize(stream)

    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        ends = self._on_device(target, size), self._on_device(source, size)
        if abs(target - source) < size:
            raise Fault("a copy between overlapping ranges")
        self._queue_copy(stream, target, source, size, ends)

    def cuMemsetD8Async(self, target, value: ctypes.c_ubyte, size, stream):
        self._queue_copy(stream, target, bytes([value]) * size, size, self._on_device(target, size))

    def cuStreamCreate(self, result, flags: c_uint):
        if flags != 1:
            raise Unsupported("a stream without CU_STREAM_NON_BLOCKING")
        _put(result, self.new_stream(self._device()))

    def cuStreamSynchronize(self, stream):
        require(not self._stream(stream).capturing, Status.STREAM_CAPTURE_UNSUPPORTED)
        self.counts.waits += 1
        self._stream(stream).run()

    def cuStreamIsCapturing(self, stream, result):
        _put(result, self._stream(stream).capturing, c_int)

    def cuStreamWaitEvent(self, stream, event, flags: c_uint):
        waiting, mark = self._stream(stream), self._find(event, _Event).mark
        if mark:
            waiting.push(mark.reach)

    def cuEventCreate(self, result, flags: c_uint):
        _put(result, self._handle(_Event(self._device())))

    def cuEventRecord(self, event, stream):
        event, stream = self._find(event, _Event), self._stream(stream)
        require(event.device == stream.device, Status.INVALID_HANDLE)
        event.mark = stream.mark()

    def cuEventQuery(self, event):
        mark = self._find(event, _Event).mark
        require(not mark or mark.reached(), Status.NOT_READY)

    def cuEventSynchronize(self, event):
        if (mark := self._find(event, _Event).mark) and not mark.reached():
            self.counts.waits += 1
            mark.reach()

    def cuEventDestroy_v2(self, event):
        self._find(event, _Event)
        del self._objects[event]
