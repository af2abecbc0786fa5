"""A stand-in device that is no kinder than CUDA. Whole models run on it.

Its tensors are CPU tensors in memory of its own. Inside `with machine:`,

- an operation on them is queued on the current stream, and runs as late as `late.Machine` allows;
- freed memory is overwritten by the next work of the stream that allocated it, unless another
  stream was recorded on it;
- backward, with its hooks, runs on another thread;
- it counts the bytes that are allocated.
"""

import contextlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from hoststep._placement.offload import device as devices
from hoststep._placement.offload.threads import CopyThread
from tests.offload import late

aten = torch.ops.aten
PLACE = torch.device("cpu", 1)
"""Asking for this device allocates on the stand-in."""
GARBAGE = 0x7F
"""Bytes of this are a huge number or NaN, in every float."""
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNINITIALISED = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty_strided}


@dataclass
class Block:
    memory: numpy.ndarray
    stream: late.Stream
    recorded: set = field(default_factory=set)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _over(memory, like, offset):
    storage = torch.from_numpy(memory).untyped_storage()
    with torch.inference_mode(False):
        return torch.empty(0, dtype=like.dtype).set_(storage, offset, like.shape, like.stride())


class _Queueing(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs or {})
        with self._machine.lock, _disable_current_modes():
            return self._machine.queue_operation(op, args, kwargs or {})


