"""Sums and maxima, in the order that `_ir/kernel.py` lays down."""

import math

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.records import CpuRecord
from hoststep._backends.llvm_text import Function
from hoststep._backends.lowering import Lanes, literal
from hoststep._backends.row import Record
from hoststep._ir import CHUNK, F32, F64, SUM_LANES, Kernel, Value


def doubles(width: int) -> str:
    return "double" if width == 1 else f"<{width} x double>"


def _suffix(width: int) -> str:
    return "f64" if width == 1 else f"v{width}f64"


def _is_sum(reduction: Value) -> bool:
    return reduction.op.endswith("sum")


def of_nothing(reduction: Value, width: int = 1) -> str:
    number = literal(0.0 if _is_sum(reduction) else -math.inf, F64)
    return number if width == 1 else f"<{', '.join([f'double {number}'] * width)}>"


def join(code: Function, reduction: Value, so_far: str, term: str, width: int = 1) -> str:
    type = doubles(width)
    if _is_sum(reduction):
        return code.let(f"fadd {type} {so_far}, {term}")
    return code.call(type, f"llvm.maximum.{_suffix(width)}", (type, so_far), (type, term))


def take(code: Function, reduction: Value, accumulator: str, lanes: Lanes) -> None:
    """Joins the terms of these elements to the doubles at the address `accumulator`."""
    type, (term,) = doubles(lanes.width), reduction.args
    so_far = code.let(f"load {type}, ptr {accumulator}, align 8")
    is_exact = term.op == "mul" and all(
        factor.op == "convert" and factor.args[0].type is F32 for factor in term.args
    )
    if is_exact and _is_sum(reduction):  # Fusing a product that is exact changes no bit.
        factors = ((type, lanes[factor]) for factor in term.args)
        new = code.call(type, f"llvm.fmuladd.{_suffix(lanes.width)}", *factors, (type, so_far))
    else:
        new = join(code, reduction, so_far, lanes[term], lanes.width)
    code.do(f"store {type} {new}, ptr {accumulator}, align 8")


class Running:
    """The reduction of one chunk, from where it is made: its lanes, and its leftover elements."""

    def __init__(self, code: Function, reduction: Value) -> None:
        self._code, self._reduction = code, reduction
        self._by_width = {
            width: code.variable(doubles(width), of_nothing(reduction, width))
            for width in (1, SUM_LANES)
        }

    def take(self, lanes: Lanes) -> None:
        if lanes.width in self._by_width:
            take(self._code, self._reduction, self._by_width[lanes.width], lanes)
        else:
            self._add_to_leftover(lanes[self._reduction.args[0]], lanes.width)

    def _add_to_leftover(self, terms: str, width: int) -> None:
        """One after another."""
        code, vector = self._code, (doubles(width), terms)
        so_far = code.read("double", self._by_width[1])
        if _is_sum(self._reduction):
            name = f"llvm.vector.reduce.fadd.{_suffix(width)}"
            total = code.call("double", name, ("double", so_far), vector)
        else:
            largest = code.call("double", f"llvm.vector.reduce.fmaximum.{_suffix(width)}", vector)
            total = join(code, self._reduction, so_far, largest)
        code.write("double", total, self._by_width[1])

    def total(self, has_lanes: str = "true") -> str:
        code = self._code
        with code.when(has_lanes):
            lanes = code.read(doubles(SUM_LANES), self._by_width[SUM_LANES])
            self._add_to_leftover(lanes, SUM_LANES)
        return code.read("double", self._by_width[1])


def finish(kernel: Kernel) -> Function:
    """@finish joins a row's chunks in order, for its second sweep and for its results."""
    code, count = Function(jit.header("void", "finish", "ptr %row")), len(kernel.reductions)
    addresses, partials, totals = (
        code.get("%row", field, "ptr")
        for field in (Record.addresses, CpuRecord.partials, CpuRecord.totals)
    )
    running = {each: code.variable("double", of_nothing(each)) for each in kernel.reductions}
    with code.loop(0, code.divide_up(code.get("%row", Record.stop), CHUNK)) as chunk:
        of_chunk = code.element(f"[{count} x double]", partials, chunk)
        for slot, (reduction, total) in enumerate(running.items()):
            term = code.read("double", of_chunk, slot)
            code.write("double", join(code, reduction, code.read("double", total), term), total)
    for slot, total in enumerate(running.values()):
        code.write("double", code.read("double", total), totals, slot)
    for buffer, reduction in kernel.results.items():
        result = code.read("ptr", addresses, kernel.buffers.index(buffer))
        code.write("double", code.read("double", running[reduction]), result)
    return code
