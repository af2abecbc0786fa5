"""The PTX is exact, moves 128 bits at a time, and assembles for old and new GPUs."""

import re
from contextlib import contextmanager
from itertools import cycle

import pytest
import torch

from hoststep._backends import Strides
from hoststep._backends.gpu.cuda.ptx import ptx
from hoststep._backends.gpu.layout import Variant, describe_strides
from hoststep._cli import main
from hoststep._cli.report.kernels import typical_kernels
from hoststep._kernels import update_kernel
from tests.backends.catalogue import SAMPLES
from tests.backends.cpu.reducing import SCALED_LINES, SCALING
from tests.backends.gpu.jobs import Job, assert_as_on_cpu
from tests.backends.gpu.machines import simulated
from tests.backends.gpu.test_kernels import NARROWING
from tests.backends.gpu.toolkit import assemble

GPUS = "sm_75", "sm_90", "sm_120"
INEXACT = r"\.approx|\.ftz|div\.full|(fma|mad)\.r.\.f32|\b(add|sub|mul)\.f(32|64)"
"""The last are those with no rounding mode, which ptxas may fuse."""


def assert_assembles(text, gpu, folder):
    assert not re.search(INEXACT, text)
    usage = assemble(text, gpu, folder)
    assert set(usage) == set(re.findall(r"\.entry (\w+)", text))
    assert {(each.spilled_bytes, each.stack_bytes) for each in usage.values()} == {(0, 0)}


@pytest.mark.parametrize("gpu", GPUS)
def test_the_report_prints_modules_that_assemble_without_a_spill(gpu, tmp_path, capsys):
    assert main(["report", "--ptx"]) == 0
    comments, *modules = re.split(r"(?m)^(?=\.version)", capsys.readouterr().out)
    assert all(line.startswith("//") for line in comments.splitlines() if line)
    assert len(modules) == len(typical_kernels())
    for text in modules:
        assert text.startswith(".version 6.3\n.target sm_75")
        assert re.search(r"ld\.global(\.nc)?\.v(4\.[bfu]32|2\.[bfu]64)", text)
        assert_assembles(text, gpu, tmp_path)


@pytest.mark.exhaustive
def test_every_format_and_every_walk_assembles_without_a_spill(tmp_path):
    by_line = (None, (0, 1, 7), (1, 0, 9))
    variants = [
        *(Variant(update_kernel(update)) for update in SAMPLES.values()),
        describe_strides(SCALING, Strides((9, 7, 2), by_line))[0],
        describe_strides(SCALED_LINES, Strides((9, 7, 2), by_line + (None,) * 4))[0],
        describe_strides(NARROWING, Strides((9, 7), ((1, 9), (7, 1)), (64, 0)))[0],
    ]
    for variant, gpu in zip(variants * 2, cycle(GPUS), strict=False):
        assert_assembles(ptx(variant), gpu, tmp_path)


def test_the_checks_see_a_spill_and_a_fused_product(tmp_path):
    text = ptx(Variant(typical_kernels()["AdamW, bfloat16 weights, int8 state, clipping"]))
    cramped = re.sub(r"\)\s*(\.maxntid[^{]*)?\{", ") .maxnreg 24 {", text, count=1)
    for wrong in cramped, text.replace("mul.rn.f32", "mul.f32", 1):
        with pytest.raises(AssertionError):
            assert_assembles(wrong, "sm_90", tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_aligned_tensors_move_128_bits_at_a_time(dtype):
    name = {torch.float32: "AdamW, float32 weights"}.get(dtype, "norm of bfloat16 gradients")
    kernel, size, counts = typical_kernels()[name], 4096, []
    tensors = [torch.rand(size).to(dtype) for _ in kernel.walked]

    @contextmanager
    def counting():
        with simulated() as driver:
            yield torch.device("cuda")
            counts.append(driver.counts)

    assert_as_on_cpu(counting, [Job(kernel, (size,), tensors, dict.fromkeys(kernel.scalars, 0.5))])
    vectors = size * dtype.itemsize // 16
    assert counts[0].loads[16] == vectors * len(kernel.walked)
    assert counts[0].stores[16] == vectors * len(kernel.stores)
