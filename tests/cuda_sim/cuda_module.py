"""What stands for the streams, events and queries of `torch.cuda`."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

MEMORY = 1 << 33


def functions(driver):
    """By their names in `torch.cuda`."""
    thread = threading.local()

    def index_of(device=None):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return getattr(thread, "device", 0) if index is None else index

    def set_device(device):
        thread.device = index_of(device)

    class device:
        def __init__(self, device):
            self.idx = index_of(device)

        def __enter__(self):
            self._before, thread.device = index_of(), self.idx

        def __exit__(self, *_):
            thread.device = self._before

    class Event:
        def __init__(self, **_):
            self._mark = None

        def record(self, stream=None):
            self._mark = (stream or current_stream()).queue.mark()

        def wait(self, stream=None):
            if self._mark:
                (stream or current_stream()).queue.push(self._mark.reach)

        def query(self):
            """A caller may poll, so the device gets there by the next time."""
            reached = not self._mark or self._mark.reached()
            if not reached:
                with driver.lock:
                    self._mark.reach()
            return reached

        def synchronize(self):
            driver.counts.waits += not self.query()

    class Stream:
        def __init__(self, device=None, priority=0, handle=None):
            self.device = torch.device("cuda", index_of(device))
            self.cuda_stream = driver.new_stream(self.device.index) if handle is None else handle
            self.queue = driver.queue_of(self.cuda_stream, self.device.index)

        def __eq__(self, other):
            return self.queue is getattr(other, "queue", None)

        def __hash__(self):
            return hash(self.queue)

        def record_event(self, event=None):
            (event := event or Event()).record(self)
            return event

        def wait_event(self, event):
            event.wait(self)

        def wait_stream(self, other):
            other.record_event().wait(self)

        def synchronize(self):
            self.record_event().synchronize()

    def current_stream(device=None):
        return Stream(device, handle=driver.current_stream(index_of(device)))

    @contextmanager
    def stream(stream):
        with device(stream.device), driver.stream(stream.cuda_stream, stream.device.index):
            yield

    def synchronize(device=None):
        driver.counts.waits += 1
        driver.synchronize(index_of(device))

    def reset_peak_memory_stats(device=None):
        driver.tensors.peak[index_of(device)] = allocated(device)

    def allocated(device=None):
        return driver.tensors.allocated[index_of(device)]

    def peak(device=None):
        return driver.tensors.peak[index_of(device)]

    (major, minor), name = driver.capability, "Simulated GPU"
    properties = SimpleNamespace(name=name, major=major, minor=minor, total_memory=MEMORY)
    own = Event, Stream, current_stream, device, set_device, stream, synchronize
    return {function.__name__: function for function in (*own, reset_peak_memory_stats)} | {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "empty_cache": lambda: None,
        "device_count": lambda: driver.devices,
        "current_device": index_of,
        "default_stream": lambda device=None: Stream(device, handle=0),
        "is_current_stream_capturing": lambda: current_stream().queue.capturing,
        "get_device_name": lambda device=None: name,
        "get_device_capability": lambda device=None: driver.capability,
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (MEMORY - allocated(device), MEMORY),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), peak),
    }
