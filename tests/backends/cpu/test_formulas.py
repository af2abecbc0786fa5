"""The compiled arithmetic before a kernel, and the counts that it advances."""

from array import array

import pytest
import torch

from hoststep._backends import Formulas, Numbers, Work, launch
from hoststep._ir import F32, F64, Buffer, Kernel, scalar
from hoststep._placement.binding import bind
from tests.backends.catalogue import GRAD_FACTOR
from tests.backends.cpu import workload
from tests.backends.cpu.workload import KERNELS, STEP, inputs, scalars_of

OUT = Buffer("out", torch.float32)
FILL = Kernel("fill", [OUT], {OUT: scalar("number", F32)})
RATE, FAULT, COUNT = (scalar(name, F64) for name in ("rate", "fault", "count"))
FORMULAS = Formulas(("rate",), ("fault",), (RATE * COUNT,), {"count": COUNT + 1.0}, FAULT)


@pytest.mark.parametrize("name", KERNELS)
def test_every_rules_scalars_are_the_interpreters(name, monkeypatch):
    rows, count = [], torch.tensor([STEP - 1.0])
    monkeypatch.setattr(workload, "launch", lambda listed, *_: rows.extend(listed))
    workload.run_with_formulas(KERNELS[name], inputs(name, (1,)), count)
    assert not launch(rows, Work.SCALARS | Work.CELLS, GRAD_FACTOR)
    # torch has a pow of its own, and 1 - beta**step magnifies its last bit.
    assert rows[0].scalars.tolist() == pytest.approx([*scalars_of(name).values(), STEP], rel=1e-10)
    assert count.item() == STEP


@pytest.mark.parametrize(
    ("work", "faults", "result", "values", "counts"),
    [
        (Work.STEP, (0, 0, 0), 0, [0.5, 1, 1.5], [2, 3, 4]),
        (Work.STEP & ~Work.CELLS, (0, 0, 0), 0, [0.5, 1, 1.5], [1, 2, 3]),
        (Work.SCALARS, (0, 0, 0), 0, [0, 0, 0], [1, 2, 3]),
        (Work.STEP, (0, -1, 1), 2, [0, 0, 0], [1, 2, 3]),
        (Work.STEP, (0, 0, float("nan")), 3, [0, 0, 0], [1, 2, 3]),
    ],
)
def test_only_the_work_asked_for_is_done_and_none_after_a_fault(
    work, faults, result, values, counts
):
    out, cells, rows = torch.zeros(3), torch.tensor([1.0, 2.0, 3.0]), []
    for element, cell, fault in zip(out, cells, faults, strict=True):
        numbers = Numbers(FORMULAS, array("d", [0.5]), array("d", [fault]))
        rows.append(bind(FILL, [element], numbers=numbers))
        rows[-1].addresses[1] = cell.data_ptr()
    assert launch(rows, work) == result
    assert (out.tolist(), cells.tolist()) == (values, counts)


def test_a_wide_cell_counts_beyond_fp32():
    cells = {"count": COUNT + 1.0, "rate": RATE + 1.0}
    formulas = Formulas((), ("fault",), (COUNT,), cells, FAULT, frozenset(["count"]))
    out, wide, narrow = torch.zeros(1), torch.tensor(2.0**24).double(), torch.tensor([2.0**24, 5])
    row = bind(FILL, [out], numbers=Numbers(formulas, array("d"), array("d", [0])))
    row.addresses[1], row.addresses[2] = wide.data_ptr(), narrow.data_ptr()
    launch([row], Work.STEP)
    assert (out.item(), wide.item(), narrow.tolist()) == (2**24, 2**24 + 1, [2**24, 5])
