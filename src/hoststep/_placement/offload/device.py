"""An accelerator's streams, through the API that torch's device modules have in common."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from hoststep._placement.offload.courier import Courier


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Device:
    """Everything that offload asks of a device. On the CPU, work is done at once."""

    def __init__(self, device: torch.device) -> None:
        self.place = device
        if not hasattr(getattr(torch, device.type, None), "Stream"):
            raise ValueError(f"offload=True needs a device with streams, and {device} has none")
        module: Any = getattr(torch, device.type)
        self._module = module
        self.pins = device.type != "cpu"
        self.courier = Courier((lambda: module.set_device(device)) if self.pins else None)
        self.download, self.upload = self._module.Stream(device), self._module.Stream(device)

    def compute(self) -> Any:
        """The stream on which the model runs. In a hook, that is the gradient's stream."""
        return self._module.current_stream(self.place)

    def select(self) -> None:
        """For a new thread, which would otherwise open a context on the first device."""
        self._module.set_device(self.place)

    def is_capturing(self) -> bool:
        """Whether work is being recorded into a graph. Only some devices have graphs."""
        return bool(getattr(self._module, "is_current_stream_capturing", bool)())

    def submit(self, stream: Any, work: Callable[[], None], touched: Iterable[Tensor] = ()) -> None:
        """Queues `work`. The memory of `touched` is not reused before it has run.

        What `work` allocates belongs to `stream`, so the stream's next work may reuse it at once.
        """
        with self._module.stream(stream), torch.no_grad():
            work()
        if self.pins:
            for tensor in touched:
                tensor.record_stream(stream)

    def order(self, later: Any, earlier: Any) -> None:
        """What `later` is given from now on runs after all that `earlier` has been given."""
        later.wait_stream(earlier)

    def hold(self, stream: Any, until: Any) -> None:
        """What `stream` is given from now on runs after the event `until`."""
        until.wait(stream)

    def mark(self, stream: Any) -> Event:
        """An event that completes with all that `stream` has been given."""
        event: Any = self._module.Event()
        event.record(stream)
        return event  # type: ignore[no-any-return]


def pinned_bytes(size: int) -> Tensor:
    """Raises RuntimeError if the driver refuses."""
    slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    if not slab.untyped_storage().data_ptr():  # torch's XPU allocator does not raise.
        raise RuntimeError(f"the driver gave no address for {size:,} bytes")
    return slab
