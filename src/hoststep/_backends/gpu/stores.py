"""The entry point "store": a group takes a tile of one row, and each thread a vector at a time."""

from hoststep._backends.gpu.entry import Dialect, Entry, OwnRow
from hoststep._backends.gpu.layout import GROUP, TILE, Variant
from hoststep._backends.gpu.vectors import WIDEST_MOVE, Vector
from hoststep._backends.lowering import stored_type
from hoststep._ir import BLOCK, Value


def vector_length(variant: Variant) -> int:
    """The widest plain buffer moves 128 bits a thread, so a warp's accesses leave no gaps.

    A block must fit in a warp, and more than eight elements would take too many registers.
    """
    plain = set(variant.kernel.walked) - {buffer for buffer, _ in variant.spacings}
    widest = max((buffer.dtype.itemsize for buffer in plain), default=4)
    return min(max(WIDEST_MOVE // widest, 4), 8)


def _store_vector(code: Entry, variant: Variant, vector: Vector) -> None:
    kernel, maxima = variant.kernel, dict[Value, str]()
    vector.load(kernel.stores.values())
    elements = vector.elements(maxima)
    for peak in kernel.maxima:
        largest = "0"
        for place, lanes in enumerate(elements):
            size = code.choose(vector.has(place), lanes[peak.args[0]], 0, "i32")
            largest = code.larger(largest, size)
        maxima[peak] = code.largest_among(largest, BLOCK // vector.length)
    vector.store(
        {
            buffer: [lanes.to_stored(value, buffer) for lanes in elements]
            for buffer, value in kernel.stores.items()
            if not buffer.per_block
        }
    )
    if per_block := [buffer for buffer in kernel.stores if buffer.per_block]:
        stored = [elements[0].to_stored(kernel.stores[buffer], buffer) for buffer in per_block]
        code.sync_warp()  # The block's other threads must have loaded the old values.
        leads = code.integer("icmp eq", code.integer("and", vector.first, BLOCK - 1), 0)
        with code.when(code.both(leads, vector.has(0))):
            for buffer, value in zip(per_block, stored, strict=True):
                code.put(stored_type(buffer), value, vector.address(buffer), buffer.dtype.itemsize)


def store(dialect: Dialect, variant: Variant) -> Entry:
    code, kernel, length = dialect("store"), variant.kernel, vector_length(variant)
    row = OwnRow(code, variant, "store")
    for slot, total in enumerate(variant.across if kernel.stores_wait else ()):
        row.known[total] = code.fetch("double", code.offset(row.scratch, slot))
    start = code.offset(row.start, row.group, TILE)
    stop = code.smaller(code.integer("add", start, TILE), row.stop)
    is_open = "true" if kernel.gate is None else row.lanes()[kernel.gate]
    with code.when(is_open), code.loop(start, stop, GROUP * length) as turn:
        first = code.offset(turn, code.thread, length)
        remaining = code.integer("sub", stop, first)
        _store_vector(code, variant, Vector(row, length, first, remaining, even=True))
    return code
