"""An accelerator's streams, through the API that torch's device modules have in common."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hoststep._placement.offload.threads import CopyThread

Stream: TypeAlias = Any
Event: TypeAlias = Any


class Device:
    """Everything that offload asks of a device. On the CPU, work is done at once."""

    def __init__(self, device: torch.device) -> None:
        module: Any = getattr(torch, device.type, None)
        if not hasattr(module, "Stream"):
            raise ValueError(f"offload=True needs a device with streams, and {device} has none")
        self.torch_device, self._module, self.pins = device, module, device.type != "cpu"
        self.copy_thread = CopyThread(partial(module.set_device, device) if self.pins else None)
        self.download, self.upload, self.checksums = (module.Stream(device) for _ in range(3))

    def current_stream(self) -> Stream:
        """The stream on which the model runs. In a hook, that is the gradient's stream."""
        return self._module.current_stream(self.torch_device)

    def select(self) -> None:
        """For a new thread, which would otherwise open a context on the first device."""
        self._module.set_device(self.torch_device)

    def is_capturing(self) -> bool:
        """Whether work is being recorded into a graph. Only some devices have graphs."""
        return bool(getattr(self._module, "is_current_stream_capturing", bool)())

    def submit(
        self, stream: Stream, work: Callable[[], None], touched: Iterable[Tensor] = ()
    ) -> None:
        """Queues `work`. The memory of `touched` is not reused before it has run.

        What `work` allocates belongs to `stream`, so the stream's next work may reuse it at once.
        """
        with self._module.stream(stream), torch.no_grad():
            work()
        for tensor in touched if self.pins else ():
            tensor.record_stream(stream)

    def wait_stream(self, later: Stream, earlier: Stream) -> None:
        later.wait_stream(earlier)

    def wait_event(self, stream: Stream, event: Event) -> None:
        event.wait(stream)

    def record_event(self, stream: Stream) -> Event:
        event = self._module.Event()
        event.record(stream)
        return event


def pinned_bytes(size: int) -> Tensor:
    """Raises RuntimeError if the driver refuses."""
    slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    if not slab.untyped_storage().data_ptr():  # torch's XPU allocator does not raise.
        raise RuntimeError(f"the driver gave no address for {size:,} bytes")
    return slab


def free_cached_pinned_memory() -> None:
    """torch keeps freed pinned memory for reuse. Only its later releases can give that back."""
    module = getattr(torch, "accelerator", None)
    if module and hasattr(module, "empty_host_cache") and module.is_available():
        module.empty_host_cache()
