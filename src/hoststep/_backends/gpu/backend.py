"""A GPU back end: gives each row its device's program, and launches rows device by device."""

import os
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Hashable

import torch

from hoststep._backends.gpu import packing
from hoststep._backends.gpu.device import Device, Program, Runtime
from hoststep._backends.gpu.layout import Variant, cut, describe_strides
from hoststep._backends.gpu.packing import Batch, GpuRecord
from hoststep._backends.gpu.self_check import self_check
from hoststep._backends.row import BACKENDS, Row
from hoststep._backends.words import start_of


class GpuBackend(ABC):
    follows_picks = True

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._devices: dict[Hashable, Device] = {}
        self._programs: dict[int, Program] = {}
        """By the address that their rows hold."""
        if hasattr(os, "register_at_fork"):  # The thread that held the lock is not in the child.
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    @abstractmethod
    def serves(self, device: torch.device) -> bool: ...

    @abstractmethod
    def identify(self, device: torch.device) -> Hashable:
        """Equal for all names of one device."""

    @abstractmethod
    def open(self, device: torch.device) -> Runtime: ...

    def device(self, device: torch.device) -> Device:
        with self._lock:
            if (key := self.identify(device)) not in self._devices:
                self._devices[key] = Device(self.open(device))
            return self._devices[key]

    def _program(self, variant: Variant, place: torch.device) -> Program:
        """Other threads get it only once it has passed the self-check, whose own rows come here."""
        with self._lock:
            device = self.device(place)
            if variant not in device.programs:
                program = Program(device, variant)
                self._programs[program.address] = program
                try:
                    device.programs[variant] = program
                    self_check(variant, self, place, device.runtime)
                except BaseException:
                    device.programs.pop(variant, None)
                    raise
            return device.programs[variant]

    def prepare(self, row: Row) -> GpuRecord:
        variant, geometry = describe_strides(row.kernel, row.strides)
        record = GpuRecord(program=self._program(variant, row.device).address)
        if row.kernel.reductions:
            shape = (row.planes, *row.plane) if row.kernel.by_line else (1, 1, row.elements)
            cuts, (record.to_reduce, record.to_finish, record.scratch) = cut(variant, *shape)
            geometry.update(cuts._asdict().items())
        record.kept_alive = array("q", [geometry[key] for key in variant.geometry])
        record.geometry = start_of(record.kept_alive)
        return record

    def launch(self, listed: int, count: int) -> None:
        work: dict[Device, list[tuple[Program, Batch]]] = {}
        for batch in packing.batches(listed, count, 1 << BACKENDS.index(self)):
            program = self._programs[batch.program]
            work.setdefault(program.device, []).append((program, batch))
        with self._lock:
            for device in list(work)[1:]:  # If one refuses its stream, none may have written.
                with device.runtime.current_stream():
                    pass
            for device, batches in work.items():
                device.launch(batches)
