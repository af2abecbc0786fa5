"""The public optimizers on a SYCL device."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import hoststep
import hoststep.deepspeed
from hoststep._backends.sycl import launch
from tests.backends.catalogue import BF16, F16, F32, INT8, assert_same_bits

ROOT = Path(__file__).parents[3]
SHARED = [("oracles",), ("cases", "precision")]  # One process each.

CASES = [
    (hoststep.Adam, F16, {"state_dtype": BF16, "amsgrad": True}),
    (hoststep.AdamW, BF16, {"state_dtype": INT8, "max_grad_norm": 1.0, "undo": True}),
    (hoststep.Adagrad, F32, {"state_dtype": INT8, "initial_accumulator_value": 0.1}),
    (hoststep.Lion, BF16, {"rounding": "stochastic", "skip_nonfinite": True}),
    (hoststep.Lamb, F32, {"max_grad_norm": 1.0}),
    (hoststep.SGD, BF16, {"momentum": 0.9}),
    (hoststep.deepspeed.FusedAdam, BF16, {}),
    (hoststep.deepspeed.FusedLion, F16, {}),
    (hoststep.deepspeed.FusedLamb, F32, {"max_grad_norm": 1.0}),
]


def train(make, dtype, options, device):
    """Four steps, with a checkpoint load in the middle. Returns every tensor that came of them."""
    generator = torch.Generator().manual_seed(0)

    def random(shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    params = [random(shape) for shape in [(), (0,), (130,), (70, 131), (3, 5, 4, 4)]]
    params[-1] = params[-1].contiguous(memory_format=torch.channels_last)

    def build():
        return make([{"params": params[:3], "lr": 0.1}, {"params": params[3:]}], lr=0.01, **options)

    optimizer = build()
    for step in range(4):
        if step == 2:
            saved, optimizer = optimizer.state_dict(), build()
            optimizer.load_state_dict(saved)
        for param in params:
            param.grad = random(param.shape)
        optimizer.step()
    if options.get("undo"):
        optimizer.rollback()
    states = optimizer.state_dict()["state"].values()
    if hasattr(optimizer, "master_weights"):
        params += optimizer.master_weights()
    moments = [value for state in states for value in state.values() if torch.is_tensor(value)]
    return [tensor.cpu() for tensor in (*params, *moments)]


@pytest.mark.parametrize(("make", "dtype", "options"), CASES, ids=[c[0].__name__ for c in CASES])
def test_training_equals_the_cpu_back_ends(make, dtype, options, device, monkeypatch):
    wide = "Lamb" in make.__name__ or options.keys() & {"max_grad_norm", "skip_nonfinite"}
    if wide and device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        pytest.skip("the device has no float64")
    runs, run = [], launch.launch
    monkeypatch.setattr(launch, "launch", lambda *args: runs.append(run(*args)))
    actual = train(make, dtype, options, device)
    assert len(runs) >= 4
    runs.clear()
    monkeypatch.delenv("HOSTSTEP_TARGET", raising=False)
    for one, other in zip(actual, train(make, dtype, options, "cpu"), strict=True):
        assert_same_bits(one, other)
    assert not runs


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
def test_the_shared_optimizer_tests_pass(sycl):
    # The driver's vectoriser triples the time to compile, and the other tests here cover it.
    environment = os.environ | {"CL_CONFIG_USE_VECTORIZER": "False", "OMP_NUM_THREADS": "1"}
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
