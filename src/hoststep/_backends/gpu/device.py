"""One GPU: its programs, the tables that stay in its memory, and its launches."""

import ctypes
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from hoststep._backends.gpu import packing
from hoststep._backends.gpu.layout import WORD, Variant
from hoststep._backends.gpu.packing import Batch, Recipe
from hoststep._backends.words import start_of, words

MOST_TABLE_WORDS = 2**20
"""What a device's tables take in all, before those that were used longest ago are dropped."""
_SMALLEST_TABLE_WORDS = 64  # torch allocates no less.


class Runtime(Protocol):
    """A device's driver. One thread uses it at a time, and only inside `current_stream`."""

    name: str

    def current_stream(self) -> AbstractContextManager[Hashable]:
        """Queues the calls inside on torch's current stream, after all earlier ones. Names it."""

    def load(self, variant: Variant) -> Mapping[str, Any]:
        """Compiles the variant, and gives its entry points by name."""

    def allocate(self, size: int) -> Tensor:
        """Bytes for this stream alone. They may be dropped while queued work still uses them."""

    def send(self, memory: Tensor, offset: int, source: int, size: int) -> None:
        """Copies from the host's address `source`, which may change at once. It does not wait."""

    def run(self, entry: Any, groups: int, arguments: tuple[int, int, int]) -> None:
        """Queues an entry point, with its `entry.PARAMETERS`."""

    def fetch(self, memory: Tensor) -> Tensor:
        """Waits for a copy on the host."""


class Program:
    """A variant, compiled for a device."""

    def __init__(self, device: "Device", variant: Variant) -> None:
        self.device, self.variant, self.recipe = device, variant, Recipe.of(variant)
        self.address = ctypes.addressof(self.recipe)
        with device.runtime.current_stream():
            self.entries = device.runtime.load(variant)


class _Table:
    """A table on the device, and a copy of it on the host."""

    def __init__(self, runtime: Runtime, length: int) -> None:
        self.copy, self.memory = words(length), runtime.allocate(WORD * length)
        self.address = self.memory.data_ptr()
        self._agreeing = 0
        """How many words, from the first, are known to be the same in both."""

    def update(self, runtime: Runtime, batch: Batch) -> None:
        agreeing, self._agreeing = self._agreeing, 0  # In case the send fails, or is interrupted.
        packing.native().pack(batch, start_of(self.copy))
        first, end = batch.first_changed, batch.end_changed
        if batch.used > agreeing:
            first, end = min(first, agreeing), batch.used
        if first < end:
            source = start_of(self.copy) + WORD * first
            runtime.send(self.memory, WORD * first, source, WORD * (end - first))
        self._agreeing = max(agreeing, batch.used)


class Device:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.programs: dict[Variant, Program] = {}
        self._tables: OrderedDict[Hashable, _Table] = OrderedDict()
        self._table_words = 0

    def _table(self, stream: Hashable, program: Program, batch: Batch) -> _Table:
        """The one that most likely holds the batch already. Any other would only cost more bytes.

        Each stream has its own, since torch's allocator keeps memory safe only for one stream.
        """
        key = stream, program, batch.rows, ctypes.c_int64.from_address(batch.members).value
        if table := self._tables.get(key):
            self._tables.move_to_end(key)
            return table
        length = batch.rows * (program.variant.columns + len(program.variant.scalars))
        length = max(length, _SMALLEST_TABLE_WORDS)
        while self._tables and self._table_words + length > MOST_TABLE_WORDS:
            self._table_words -= len(self._tables.popitem(last=False)[1].copy)
        table = self._tables[key] = _Table(self.runtime, length)
        self._table_words += length
        return table

    def launch(self, work: Sequence[tuple[Program, Batch]]) -> None:
        """All memory is allocated first, so running out of it leaves every weight as it was."""
        runtime = self.runtime
        with runtime.current_stream() as stream:
            tables = [self._table(stream, program, batch) for program, batch in work]
            for table, (_, batch) in zip(tables, work, strict=True):
                table.update(runtime, batch)
            # The batches run one after another, so they can share it.
            size = WORD * max(batch.scratch for _, batch in work)
            scratch = runtime.allocate(size) if size else None
            scratch_address = 0 if scratch is None else scratch.data_ptr()
            for table, (program, batch) in zip(tables, work, strict=True):
                for name, entry in program.entries.items():
                    if groups := getattr(batch, name):
                        runtime.run(entry, groups, (table.address, batch.rows, scratch_address))
