"""The native probe's check that no written tensor shares memory with another."""

from hoststep._backends.llvm_text import Function
from hoststep._probe.native.objects import (
    function,
)
from hoststep._probe.records import (
    TableRecord,
    Verdict,
)

_PAIR = "<2 x i64>"


def _sorted_spans(code: Function, spans: str, count: str) -> str:
    """A merge sort by first byte, with no branch that depends on an address."""
    source, merged = (
        code.variable("ptr", spans),
        code.variable("ptr", code.element(_PAIR, spans, count)),
    )
    width = code.variable("i64", 1)
    with code.forever() as done:
        half, old, new = code.read("i64", width), code.read("ptr", source), code.read("ptr", merged)
        code.leave_unless(code.integer("icmp slt", half, count), done)
        whole = code.integer("shl", half, 1)
        with code.loop(0, count, whole) as first:
            middle, end = (
                code.smaller(code.integer("add", first, n), count) for n in (half, whole)
            )
            left, right = code.variable("i64", first), code.variable("i64", middle)
            with code.loop(first, end) as place:
                one, other = code.read("i64", left), code.read("i64", right)
                # Reading one pair past the end stays inside the room, and its value is not used.
                starts = (
                    code.read("i64", code.element(_PAIR, old, index)) for index in (one, other)
                )
                in_order = code.either(
                    code.integer("icmp ule", *starts), code.integer("icmp eq", other, end)
                )
                from_left = code.let(
                    f"zext i1 {code.both(code.integer('icmp slt', one, middle), in_order)} to i64"
                )
                from_right = code.integer("xor", from_left, 1)
                taken = code.integer(
                    "add",
                    code.integer("mul", one, from_left),
                    code.integer("mul", other, from_right),
                )
                span = code.let(f"load {_PAIR}, ptr {code.element(_PAIR, old, taken)}, align 8")
                code.do(f"store {_PAIR} {span}, ptr {code.element(_PAIR, new, place)}, align 8")
                code.increase(left, from_left)
                code.increase(right, from_right)
        code.write("ptr", new, source)
        code.write("ptr", old, merged)
        code.write("i64", whole, width)
    return code.read("ptr", source)


def _ends(code: Function, spans: str, index: str) -> tuple[str, str, str]:
    """A span's first byte, its end, and whether it is written."""
    span = code.element(_PAIR, spans, index)
    marked = code.read("i64", span, 1)
    start = code.integer("and", code.read("i64", span), 2**63 - 1)  # Its end has lost that bit.
    return start, code.integer("lshr", marked, 1), code.let(f"trunc i64 {marked} to i1")


def _sort_written(code: Function, spans: str) -> None:
    """They are usually the last step's, which are in order already."""
    room = code.get("%table", TableRecord.room)
    written = code.element(_PAIR, spans, room)
    found, changes = code.variable("i64", 0), code.variable("i64", 0)
    with code.loop(0, "%count") as index, code.when(_ends(code, spans, index)[2]):
        old, new = (
            code.element(_PAIR, written, code.increase(found)),
            code.element(_PAIR, spans, index),
        )
        for word in range(2):
            change = code.integer("xor", code.read("i64", old, word), code.read("i64", new, word))
            code.write("i64", code.integer("or", code.read("i64", changes), change), changes)
            code.write("i64", code.read("i64", new, word), old, word)
    count, before = code.read("i64", found), code.get("%table", TableRecord.sorted_count)
    changed = code.integer("icmp ne", code.read("i64", changes), 0)
    with code.when(code.either(changed, code.integer("icmp ne", count, before))):
        code.set("%table", TableRecord.sorted_count, -1)
        copy = code.element(_PAIR, written, room)
        with code.loop(0, code.integer("shl", count, 1)) as word_index:
            code.write("i64", code.read("i64", written, word_index), copy, word_index)
        ordered = _sorted_spans(code, copy, count)
        with code.loop(1, count) as index:
            start, end = (
                _ends(code, ordered, index)[0],
                _ends(code, ordered, code.integer("sub", index, 1))[1],
            )
            code.give_back(code.integer("icmp ult", start, end), f"i64 {Verdict.TANGLED}")
        code.set("%table", TableRecord.sorted, ordered, "ptr")
        code.set("%table", TableRecord.sorted_count, count)


def check_overlap() -> Function:
    code = function("check_overlap", "ptr %table, i64 %count")
    spans = code.get("%table", TableRecord.spans, "ptr")
    _sort_written(code, spans)
    ordered, total = (
        code.get("%table", TableRecord.sorted, "ptr"),
        code.get("%table", TableRecord.sorted_count),
    )
    code.give_back(code.integer("icmp eq", total, 0), "i64 0")
    with code.loop(0, "%count") as index:
        start, end, written = _ends(code, spans, index)
        with code.when(code.let(f"xor i1 {written}, true")):
            last, left = code.variable("i64", 0), code.variable("i64", total)
            with code.forever() as found:  # The last written span that starts before this one ends.
                half = code.integer("lshr", code.read("i64", left), 1)
                code.leave_unless(code.integer("icmp sgt", half, 0), found)
                middle = code.integer("add", code.read("i64", last), half)
                gap = code.integer("sub", _ends(code, ordered, middle)[0], end)
                code.increase(last, code.integer("and", code.integer("ashr", gap, 63), half))
                code.increase(left, code.integer("sub", 0, half))
            other_start, other_end, _ = _ends(code, ordered, code.read("i64", last))
            meets = code.both(
                code.integer("icmp ult", other_start, end),
                code.integer("icmp ult", start, other_end),
            )
            code.give_back(meets, f"i64 {Verdict.TANGLED}")
    code.ending = "ret i64 0"
    return code


def overlap_verdict(code: Function, check: str, table: str, cursor: str) -> str:
    places = code.read("ptr", cursor), code.get(table, TableRecord.spans, "ptr")
    count = code.integer(
        "lshr", code.integer("sub", *(code.let(f"ptrtoint ptr {x} to i64") for x in places)), 4
    )
    return code.let(f"call i64 {check}(ptr {table}, i64 {count})")
