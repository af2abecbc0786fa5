"""One SYCL device's queues and copies: an xpu's, or for tests the SYCL CPU device's."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hoststep._backends.gpu.layout import GROUP, Variant
from hoststep._backends.gpu.sycl.devices import import_dpctl
from hoststep._backends.gpu.sycl.spirv import spirv
from hoststep._ir import F64, walk

BUILD_OPTIONS = "-cl-fp32-correctly-rounded-divide-sqrt"
"""Intel's GPU compiler takes this spelling from Level Zero too."""

_CAPSULE_NAME = b"SyclQueueRef"  # A capsule points at its name, so this must outlive it.
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


def needs_float64(variant: Variant) -> bool:
    return any(value.type is F64 for value in walk(variant.roots))


class _SyclRuntime(ABC):
    def __init__(self, device: torch.device, queue: Any) -> None:
        self._device, self._queue, self.name = device, queue, queue.sycl_device.name

    @abstractmethod
    def current_stream(self) -> AbstractContextManager[Hashable]: ...

    @abstractmethod
    def send(self, memory: Tensor, offset: int, source: int, size: int) -> None: ...

    def load(self, variant: Variant) -> dict[str, Any]:
        """The entry points run on any queue of this context and device."""
        if not self._queue.sycl_device.has_aspect_fp64 and needs_float64(variant):
            raise RuntimeError(
                f"{self.name} has no float64 arithmetic, which sums (max_grad_norm, "
                "skip_nonfinite, Lamb, Adafactor) and float64 tensors need; "
                "pass offload=True to update on the host"
            )
        create = import_dpctl().program.create_program_from_spirv
        program = create(self._queue, spirv(variant), BUILD_OPTIONS)
        return {name: program.get_sycl_kernel(name) for name in variant.entries}

    @torch.inference_mode(False)
    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def run(self, entry: Any, groups: int, arguments: tuple[int, int, int]) -> None:
        values = list(map(ctypes.c_uint64, arguments))
        self._queue.submit_async(entry, values, [groups * GROUP], [GROUP])

    def fetch(self, memory: Tensor) -> Tensor:
        return memory.cpu()


class XpuRuntime(_SyclRuntime):
    def __init__(self, device: torch.device) -> None:
        self._dpctl = import_dpctl()
        self._stream = torch.xpu.current_stream(device)
        super().__init__(device, self._borrow(self._stream))

    def _borrow(self, stream: Any) -> Any:
        return self._dpctl.SyclQueue(_new_capsule(stream.sycl_queue, _CAPSULE_NAME, None))

    @contextmanager
    def current_stream(self) -> Iterator[int]:
        stream = torch.xpu.current_stream(self._device)
        if stream.sycl_queue != self._stream.sycl_queue:
            stream.wait_stream(self._stream)
            self._stream, self._queue = stream, self._borrow(stream)
        yield stream.sycl_queue

    def send(self, memory: Tensor, offset: int, source: int, size: int) -> None:
        # torch does not give pinned memory out again until the copy from it is done.
        staged = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        ctypes.memmove(staged.data_ptr(), source, size)
        memory[offset : offset + size].copy_(staged, non_blocking=True)


class CpuDeviceRuntime(_SyclRuntime):
    """torch knows nothing of this queue, so each launch is waited for."""

    def __init__(self, device: torch.device) -> None:
        dpctl = import_dpctl()
        if not dpctl.has_cpu_devices():
            raise RuntimeError(
                "HOSTSTEP_TARGET=sycl found no SYCL CPU device. Run `pip install intel-opencl-rt`, "
                "and set OCL_ICD_FILENAMES to the environment's lib/libintelocl.so"
            )
        super().__init__(device, dpctl.SyclQueue("cpu", property="in_order"))

    def current_stream(self) -> AbstractContextManager[None]:
        return nullcontext()

    def send(self, memory: Tensor, offset: int, source: int, size: int) -> None:
        ctypes.memmove(memory.data_ptr() + offset, source, size)

    def run(self, entry: Any, groups: int, arguments: tuple[int, int, int]) -> None:
        try:
            super().run(entry, groups, arguments)
        finally:
            self._queue.wait()
