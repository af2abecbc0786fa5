"""The public optimizers on a SYCL device."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import hoststep
from tests.backends.catalogue import assert_same_bits

ROOT = Path(__file__).parents[4]
SHARED = [("oracles",), ("cases", "precision")]  # One process each.


@pytest.mark.gpu
@pytest.mark.skipif(not torch.xpu.is_available(), reason="no xpu device")
def test_steps_are_ordered_with_torchs_work_on_a_side_stream():
    def run(device):
        weight = torch.ones(1 << 22, device=device)
        optimizer = hoststep.AdamW([weight])
        for step in range(20):
            # Each gradient needs the last step's result, and takes the last one's memory.
            weight.grad = None
            weight.grad = weight * 2.0
            optimizer.param_groups[0]["lr"] = 0.01 * step
            optimizer.step()
        return weight.cpu()

    with torch.xpu.stream(torch.xpu.Stream()):
        actual = run("xpu")
    assert_same_bits(actual, run("cpu"))


@pytest.mark.exhaustive
def test_the_shared_optimizer_tests_pass(dpctl):
    # The driver's vectoriser triples the time to compile, and the other tests here cover it.
    environment = os.environ | {"CL_CONFIG_USE_VECTORIZER": "False", "OMP_NUM_THREADS": "1"}
    environment["HOSTSTEP_TARGET"] = "sycl"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not gpu"]

    def run(names):
        files = [f"tests/optim/test_{name}.py" for name in names]
        return subprocess.run(
            command + files, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1200
        )

    with ThreadPoolExecutor() as pool:
        for done in pool.map(run, SHARED):
            print(done.stdout[-8000:], done.stderr[-2000:])
            assert done.returncode == 0
