"""Gives a CPU build of torch real "cuda" tensors, in the stand-in's memory.

    with simulated_cuda() as driver:
        weight = torch.ones(3, device="cuda")

Unlike `with Driver():`, this shows a tensor that is on the wrong device, and code that asks where
a tensor is. Each operation runs the CPU's kernel on the same memory. Autograd cannot run
backward on these tensors, so a test sets `.grad` itself.
"""

import ctypes
import sys
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cuda_sim import cuda_module
from tests.cuda_sim.driver import Driver
from tests.cuda_sim.tensors import HOST, PINNED, WAITING

aten, Key = torch.ops.aten, torch._C.DispatchKey
_CUDA_IN_TORCH, _CUDA_IN_DLPACK = 1, 2
_OF_METADATA = {
    *(aten.set_, aten.is_set_to, aten._sparse_coo_tensor_with_dims, aten._nnz, aten._coalesced_),
    *(aten._sparse_coo_tensor_with_dims_and_tensors, aten.is_coalesced),
    *(aten.empty, aten.empty_like, aten.copy_, aten.copy_sparse_to_sparse_, aten.clone),
    *(aten.sparse_dim, aten.dense_dim, aten._dimI, aten._dimV),
}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def can_simulate():
    has_guard = hasattr(torch._C, "_ensureCUDADeviceGuardSet")
    return sys.platform == "linux" and has_guard and not torch.backends.cuda.is_built()


