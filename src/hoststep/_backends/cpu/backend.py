"""The CPU's back end: chooses and compiles the loops for a row, and hands it to the driver."""

import torch

from hoststep._backends.cpu import carrying, driver, launch, lines, loops, strided, sweep
from hoststep._backends.cpu.records import CpuRecord, Route
from hoststep._backends.cpu.targets import choose_target, requested_target
from hoststep._backends.row import Record, Row, Work
from hoststep._backends.words import doubles, start_of
from hoststep._ir import CHUNK


class CpuBackend:
    follows_picks = True

    def serves(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def prepare(self, row: Row) -> Record:
        kernel, strides, target = row.kernel, row.strides, choose_target(requested_target())
        if not kernel.stores and not kernel.results:
            return Record()
        steps = sweep.steps_in_place(row)
        gathers = bool(strides) and not steps
        chunks = -(-row.elements // CHUNK)
        fits = not gathers and chunks <= carrying.MOST_CHUNKS
        carries = fits and carrying.split(kernel) is not None
        functions = loops.compiled(kernel, target, carries, steps)

        record = lines.record_for(row) if kernel.by_line else CpuRecord()
        record.arrays = ()
        if kernel.by_line:
            record.route, record.first_sweep = Route.BY_LINE, functions["tile"]
        elif kernel.reductions:
            record.route = Route.TWICE if kernel.stores_wait else Route.REDUCING
            record.first_sweep, record.second_sweep = functions["sums"], functions.get("stores", 0)
            record.partials_each = len(kernel.reductions)
            record.arrays = (sums := doubles(record.partials_each * (1 + chunks)),)
            record.totals = start_of(sums)
            record.partials = record.totals + 8 * record.partials_each
        else:
            record.route, record.first_sweep = Route.STORING, functions["stores"]
        record.finish = functions.get("finish", 0)
        record.first_stores = bool(kernel.stores) and not kernel.stores_wait
        if strides:
            description = strided.describe(kernel, strides, target if gathers else None)
            record.arrays += (description,)
            record.strides, record.gathers = start_of(description), gathers
        partials = max(lines.PARTIAL_ROOM, record.partials_each) if kernel.by_line else 0
        launch.reserve(len(kernel.buffers) * gathers, carries, partials)
        return record

    def launch(self, listed: int, count: int) -> None:
        shop = launch.workshop()
        shop.call(shop.address, listed, count, Work.KERNELS | driver.PASS_OVER_OTHERS, 1.0)
