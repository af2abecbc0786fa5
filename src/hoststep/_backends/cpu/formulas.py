"""Compiles the arithmetic that comes before a kernel: from options and step counts to scalars."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import choose_target
from hoststep._backends.llvm_text import Function, module
from hoststep._backends.lowering import Lanes
from hoststep._ir import Value, reachable

GRAD_FACTOR = "grad.factor"
"""The named scalar that a launch gives to all of its rows. No option's name can have a dot."""


@dataclass(frozen=True, eq=False)
class Formulas:
    """Their named scalars are `own`, `options`, `cells` and GRAD_FACTOR, in that order."""

    options: tuple[str, ...]
    own: tuple[str, ...]
    results: tuple[Value, ...]
    cells: dict[str, Value]
    """A cell is one float32 that outlives the step, such as its count. These are the new values."""
    fault: Value
    """Anything but zero refuses the step."""
    wide_cells: frozenset[str] = frozenset()
    """The cells that are float64."""


def _write_cells(formulas: Formulas) -> Function:
    code = Function(jit.header("void", "write_cells", "ptr %cells, ptr %results"))
    for place, name in enumerate(formulas.cells):
        new = f"double {code.read('double', '%results', len(formulas.results) + place)}"
        if name not in formulas.wide_cells:
            new = f"float {code.let(f'fptrunc {new} to float')}"
        code.do(f"store {new}, ptr {code.read('ptr', '%cells', place)}, align 1")
    return code


def source(formulas: Formulas) -> str:
    """@formulas writes the results, then the cells' new values, and returns the fault.

    @write_cells puts those values in their cells.
    """
    parameters = "ptr %options, ptr %own, ptr %cells, double %grad_factor, ptr %results"
    code = Function(jit.header("double", "formulas", parameters))

    def leaf(lanes: Lanes, value: Value) -> str:
        name = value.attr
        if value.op == "libm":
            return code.call("double", name, *(("double", lanes[x]) for x in value.args))
        for names, base in (formulas.own, "%own"), (formulas.options, "%options"):
            if name in names:
                return code.read("double", base, names.index(name))
        if name in formulas.cells:
            cell = code.read("ptr", "%cells", list(formulas.cells).index(name))
            if name in formulas.wide_cells:
                return code.let(f"load double, ptr {cell}, align 1")
            return code.let(f"fpext float {code.let(f'load float, ptr {cell}, align 1')} to double")
        if name != GRAD_FACTOR:
            raise ValueError(f"a formula reads {name!r}, which is not among its numbers")
        return "%grad_factor"

    lanes = Lanes(code, 1, native_half=False, leaf=leaf)
    for place, result in enumerate([*formulas.results, *formulas.cells.values()]):
        code.write("double", lanes[result], "%results", place)
    code.ending = f"ret double {lanes[formulas.fault]}"
    return module(code, _write_cells(formulas))


@cache
def compiled(formulas: Formulas) -> dict[str, int]:
    calls = reachable([*formulas.results, *formulas.cells.values(), formulas.fault], "libm")
    libm = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    jit.link(libm, {call.attr for call in calls})
    return jit.load(source(formulas), choose_target("generic"), jit.Effort.LEAST)
