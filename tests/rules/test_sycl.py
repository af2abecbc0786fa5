"""Rules with stages, and sparse steps, on the SYCL back end against the CPU's."""

import pytest
import torch

from tests.backends.sycl.conftest import sycl  # noqa: F401
from tests.optim.catalogue import BF16, F32, INT8, assert_near, parameters, snapshot, train, weight
from tests.rules.catalogue import BY_NAME, matrices
from tests.rules.test_sparse import follow_the_formula

pytestmark = pytest.mark.usefixtures("sycl")


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "Staged", "NAdam"])
def test_a_rule_gives_what_it_gives_on_the_cpu(name, monkeypatch):
    shapes = [(9, 31), (517, 611) if name == "Adafactor" else (20, 7)]
    there = train(BY_NAME[name](matrices(F32, shapes), ema_decay=0.5), range(2))
    monkeypatch.delenv("HOSTSTEP_TARGET")
    here = train(BY_NAME[name](matrices(F32, shapes), ema_decay=0.5), range(2))
    if name in ("Muon", "NAdam"):  # They have no sums, whose order differs.
        assert snapshot(there) == snapshot(here)
    for param, other in zip(parameters(there), parameters(here), strict=True):
        assert_near(param, other)


@pytest.mark.parametrize(
    ("name", "dtype", "state_dtype"),
    [("SparseAdam", BF16, None), ("Adagrad", F32, INT8), ("RowwiseAdagrad", F32, None)],
    ids=str,
)
def test_sparse_rows(name, dtype, state_dtype):
    param = weight(torch.randn(30, 5), dtype=dtype)
    follow_the_formula(name, param, 0.02 if state_dtype else 2e-6, state_dtype=state_dtype)
