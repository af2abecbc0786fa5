"""The entry points "reduce" and "finish", which add in the order that `_ir.kernel` lays down.

"reduce" takes the chunks of lines and the bands of columns. Where a line or a column has several,
it leaves their results in scratch memory, and "finish" combines those. There are no atomics.

Across, a team of SUM_LANES threads takes a chunk. Its threads load neighbouring elements, as wide
as they can, and then trade terms through shared memory so that each gets those of its own lane.
Down, each thread takes a few neighbouring columns of a band.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hoststep._backends.gpu.entry import Dialect, Entry, Operand, OwnRow
from hoststep._backends.gpu.layout import COLUMNS_PER_THREAD, GROUP, TEAMS, Cuts, Variant
from hoststep._backends.gpu.vectors import Vector
from hoststep._backends.lowering import TYPES
from hoststep._ir import BAND, CHUNK, F32, SUM_LANES, Value, reachable

_LENGTH = 8
"""Terms that a team's thread brings at each turn."""
_TURN = _LENGTH * SUM_LANES
_PADDED = GROUP + 2
"""The distance between a thread's terms in shared memory. It keeps a warp's reads in 32 banks."""
_MINUS_INFINITY = "0xFFF0000000000000"


def _is_widened(value: Value) -> bool:
    return value.op == "convert" and value.args[0].type is F32


class _Reduction:
    """One reduction's arithmetic. A term travels as fp32 wherever that loses nothing."""

    def __init__(self, row: OwnRow, value: Value) -> None:
        self._row, self._code, self.value = row, row.code, value
        self._is_sum, term = value.op.endswith("sum"), value.args[0]
        self._squares = self._is_sum and term.op == "mul" and term.args[0] is term.args[1]
        self._squares = self._squares and _is_widened(term.args[0])
        term = term.args[0] if self._squares else term
        self.term = term.args[0] if _is_widened(term) else term
        self.type = TYPES[self.term.type]
        self.nothing = "0.0" if self._is_sum else _MINUS_INFINITY
        """The result for no elements. A sum from 0.0 is never -0.0, so 0.0 changes none."""

    def start(self) -> str:
        return self._code.variable("double", self.nothing)

    def take_term(self, running: str, term: str, counts: str = "true") -> None:
        code = self._code
        term = code.choose(counts, term, self.nothing, self.type)
        if self.term.type is F32:
            term = code.let(f"fpext float {term} to double")
        if self._squares:  # The square of an fp32 is exact, so fusing it changes no bit.
            operands = (("double", x) for x in (term, term, code.read("double", running)))
            code.write("double", code.call("double", "llvm.fma.f64", *operands), running)
        else:
            self.take(running, term)

    def take(self, running: str, other: str) -> None:
        """Combines a double into the variable `running`."""
        code, own = self._code, self._code.read("double", running)
        if self._is_sum:
            code.write("double", code.let(f"fadd double {own}, {other}"), running)
            return
        is_negative = code.integer("icmp slt", code.let(f"bitcast double {own} to i64"), 0)
        wins_tie = code.both(code.let(f"fcmp oeq double {other}, {own}"), is_negative)
        wins = code.either(code.let(f"fcmp ogt double {other}, {own}"), wins_tie)
        wins = code.either(wins, code.let(f"fcmp uno double {other}, {other}"))
        code.write("double", code.choose(wins, other, own, "double"), running)

    def deliver(self, running: str, place: str) -> None:
        """Writes the finished result of a line or a column, wherever it is wanted."""
        code, row, kernel = self._code, self._row, self._row.variant.kernel
        result = code.read("double", running)
        for buffer, value in kernel.results.items():
            if value is self.value:
                code.put("double", result, code.offset(row.bases[buffer], place))
        if kernel.stores_wait:
            slot = row.variant.across.index(self.value)
            code.put("double", result, code.offset(row.scratch, slot))

    def hand_on(self, running: str, pieces: str, place: str, partial: str) -> None:
        """Delivers the result of an only piece, and leaves any other's at `partial`."""
        code = self._code
        with code.when(code.integer("icmp eq", pieces, 1)):
            self.deliver(running, place)
        with code.when(code.integer("icmp ne", pieces, 1)):
            code.put("double", code.read("double", running), partial)


