"""Cuts a loop's body into stages, which run on the same elements at different times.

A core looks only about a hundred instructions ahead. An update is one long chain through a root
and a division, so most of those would be waiting. A stage instead takes what the one before it
left in a small ring some turns ago, and has nothing to wait for. The results are the same bits.
"""

from collections.abc import Callable, Mapping, Sequence

from hoststep._backends.cpu.sweep import Elements, Sweep
from hoststep._backends.cpu.targets import CACHE_LINE
from hoststep._backends.lowering import TYPES
from hoststep._ir import BOOL, Buffer, Value, walk

_LAST_STAGE = 3


class Pipeline:
    """Makes `stores`. What uses a `slow` value comes a stage after it.

    With `first`, the first stage works out those values and stores nothing.
    """

    def __init__(
        self,
        sweep: Sweep,
        stores: Mapping[Buffer, Value],
        slow: Callable[[Value], bool] = lambda _: False,
        first: Sequence[Value] = (),
    ) -> None:
        self._sweep, self._stores, self._least = sweep, stores, int(bool(first))
        values = list(walk([*first, *stores.values()], lambda value: not sweep.varies(value)))
        # Stores come as early as they can, and all else as late, so that little is in the rings.
        ready: dict[Value, int] = {}
        for value in values:
            ready[value] = max((ready.get(x, 0) for x in value.args), default=0) + slow(value)
        due = {b: max(self._least, min(ready.get(v, 0), _LAST_STAGE)) for b, v in stores.items()}
        self._stage_of = stage_of = dict.fromkeys(values, _LAST_STAGE)
        for value, stage in [*((v, due[b]) for b, v in stores.items()), *((v, 0) for v in first)]:
            if value in stage_of:
                stage_of[value] = min(stage_of[value], stage)
        for value in reversed(values):
            for argument in filter(stage_of.__contains__, value.args):
                stage_of[argument] = min(
                    stage_of[argument], max(0, stage_of[value] - slow(argument))
                )
        self._due = {b: max(stage, stage_of.get(b.load(), 0)) for b, stage in due.items()}
        self.stages = 1 + max(self._due.values(), default=self._least)
        self._parts = [self._part(stage) for stage in range(self.stages)]
        self._rings: dict[Value, str] = {}
        self._length = 0

    def _part(self, stage: int) -> tuple[list[Value], list[Value]]:
        """What a stage takes from the rings, and what it loads."""
        given = []

        def is_at_hand(value: Value) -> bool:
            # A vector of conditions has no cheap form in memory. Loads stay good until a store.
            again = value.type is BOOL or (value.op == "load" and stage <= self._least)
            if is_given := self._stage_of.get(value, stage) < stage and not again:
                given.append(value)
            return is_given or value not in self._stage_of

        own = [value for value, its in self._stage_of.items() if its == stage]
        own += [self._stores[buffer] for buffer, its in self._due.items() if its == stage]
        return given, [value for value in walk(own, is_at_hand) if value.op == "load"]

    def make_rings(self, elements: int) -> None:
        """For so many elements between the first stage and the last."""
        self._length = length = 1 << (elements - 1).bit_length()
        self._rings = {
            value: self._sweep.code.variable(
                f"[{length} x {TYPES[value.type]}], align {CACHE_LINE}"
            )
            for value in dict.fromkeys(value for given, _ in self._parts for value in given)
        }

    def run(self, stage: int, start: str, position: str, width: int) -> Elements:
        """On `width` elements from `start + position`, which is a multiple of that."""
        sweep, code, (given, loads) = self._sweep, self._sweep.code, self._parts[stage]
        lanes = Elements(sweep, code.integer("add", start, position), width)
        in_ring = code.integer("and", position, self._length - 1)

        def place(value: Value) -> str:
            return f"ptr {code.element(TYPES[value.type], self._rings[value], in_ring)}, align 4"

        if not stage:
            sweep.prefetch(lanes.index, width)
        for value in given:
            lanes.know(value, code.let(f"load {lanes.type(value.type)}, {place(value)}"))
        for load in loads:  # Before any store can change what they see.
            lanes[load]
        for value in self._rings:
            if self._stage_of[value] == stage:
                code.do(f"store {lanes.type(value.type)} {lanes[value]}, {place(value)}")
        for buffer, due in self._due.items():
            if due == stage:
                sweep.write(buffer, lanes, self._stores[buffer])
        return lanes