class Machine(late.Machine):
    torch_device = PLACE

    def __init__(self, schedule="late", dropped=None):
        super().__init__(schedule, dropped)
        self._thread, self.copy_thread = threading.local(), CopyThread(self.select)
        self._blocks, self._freed, self._awaiting_reuse = {}, [], []
        self._pinned = set()
        self.allocated = self.peak = 0

    def __enter__(self):
        engine, autograd_thread = torch.autograd._engine_run_backward, ThreadPoolExecutor(1)

        def on_autograd_thread(stream, *args, **kwargs):
            self._thread.in_backward = True
            with self.stream(stream):
                return engine(*args, **kwargs)

        def run_backward(*args, **kwargs):
            if getattr(self._thread, "in_backward", False):
                return engine(*args, **kwargs)
            return autograd_thread.submit(
                on_autograd_thread, self.current_stream(), *args, **kwargs
            ).result()

        self._exits = contextlib.ExitStack()
        for manager in (
            autograd_thread,
            mock.patch.object(torch.autograd, "_engine_run_backward", run_backward),
            mock.patch.object(devices, "Device", lambda _: self),
            mock.patch.object(devices, "pinned_bytes", self.pinned_bytes),
            self.stream(self._compute),
        ):
            self._exits.enter_context(manager)
        return self

    def __exit__(self, *_):
        self._exits.close()
        self.finish()

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._thread.stream = getattr(self._thread, "stream", None), stream
        try:
            with contextlib.nullcontext() if before else _Queueing(self):
                yield
        finally:
            self._thread.stream = before

    def current_stream(self):
        return getattr(self._thread, "stream", None) or self._compute

    def pinned_bytes(self, size):
        slab = late.rounded_up(size).fill_(GARBAGE)
        self._pinned.add(address := _address(slab))
        weakref.finalize(slab.untyped_storage(), self._pinned.discard, address)
        return slab

    def submit(self, stream, work, touched=()):
        with self.stream(stream), torch.no_grad():
            work()
        for tensor in touched:
            if block := self._block_of(tensor):
                block.recorded.add(stream)

    def running_work(self):
        return _disable_current_modes()

    def _wait_in(self, stream, event, kept):
        with self.lock, self.running_work():
            self._collect()  # What was freed before a wait may be reused before it.
            super()._wait_in(stream, event, kept)

    def reset_peak(self):
        with self.lock:
            self._collect()
            self.peak = self.allocated

    def _block_of(self, tensor):
        plain = isinstance(tensor, Tensor) and tensor.layout is torch.strided and tensor.is_cpu
        return self._blocks.get(_address(tensor)) if plain else None

    def _allocate(self, like):
        memory = numpy.full(max(like.untyped_storage().nbytes(), 16), GARBAGE, numpy.uint8)
        handle = memory[:]  # Only the user's tensors refer to this. Queued work uses `memory`.
        self._blocks[memory.ctypes.data] = Block(memory, self.current_stream())
        weakref.finalize(handle, self._freed.append, memory.ctypes.data)
        self.allocated += memory.nbytes
        self.peak = max(self.peak, self.allocated)
        return _over(handle, like, like.storage_offset())

    def _collect(self):
        while self._freed:
            block = self._blocks.pop(self._freed.pop())
            events = [late.Event(self, stream) for stream in block.recorded]
            self._awaiting_reuse.append((block, events))
        waiting, self._awaiting_reuse = self._awaiting_reuse, []
        for block, events in waiting:
            if all(event.query() for event in events):
                self.allocated -= block.memory.nbytes
                block.stream.push(partial(block.memory.fill, GARBAGE))
            else:
                self._awaiting_reuse.append((block, events))

    def _unowned(self, tensor):
        """The same memory, without keeping it allocated."""
        if block := self._block_of(tensor):
            alias = _over(block.memory, tensor, tensor.storage_offset())
            return alias.conj() if tensor.is_conj() else alias
        return tensor if tensor.dim() else tensor.clone()

    def queue_operation(self, op, args, kwargs):
        self._collect()
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_host = [tensor for tensor in tensors if not self._block_of(tensor)]
        wanted = kwargs.get("device")
        if op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if wanted != PLACE and len(on_host) == len(tensors):
            return op(*args, **kwargs)
        if op is aten._to_copy.default:
            like = op(args[0].to("meta"), **kwargs | {"device": "meta", "non_blocking": False})
            # A tensor of the stand-in says that it is on the CPU, so `.to(x.device)` stays here.
            leaves = wanted is not None and wanted != PLACE and like.dtype == args[0].dtype
            target = torch.empty_like(like, device="cpu") if leaves else self._allocate(like)
            return self.queue_operation(aten.copy_.default, (target, args[0]), {})
        if op is aten.copy_.default and on_host:
            return self._copy_across(*args, *kwargs.values())
        if op is aten._foreach_copy_.default and on_host:  # CUDA copies these one by one too.
            for target, source in zip(*args[:2], strict=True):
                self._copy_across(target, source, *args[2:], *kwargs.values())
            return None
        if any(tensor.dim() and tensor.layout is torch.strided for tensor in on_host):
            raise RuntimeError(f"{op} was given tensors on the host and on the device")
        return self._compute_late(op, args, kwargs)

    def _copy_across(self, target, source, non_blocking=False):
        host = source if self._block_of(target) else target
        ends = [self._unowned(end) if end is not host else end.detach() for end in (target, source)]
        self.current_stream().push(partial(Tensor.copy_, *ends))
        if not (non_blocking and _address(host) in self._pinned):
            late.Event(self, self.current_stream()).force()
        self._progress()
        return target

    def _compute_late(self, op, args, kwargs):
        aliases, named = tree_map_only(Tensor, self._unowned, (args, kwargs))
        stream = self.current_stream()
        if op._schema.is_mutable:
            stream.push(partial(op, *aliases, **named))
            self._progress()
            return kwargs.get("out", args[0]) if op._schema.returns else None
        try:
            # Blank values give the results' layouts. Meta tensors do not always give the CPU's.
            blank = partial(torch.zeros_like, device="cpu")
            blanks, blank_named = tree_map_only(Tensor, blank, (aliases, named))
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
                raise NotImplementedError
            like = op(*blanks, **blank_named)
        except NotImplementedError:
            late.Event(self, stream).force()
            like = op(*aliases, **named)
        results = tree_map_only(Tensor, self._allocate, like)
        targets = [self._unowned(leaf) for leaf in tree_leaves(results) if isinstance(leaf, Tensor)]

        def compute():
            found = [
                leaf for leaf in tree_leaves(op(*aliases, **named)) if isinstance(leaf, Tensor)
            ]
            for target, values in zip(targets, found, strict=True):
                target.copy_(values)

        if targets and op.overloadpacket not in _UNINITIALISED:
            stream.push(compute)
        self._progress()
        return results