@contextmanager
def _device_guard():
    """torch installs a guard of its own that needs no GPU, over one that counts no devices."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    gives_zero = ctypes.CFUNCTYPE(ctypes.c_int)(int)
    methods = (ctypes.c_void_p * 64)(*[ctypes.cast(gives_zero, ctypes.c_void_p)] * 64)
    guard = ctypes.pointer(methods)
    before, guards[_CUDA_IN_TORCH] = guards[_CUDA_IN_TORCH], ctypes.addressof(guard)
    torch._C._ensureCUDADeviceGuardSet()
    try:
        yield
    finally:
        guards[_CUDA_IN_TORCH] = before


def _as_declared(op, value, argument):
    """torch unwraps the tensor that it made of a Python number, and few operations take that."""
    is_unwrapped = isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
    if is_unwrapped and not torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return value


class _Kernels:
    def __init__(self, driver):
        self._driver, self._tensors = driver, driver.tensors

    def allocate(self, device, like):
        index = torch.cuda.current_device() if device.index is None else device.index
        block = self._tensors.allocate(index, like.untyped_storage().nbytes() or 1)
        capsule = torch.utils.dlpack.to_dlpack(block)
        label = (ctypes.c_int * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
        label[:] = _CUDA_IN_DLPACK, index
        raw = torch._C._from_dlpack(capsule)
        self._tensors.hand_over(block, raw)
        tensor = raw[:0].view(like.dtype).data
        return tensor.set_(raw.untyped_storage(), like.storage_offset(), like.shape, like.stride())

    def on_host(self, tensor):
        """The same memory as a CPU tensor."""
        if not tensor.is_cuda:
            return tensor
        if tensor.is_sparse:
            parts = self.on_host(tensor._indices()), self.on_host(tensor._values())
            flags = {"is_coalesced": tensor.is_coalesced(), "check_invariants": False}
            return torch.sparse_coo_tensor(*parts, tensor.shape, **flags)
        storage = torch.from_numpy(self._tensors.block_of(tensor).memory).untyped_storage()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        alias = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, *layout)
        return alias.conj() if tensor.is_conj() else alias

    def _on_device(self, device, result):
        if result.is_sparse:
            parts = (
                self._on_device(device, part) for part in (result._indices(), result._values())
            )
            flags = {"is_coalesced": result.is_coalesced(), "check_invariants": False}
            return torch.sparse_coo_tensor(*parts, result.shape, **flags)
        tensor = self.allocate(device, result)
        if result.numel():
            self.on_host(tensor).untyped_storage().copy_(result.untyped_storage())
        return tensor

    def empty(self, op, *args, device, pin_memory=None, **kwargs):
        return self.allocate(device, op(*args, device=torch.device("meta"), **kwargs))

    def resize(self, tensor, size, **kwargs):
        if tensor.shape != tuple(size):
            grown = torch.empty(size, dtype=tensor.dtype, device=tensor.device, **kwargs)
            kept = min(tensor.numel(), grown.numel())
            grown.as_strided((kept,), (1,)).copy_(tensor.as_strided((kept,), (1,)))
            tensor.set_(grown.untyped_storage(), 0, grown.shape, grown.stride())
        return tensor

    def copy(self, target, source, non_blocking=False):
        ends = target, source
        if any(end.is_meta for end in ends):
            return target
        places = [self._tensors.place_of(end, HOST) for end in ends]
        aliases = map(self.on_host, ends)
        if all(end.is_cuda for end in ends):
            with self._driver.lock:
                self._tensors.catch_up(set(places), waits=False)
            Tensor.copy_(*aliases)
        else:
            self._tensors.copy_across(places, *aliases, non_blocking)
        return target

    def converted(self, tensor, *, non_blocking=False, **options):
        """As on CUDA, a copy to the host that does not block goes to pinned memory."""
        if non_blocking and options.get("device") == torch.device("cpu"):
            target = torch.empty_like(tensor, **options | {"pin_memory": False})
            return self.copy(self._driver.place(target, PINNED), tensor, non_blocking)
        return aten._to_copy.default._op_dk(
            Key.CompositeExplicitAutograd, tensor, non_blocking=non_blocking, **options
        )

    def any_other(self, metadata_key, op, *args, **kwargs):
        if op.is_view or op.overloadpacket in _OF_METADATA:
            return op._op_dk(metadata_key, *args, **kwargs)
        args = [_as_declared(op, *pair) for pair in zip(args, op._schema.arguments, strict=False)]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.dim()}
        if "index" in op.name():  # Indices may be on the host.
            devices = {device for device in devices if device.type == "cuda"}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}: {devices}")
        device = devices.pop() if devices else kwargs["device"]
        with self._driver.lock:
            self._tensors.catch_up({device.index or 0}, waits=not WAITING.isdisjoint(op.tags))
        aliases = {id(tensor): self.on_host(tensor) for tensor in tensors}
        outputs = [kwargs[a.name] for a in op._schema.arguments if a.is_out]
        for output in outputs:  # The CPU's kernel may resize it.
            if not output.numel():
                aliases[id(output)] = torch.empty(output.shape, dtype=output.dtype, device="cpu")
        given = {id(aliases[id(tensor)]): tensor for tensor in tensors}
        args, kwargs = tree_map_only(Tensor, lambda tensor: aliases[id(tensor)], (args, kwargs))
        result = op(
            *args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
        )
        for output in outputs:
            if not output.numel():
                self.on_host(self.resize(output, aliases[id(output)].shape)).copy_(
                    aliases[id(output)]
                )
        return tree_map_only(
            Tensor, lambda x: given[id(x)] if id(x) in given else self._on_device(device, x), result
        )

    def as_kernel(self, function):
        def run(*args, **kwargs):
            with (
                self._driver.own_time(),
                torch._C._AutoDispatchBelowADInplaceOrView(),
                torch._C.DisableTorchFunction(),
            ):
                return function(*args, **kwargs)

        return run


@contextmanager
def _registered(kernels):
    with (
        torch.library._scoped_library("aten", "IMPL") as named,
        torch.library._scoped_library("_", "IMPL") as rest,
    ):
        own = {"copy_": kernels.copy, "resize_": kernels.resize, "_to_copy": kernels.converted}
        own["empty.memory_format"] = partial(kernels.empty, aten.empty.memory_format)
        own["empty_strided"] = partial(kernels.empty, aten.empty_strided.default)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name, kernel in own.items():
                named.impl(name, kernels.as_kernel(kernel), "CUDA")
            for name in torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU"):
                packet, _, overload = name.removeprefix("aten::").partition(".")
                if name.startswith("aten::"):
                    op = getattr(getattr(aten, packet), overload or "default")
                    kernel = partial(kernels.any_other, Key.SparseCPU, op)
                    named.impl(op, kernels.as_kernel(kernel), "SparseCUDA")
        rest.fallback(kernels.as_kernel(partial(kernels.any_other, Key.CPU)), "CUDA")
        yield


def _pinning(driver):
    empty = torch.empty

    def maybe_pinned(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        return driver.place(tensor, PINNED) if pin_memory else tensor

    yield mock.patch.object(torch, "empty", maybe_pinned)
    yield mock.patch.object(Tensor, "pin_memory", lambda x: driver.place(x.clone(), PINNED))
    yield mock.patch.object(
        Tensor, "is_pinned", lambda x: driver.tensors.place_of(x, HOST) == PINNED
    )
    yield mock.patch.object(
        Tensor,
        "record_stream",
        lambda x, stream: driver.tensors.block_of(x).streams.append(stream.queue),
    )


def _copying_storages():
    """For `deepcopy` and `torch.load`: torch has no allocator to make a CUDA storage with."""

    def copied(storage, *, device=None, non_blocking=False):
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.to(device or storage.device, copy=True).untyped_storage()

    return mock.patch.multiple(torch.UntypedStorage, clone=copied, to=copied)


@contextmanager
def simulated_cuda(**machine):
    """`machine` goes to the `Driver`. Its library is still to be put in place of libcuda."""
    driver = Driver(**machine)
    with ExitStack() as stack:
        for manager in (
            _device_guard(),
            _registered(_Kernels(driver)),
            mock.patch.multiple(torch.cuda, **cuda_module.functions(driver)),
            *_pinning(driver),
            _copying_storages(),
        ):
            stack.enter_context(manager)
        yield driver
        driver.synchronize()
