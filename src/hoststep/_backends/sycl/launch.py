"""Lays rows out as the entry points read them, and launches each kernel over all of its rows."""

import ctypes
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from hoststep._backends.cpu.driver import Work
from hoststep._backends.strides import Strides
from hoststep._backends.sycl.programs import entry_points
from hoststep._backends.sycl.queues import current_queue, upload
from hoststep._backends.sycl.records import CHUNK, GROUP, scalar_slots
from hoststep._ir import F32, F64, I32, Kernel, Type

if TYPE_CHECKING:
    from hoststep._backends.row import Row


def _float32(number: float) -> ctypes.c_float | ctypes.c_uint32:
    if not abs(number) < 2.0**-126:
        return ctypes.c_float(number)
    # The bits of a subnormal, which a cast would lose after torch.set_flush_denormal(True).
    return ctypes.c_uint32(round(abs(number) * 2.0**149) | (math.copysign(1, number) < 0) << 31)


_AS_C_VALUE: dict[Type, Callable[[float], Any]] = {
    F64: ctypes.c_double,
    F32: _float32,
    I32: lambda number: ctypes.c_uint32(int(number)),
}


class _Batch(NamedTuple):
    """The rows of one kernel."""

    kernel: Kernel
    first_record: int
    rows: int
    chunks: int
    first_partial_sum: int


def prepare(kernel: Kernel, device: torch.device) -> None:
    """Compiles now, so that a launch cannot fail for it."""
    with current_queue(device) as queue:
        entry_points(kernel, queue.sycl_context, queue.sycl_device)


def _describe(strides: Strides) -> list[int]:
    words = []
    for dim, size in enumerate(strides.sizes):
        plain = math.prod(strides.sizes[:dim])
        words += [size, *(steps[dim] if steps else plain for steps in strides.of_buffers)]
    return words


def _pack_scalars(kernel: Kernel, numbers: Sequence[float]) -> Sequence[int]:
    by_source = dict(zip(kernel.scalars, numbers, strict=False))
    slots = (_AS_C_VALUE[type](by_source[source]) for source, type in scalar_slots(kernel))
    return array("Q", b"".join(bytes(slot).ljust(8, b"\0") for slot in slots))


def _lay_out(rows: Sequence["Row"]) -> tuple[list[int], list[_Batch], int]:
    """The table's words, its batches, and how many partial sums they make."""
    members: dict[Kernel, list[tuple[Row, int]]] = defaultdict(list)
    sums = 0
    for row in rows:
        members[row.kernel].append((row, sums))
        sums += len(row.sums)
    words: list[int] = []
    batches, partial_sums = [], 0
    for kernel, of_kernel in members.items():
        records: list[int] = []
        scalars: dict[bytes, int] = {}
        chunk = 0
        for row, first_sum in of_kernel:
            if (numbers := bytes(row.scalars)) not in scalars:
                scalars[numbers] = len(words)
                words += _pack_scalars(kernel, row.scalars)
            start, stop = row.span
            end_chunk = chunk + -(-(stop - start) // CHUNK)
            records += (  # In the order of Field.
                chunk,
                end_chunk,
                start,
                stop,
                row.ordinal,
                row.first_index,
                len(words),
                scalars[numbers],
                first_sum,
                len(row.strides.sizes) if row.strides else 0,
                len(words) + len(kernel.buffers),
            )
            words += row.addresses[: len(kernel.buffers)]
            words += _describe(row.strides) if row.strides else []
            chunk = end_chunk
        batches.append(_Batch(kernel, len(words), len(of_kernel), chunk, partial_sums))
        words += records
        partial_sums += chunk * len(kernel.sums)
    return words, batches, partial_sums


def launch(rows: Sequence["Row"], work: int, device: torch.device) -> None:
    """It waits for the device only to fetch sums. Each launch has its own copy of the table."""
    words, batches, partial_count = _lay_out(rows)
    # Sums travel as integers, which every device can hold.
    known = array("Q", b"".join(bytes(row.sums) for row in rows))
    table = upload(torch.frombuffer(array("Q", words) + known, dtype=torch.int64), device)
    sums, partial_sums = table[len(words) :], table.new_empty(partial_count)
    with current_queue(device) as queue:
        for kernel, first_record, count, chunks, first_partial_sum in batches:
            arguments = (  # In the order of entries.PARAMETERS.
                table.data_ptr(),
                table.data_ptr() + 8 * first_record,
                count,
                table.data_ptr() + 8 * len(words),
                partial_sums.data_ptr() + 8 * first_partial_sum,
            )
            groups = {}
            if work & Work.SUMS and kernel.sums:
                groups = {"partial_sums": chunks, "add_up": count}
            if work & Work.STORES and kernel.stores:
                groups["stores"] = chunks
            entries = entry_points(kernel, queue.sycl_context, queue.sycl_device)
            for name, size in groups.items():
                if size:
                    values = list(map(ctypes.c_uint64, arguments))
                    queue.submit_async(entries[name], values, [size * GROUP], [GROUP])
    if known and (work & Work.KEEP_SUMS or not work & Work.STORES):
        found = iter(sums.cpu().view(torch.float64).tolist())
        for row in rows:
            for place in range(len(row.sums)):
                row.sums[place] = next(found)
