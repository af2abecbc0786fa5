"""The native probe's check that no written tensor shares memory with another."""

from hoststep._backends.llvm_text import Function
from hoststep._step.probe.native.objects import (
    function,
)
from hoststep._step.probe.records import (
    Verdict,
)


def _sorted_spans(code: Function) -> str:
    """A merge sort by first byte, with no branch that depends on an address."""
    pair = "<2 x i64>"
    source, merged = (
        code.variable("ptr", "%spans"),
        code.variable("ptr", code.element(pair, "%spans", "%count")),
    )
    width = code.variable("i64", 1)
    with code.forever() as done:
        half, old, new = code.read("i64", width), code.read("ptr", source), code.read("ptr", merged)
        code.leave_unless(code.integer("icmp slt", half, "%count"), done)
        whole = code.integer("shl", half, 1)
        with code.loop(0, "%count", whole) as first:
            middle, end = (
                code.smaller(code.integer("add", first, n), "%count") for n in (half, whole)
            )
            left, right = code.variable("i64", first), code.variable("i64", middle)
            with code.loop(first, end) as place:
                one, other = code.read("i64", left), code.read("i64", right)
                # Reading one pair past the end stays inside the room, and its value is not used.
                starts = (
                    code.read("i64", code.element(pair, old, index)) for index in (one, other)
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
                span = code.let(f"load {pair}, ptr {code.element(pair, old, taken)}, align 8")
                code.do(f"store {pair} {span}, ptr {code.element(pair, new, place)}, align 8")
                code.increase(left, from_left)
                code.increase(right, from_right)
        code.write("ptr", new, source)
        code.write("ptr", old, merged)
        code.write("i64", whole, width)
    return code.read("ptr", source)


def check_overlap() -> Function:
    code = function("check_overlap", "ptr %spans, i64 %count")
    spans, any_reach, written_reach = (
        _sorted_spans(code),
        code.variable("i64", 0),
        code.variable("i64", 0),
    )
    with code.loop(0, "%count") as index:
        span = code.element("[2 x i64]", spans, index)
        start, marked = code.read("i64", span), code.read("i64", span, 1)
        end, written = code.integer("lshr", marked, 1), code.let(f"trunc i64 {marked} to i1")
        reach = code.choose(written, code.read("i64", any_reach), code.read("i64", written_reach))
        start = code.integer("and", start, 2**63 - 1)  # As its end has lost that bit.
        code.give_back(code.integer("icmp ult", start, reach), f"i64 {Verdict.TANGLED}")
        for variable, new in (any_reach, end), (written_reach, code.choose(written, end, 0)):
            larger = code.call(
                "i64", "llvm.umax.i64", ("i64", code.read("i64", variable)), ("i64", new)
            )
            code.write("i64", larger, variable)
    code.ending = "ret i64 0"
    return code


def overlap_verdict(code: Function, spans: str, cursor: str) -> str:
    ends = (code.let(f"ptrtoint ptr {end} to i64") for end in (code.read("ptr", cursor), spans))
    count = code.integer("lshr", code.integer("sub", *ends), 4)
    return code.let(f"call i64 @check_overlap(ptr {spans}, i64 {count})")
