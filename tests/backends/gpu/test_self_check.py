"""The self-check passes a right GPU, and stops a wrong one before a weight is written."""

import json
import re

import pytest
import torch

import hoststep
from hoststep._backends import Row, Strides
from hoststep._backends.gpu.cuda.runtime import CudaRuntime
from hoststep._cli import main
from hoststep._cli.report import findings, gpus
from hoststep._formats import ScaledBytes
from hoststep._ir import I32, Buffer, Kernel, constant, line_sum, sqrt, tensor_sum
from tests.backends.gpu.machines import simulated

GPU = torch.device("cuda", 0)
X, Y = Buffer("x", torch.float32), Buffer("y", torch.float32)
TOTAL, OPEN = Buffer("total", torch.float64), Buffer("open", torch.float64, uniform=True)
BYTES = ScaledBytes(signed=True)

STORING = Kernel("storing", [X, Y], {X: X.load() * Y.load() + Y.load()})
GATED = Kernel("gated", [X, Y, OPEN], STORING.stores, gate=OPEN.load().equals(0.0))
SUM = Kernel("sum", [X, TOTAL], {}, {TOTAL: tensor_sum(X.load())})
DOWN = Kernel("down", [X, TOTAL], {}, {TOTAL: line_sum(X.load(), "height")})
_ROOTS = BYTES.write("root", sqrt(X.load()), constant(9, I32))
ROOTS = Kernel("roots", [X, *_ROOTS], _ROOTS)


def last(pattern, replacement):
    """A GPU that gets one instruction wrong."""

    def edit(text):
        *_, found = re.finditer(pattern, text)
        return text[: found.start()] + found.expand(replacement) + text[found.end() :]

    return edit


FAULTS = {
    "arithmetic": (STORING, last(r"add\.rn\.f32", "sub.rn.f32"), "in x,"),
    "behind a gate": (GATED, last(r"add\.rn\.f32", "sub.rn.f32"), "in x,"),
    "an unaligned store": (STORING, last(r"st\.global\.[bf]32.*", ""), "in x,"),
    "a wide store": (STORING, last(r"st\.global\.v4.*", ""), "in x,"),
    "a block's maximum": (ROOTS, last(r"(shfl\.sync\.bfly\.b32.*), 1, 31", r"\1, 2, 31"), "root_"),
    "finishing a sum": (SUM, last(r"add\.rn\.f64", "sub.rn.f64"), "in total,"),
    "finishing a column": (DOWN, last(r"add\.rn\.f64", "sub.rn.f64"), "in total,"),
}


def prepare(kernel, strides=None):
    return Row(kernel, 0, strides, GPU, plane=(1, 1) if kernel.by_line else None)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_instruction_is_caught(fault):
    kernel, edit, where = FAULTS[fault]
    with simulated(checking=True) as driver:
        driver.edit_ptx = edit
        with pytest.raises(RuntimeError, match=f"does not give the CPU's bits.*{where}"):
            prepare(kernel)


def test_a_write_beside_the_buffers_is_caught(monkeypatch):
    monkeypatch.setattr(
        CudaRuntime, "fetch", lambda _, x: x.cpu().index_fill(0, torch.tensor(0), 1)
    )
    with simulated(checking=True), pytest.raises(RuntimeError, match="memory beside its buffers"):
        prepare(STORING)


def test_it_runs_once_for_each_kernel_walk_and_device():
    picked = Strides((4, 2), ((1, 4), (0, 1)), (64, 0))
    with simulated(checking=True, devices=2) as driver:
        for _ in range(2):
            prepare(STORING), prepare(STORING, picked), prepare(DOWN)
            Row(STORING, 7, None, torch.device("cuda", 1))
        assert driver.counts.modules == driver.counts.calls["cuMemcpyDtoHAsync_v2"] == 4


def test_the_bits_of_a_nan_raise_no_false_alarm(cuda):
    """The root of a negative number is NaN, whose sign differs from x86's and goes into a code."""
    with cuda(checking=True) as device:
        Row(ROOTS, 0, None, device)


def test_a_step_on_a_wrong_gpu_raises_each_time_and_writes_nothing():
    with simulated(checking=True) as driver:
        weights = [torch.ones(3, device=place) for place in ("cpu", GPU)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer, state = hoststep.AdamW(weights), torch.get_rng_state()
        driver.edit_ptx = lambda text: text.replace("sqrt.rn.f32", "abs.f32")
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"Simulated GPU.*weight.*offload=True"):
                optimizer.step()
        assert [weight.tolist() for weight in weights] == [[1.0] * 3] * 2
        assert not any(optimizer.state.values())
        assert torch.equal(torch.get_rng_state(), state)


def test_it_is_blind_to_the_callers_modes(cuda):
    with cuda(checking=True) as device, torch.device(device), torch.inference_mode():
        torch.set_default_dtype(torch.float16)
        try:
            Row(Kernel("modes", ROOTS.buffers, ROOTS.stores), 0, None, device)
        finally:
            torch.set_default_dtype(torch.float32)


@pytest.fixture
def report(monkeypatch, capfd):
    monkeypatch.setattr(findings, "self_check", dict)

    def run(*arguments):
        return main(["report", *arguments]), " ".join(capfd.readouterr().out.split())

    return run


def test_the_report_checks_typical_kernels_on_each_gpu(cuda, report):
    with cuda(checking=True):
        status, text = report("--json")
    found = json.loads(text)["gpus"][0]
    assert (status, found["device"], found["unserved"]) == (0, "cuda:0", None)
    assert list(found["self_check"].values()) == [None] * 5


def test_the_report_shows_a_wrong_gpu_and_an_old_one(report, monkeypatch):
    monkeypatch.setattr(gpus, "typical_kernels", lambda: {"right": SUM, "wrong": STORING})
    with simulated(checking=True) as driver:
        driver.edit_ptx = lambda text: text.replace("add.rn.f32", "sub.rn.f32")
        status, text = report()
    assert status == 1
    assert "cuda:0 Simulated GPU: 1 of 2 kernels match the CPU wrong: SelfCheckError" in text
    with simulated(capability=(6, 1)):
        status, text = report()
    assert status == 0
    assert "Simulated GPU: no kernels" in text
    assert "older than sm_75; pass offload=True" in text
