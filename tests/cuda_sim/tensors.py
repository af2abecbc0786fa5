"""torch's side: which memory exists and where, and how its operations meet the streams."""

import weakref
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.cuda_sim.memory import Region

HOST, PINNED = "host", "pinned"
"""Where a storage can be, besides on a device's index, or None: on whichever device asks."""
GARBAGE = 0x7F
"""Bytes of this are a huge number or NaN, in every float."""

aten = torch.ops.aten
_UNINITIALISED = {
    aten.empty,
    aten.empty_strided,
    aten.empty_like,
    aten.new_empty,
    aten.new_empty_strided,
}
_VIEWS = {aten._unsafe_view, aten.set_, aten.lift_fresh}
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tensors(tree):
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in _tensors(branch)]
    is_plain = isinstance(tree, Tensor) and tree.is_cpu and tree.layout is torch.strided
    return [tree] if is_plain and type(tree).__torch_dispatch__ is Tensor.__torch_dispatch__ else []


class _Block(NamedTuple):
    memory: np.ndarray
    streams: list
    """The one that allocated it, then those of `record_stream`."""


class Tensors(TorchDispatchMode):
    """Knows every live storage that an operation or `data_ptr()` has touched.

    An operation on device memory runs at once, after all that is queued on the current stream.
    Only a non-blocking copy to or from pinned memory is queued.
    """

    def __init__(self, driver):
        super().__init__()
        self._driver = driver
        self.allocated, self.peak = Counter(), Counter()
        self._places, self._blocks = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()
        self._regions = defaultdict(dict)
        """Of each device's blocks, by their addresses."""

    @classmethod
    def _should_skip_dynamo(cls):
        """Or the first operation imports all of dynamo."""
        return False

    def allocate(self, device, size):
        """As torch's caching allocator: once freed, it is reused by its stream's next work."""
        memory = np.full(size + 512, GARBAGE, np.uint8)
        block = _Block(memory[-memory.ctypes.data % 512 :][:size], [self._driver.stream_of(device)])
        handle = block.memory[:]  # Only tensors refer to this. Queued work refers to the block.
        weakref.finalize(handle, self._free, block).atexit = False
        self.allocated[device] += size
        self.peak[device] = max(self.peak[device], self.allocated[device])
        start = handle.ctypes.data
        self._regions[device][start] = Region(start, start + size, block)
        tensor = torch.from_numpy(handle)
        self._places.pop(tensor.untyped_storage(), None)
        self._blocks[tensor.untyped_storage()] = block
        return tensor

    def _free(self, block):
        own, *recorded = block.streams
        self.allocated[own.device] -= block.memory.nbytes
        del self._regions[own.device][block.memory.ctypes.data]
        for stream in recorded:
            own.push(stream.mark().reach)
        own.push(partial(block.memory.fill, GARBAGE))

    def hand_over(self, allocated, other):
        """`other` is a new storage's tensor over the same memory."""
        self._blocks[other.untyped_storage()] = self._blocks.pop(allocated.untyped_storage())

    def block_of(self, allocated):
        return self._blocks[allocated.untyped_storage()]

    def place(self, tensor, where):
        self._places[tensor.untyped_storage()] = where
        return tensor

    def place_of(self, tensor, default=None):
        if block := self._blocks.get(storage := tensor.untyped_storage()):
            return block.streams[0].device
        return self._places.setdefault(storage, default)

    def regions(self, *places):
        found = [
            Region(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), storage)
            for storage, where in list(self._places.items())
            if where in places
        ]
        for place in places:
            found += self._regions[place].copy().values()
        return found

    @contextmanager
    def watching(self):
        data_ptr, tolist = Tensor.data_ptr, Tensor.tolist

        def noted_data_ptr(tensor):
            for plain in _tensors(tensor):
                self.place_of(plain)
            return data_ptr(tensor)

        def waiting_tolist(tensor):
            with self._driver.lock:
                self.catch_up({self.place_of(plain) for plain in _tensors(tensor)}, waits=True)
            return tolist(tensor)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(Tensor, "data_ptr", noted_data_ptr))
            stack.enter_context(mock.patch.object(Tensor, "tolist", waiting_tolist))
            yield stack.enter_context(self)

    def catch_up(self, places, waits):
        devices = range(self._driver.devices) if None in places else places - {HOST, PINNED}
        streams = [self._driver.stream_of(device) for device in devices]
        self._driver.counts.waits += waits and bool(streams)
        for stream in streams:
            stream.run()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        kwargs, kind = dict(kwargs or {}), op.overloadpacket
        places = [self.place_of(tensor) for tensor in _tensors((args, *kwargs.values()))]
        if (
            kind is aten.copy_
            and len({HOST, PINNED}.intersection(places)) == len(set(places)) - 1 == 1
        ):
            return self.copy_across(places, *args, **kwargs)
        if not (op.is_view or kind in _VIEWS or kind in _UNINITIALISED):
            with self._driver.lock:
                self.catch_up(set(places), waits=not WAITING.isdisjoint(op.tags))
        if kwargs.pop("pin_memory", False):
            where = PINNED
        else:
            on_devices = (place for place in places if place not in (HOST, PINNED))
            where = next(on_devices, HOST if places else None)
        result = op(*args, **kwargs)
        for tensor in _tensors(result):
            self.place_of(tensor, where)
            if kind in _UNINITIALISED:
                tensor.untyped_storage().fill_(GARBAGE)
        return result

    def copy_across(self, places, target, source, non_blocking=False):
        def copy(target, source):
            with _disable_current_modes():
                target.copy_(source)

        counts, to_device = self._driver.counts, places[1] in (HOST, PINNED)
        stream = self._driver.stream_of(places[0 if to_device else 1] or 0)
        with self._driver.lock:
            counts.bytes_to_device += to_device * target.nbytes
            counts.bytes_to_host += (not to_device) * target.nbytes
            stages = non_blocking and places[1] == HOST
            stream.push(partial(copy, target.data, source.clone() if stages else source.data))
            if not (stages or (non_blocking and PINNED in places)):
                counts.waits += 1
                stream.run()
        return target