class _Team:
    """The thread's team. A group's teams take the same turns, since they meet at barriers."""

    def __init__(self, code: Entry, group: str) -> None:
        self._code = code
        self.lane = code.integer("and", code.thread, SUM_LANES - 1)
        self.leads = code.integer("icmp eq", self.lane, 0)
        self.number = code.offset(code.integer("udiv", code.thread, SUM_LANES), group, TEAMS)
        self._leader = code.integer("sub", code.thread, self.lane)

    @contextmanager
    def sharing(self, type: str, values: Sequence[str]) -> Iterator[Callable[[Operand], str]]:
        """Lines up the threads' values, one thread's after another's. Yields what reads them."""
        code, each = self._code, len(values)

        def pointer(thread: str, which: Operand) -> str:
            return code.shared(type, each * _PADDED, code.offset(thread, which, _PADDED))

        def read(place: Operand) -> str:
            thread, which = code.divide(place, each)
            owner = code.integer("add", self._leader, thread)
            return code.let(f"load {type}, {pointer(owner, which)}")

        for which, value in enumerate(values):
            code.do(f"store {type} {value}, {pointer(code.thread, which)}")
        code.sync_warp()
        yield read
        code.sync_warp()


class _Sweeps:
    """The code of both entry points, for one group."""

    def __init__(self, code: Entry, variant: Variant, entry: str) -> None:
        self.code, self.row = code, OwnRow(code, variant, entry)
        self.cuts = {name: self.row.geometry[name] for name in Cuts._fields}
        self.across = [_Reduction(self.row, value) for value in variant.across]
        self.down = [_Reduction(self.row, value) for value in variant.down]

    def share_out(
        self, groups_across: str, across: Callable[[str], None], down: Callable[[str], None]
    ) -> Entry:
        code, group = self.code, self.row.group
        if self.across:
            with code.when(code.integer("icmp slt", group, groups_across)):
                across(group)
        if self.down:
            with code.when(code.integer("icmp sge", group, groups_across)):
                down(code.integer("sub", group, groups_across))
        return code

    def _chunk_result(self, slot: int, line: str, chunk: Operand) -> str:
        code, cuts = self.code, self.cuts
        word = code.offset(chunk, code.offset(line, cuts["lines"], slot), cuts["chunks"])
        return code.offset(self.row.scratch, code.integer("add", word, len(self.across)))

    def _band_result(self, slot: int, strip: str, column: str) -> str:
        code, cuts = self.code, self.cuts
        word = code.offset(column, code.offset(strip, cuts["strips"], slot), cuts["width"])
        return code.offset(self.row.scratch, code.integer("add", word, cuts["first_band_word"]))

    def reduce_chunk(self, group: str) -> None:
        code, cuts, team = self.code, self.cuts, _Team(self.code, group)
        line, chunk = code.divide(team.number, cuts["chunks"])
        has_work = code.integer("icmp slt", line, cuts["lines"])
        before = code.integer("mul", chunk, CHUNK)
        length = code.smaller(code.integer("sub", cuts["width"], before), CHUNK)
        length = code.choose(has_work, length, 0)
        start, in_lanes = (
            code.offset(before, line, cuts["width"]),
            code.integer("and", length, -SUM_LANES),
        )
        running = [(each, each.start(), each.start()) for each in self.across]
        with code.loop(0, code.smaller(cuts["width"], CHUNK), _TURN) as done:
            own = code.offset(done, team.lane, _LENGTH)
            first, remaining = code.integer("add", start, own), code.integer("sub", length, own)
            vector = Vector(
                self.row, _LENGTH, first, remaining, not self.row.variant.kernel.by_line
            )
            vector.load(each.term for each in self.across)
            elements = vector.elements()
            for_lanes = code.integer("sub", in_lanes, done)
            ends_here = code.both(team.leads, code.integer("icmp ult", for_lanes, _TURN))
            for each, lane, leftover in running:
                with team.sharing(each.type, [lanes[each.term] for lanes in elements]) as term:
                    for place in range(0, _TURN, SUM_LANES):
                        counts = code.let(f"icmp sgt i32 {code.narrow(for_lanes)}, {place}")
                        each.take_term(lane, term(code.integer("or", team.lane, place)), counts)
                    end = code.integer("sub", length, done)
                    with code.when(ends_here), code.loop(for_lanes, end) as late:
                        each.take_term(leftover, term(late))
        for slot, (each, lane, total) in enumerate(running):
            with (
                team.sharing("double", [code.read("double", lane)]) as of_lane,
                code.when(code.both(team.leads, has_work)),
            ):
                for number in range(SUM_LANES):
                    each.take(total, of_lane(number))
                each.hand_on(total, cuts["chunks"], line, self._chunk_result(slot, line, chunk))

    def finish_line(self, group: str) -> None:
        """The team fetches, so that its leader's additions never wait for memory one by one."""
        code, cuts, team = self.code, self.cuts, _Team(self.code, group)
        line = code.smaller(team.number, code.integer("sub", cuts["lines"], 1))
        leads = code.both(team.leads, code.integer("icmp eq", line, team.number))
        last = code.integer("sub", cuts["chunks"], 1)
        for slot, each in enumerate(self.across):
            total = each.start()
            with code.loop(0, cuts["chunks"], _TURN) as done:
                own = code.offset(done, team.lane, _LENGTH)
                chunks = (code.smaller(code.integer("add", own, n), last) for n in range(_LENGTH))
                fetched = [code.fetch("double", self._chunk_result(slot, line, n)) for n in chunks]
                count = code.smaller(code.integer("sub", cuts["chunks"], done), _TURN)
                with (
                    team.sharing("double", fetched) as of_chunk,
                    code.when(leads),
                    code.loop(0, count) as chunk,
                ):
                    each.take(total, of_chunk(chunk))
            with code.when(leads):
                each.deliver(total, line)

    def reduce_band(self, group: str) -> None:
        code, cuts, count = self.code, self.cuts, COLUMNS_PER_THREAD
        per_strip = code.divide_up(cuts["width"], count)
        strip, column = code.divide(code.offset(code.thread, group, GROUP), per_strip)
        column = code.integer("mul", column, count)
        plane, band = code.divide(strip, cuts["bands"])
        above, beyond = code.integer("mul", band, BAND), code.integer("sub", cuts["width"], column)
        lines = code.smaller(code.integer("sub", cuts["height"], above), BAND)
        start = code.offset(column, code.offset(above, plane, cuts["height"]), cuts["width"])
        terms = [each.term for each in self.down]
        # Loading several lines before using any keeps enough bytes on their way from memory.
        depth = 4 if sum(not load.attr.uniform for load in reachable(terms, "load")) < 2 else 2
        with code.when(code.integer("icmp slt", strip, cuts["strips"])):
            running = [[each.start() for _ in range(count)] for each in self.down]
            with code.loop(0, lines, depth) as done:
                vectors = []
                for line in (code.integer("add", done, ahead) for ahead in range(depth)):
                    exists = code.integer("icmp slt", line, lines)
                    first = code.offset(start, line, cuts["width"])
                    vector = Vector(self.row, count, first, code.choose(exists, beyond, 0), False)
                    vector.load(terms)
                    vectors.append((vector, exists))
                for vector, exists in vectors:
                    for place, lanes in enumerate(vector.elements()):
                        for each, totals in zip(self.down, running, strict=True):
                            each.take_term(totals[place], lanes[each.term], exists)
            for place in range(count):
                own = code.integer("add", column, place)
                result = code.offset(own, plane, cuts["width"])
                with code.when(code.integer("icmp sgt", beyond, place)):
                    for slot, each in enumerate(self.down):
                        partial = self._band_result(slot, strip, own)
                        each.hand_on(running[slot][place], cuts["bands"], result, partial)

    def finish_column(self, group: str) -> None:
        code, cuts = self.code, self.cuts
        result = code.offset(code.thread, group, GROUP)
        plane, column = code.divide(result, cuts["width"])
        first = code.integer("mul", plane, cuts["bands"])
        with code.when(code.integer("icmp slt", result, cuts["columns"])):
            for slot, each in enumerate(self.down):
                total = each.start()
                with code.loop(first, code.integer("add", first, cuts["bands"])) as strip:
                    each.take(total, code.fetch("double", self._band_result(slot, strip, column)))
                each.deliver(total, result)


def reduce(dialect: Dialect, variant: Variant) -> Entry:
    sweeps = _Sweeps(dialect("reduce"), variant, "reduce")
    return sweeps.share_out(sweeps.cuts["groups_across"], sweeps.reduce_chunk, sweeps.reduce_band)


def finish(dialect: Dialect, variant: Variant) -> Entry:
    sweeps = _Sweeps(dialect("finish"), variant, "finish")
    groups_across = sweeps.cuts["finishers_across"]
    return sweeps.share_out(groups_across, sweeps.finish_line, sweeps.finish_column)
