"""What the assembly must and must not contain. It is only read, so every target is built."""

import re
from functools import cache

import pytest
import torch

from hoststep._backends.cpu import jit, loops
from hoststep._backends.cpu.targets import targets_for
from hoststep._kernels import update_kernel
from tests.backends.catalogue import update
from tests.backends.cpu.workload import KERNELS

TARGETS = {
    f"{target.architecture}-{target.name}": target
    for triple in ("x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu")
    for target in targets_for(triple)
}
_NEON = [rf"{op}\s+v\d+\.4s" for op in ("fsqrt", "fdiv", "fmul")]
ARITHMETIC = {
    "x86_64-avx512": [rf"v{op}ps\s.*%zmm" for op in ("sqrt", "div", "mul")],
    "x86_64-avx2": [rf"v{op}ps\s.*%ymm" for op in ("sqrt", "div", "mul")],
    "x86_64-generic": [rf"\s{op}ps\s.*%xmm" for op in ("sqrt", "div", "mul")],
    "aarch64-neon": _NEON,
    "aarch64-generic": _NEON,
}
CONVERSIONS = {
    ("x86_64-avx512", torch.bfloat16): [r"vpmovzxwd\s.*%zmm", r"(vpmovdw|vperm\w*w)\s.*%zmm"],
    ("x86_64-avx512", torch.float16): [r"vcvtph2ps\s.*%zmm", r"vcvtps2ph\s.*%zmm"],
    ("x86_64-avx2", torch.bfloat16): [r"vpmovzxwd\s.*%ymm", r"vpackusdw|vpshufb"],
    ("x86_64-avx2", torch.float16): [r"vcvtph2ps\s.*%ymm", r"vcvtps2ph\s.*%ymm"],
    ("aarch64-neon", torch.bfloat16): [r"shll2?\s+v\d+\.4s", r"(uzp[12]|shrn2?|addhn2?)\s+v"],
    ("aarch64-neon", torch.float16): [r"fcvtl2?\s+v\d+\.4s", r"fcvtn2?\s+v\d+\.[48]h"],
}
TOO_NEW = {"x86_64-avx2": r"%zmm|%k\d", "x86_64-generic": r"^\s+v\w+\s|%[yz]mm"}
FUSED = r"^\s+(?:v?fn?m(?:add|sub)|fml[as]).*"
IN_FLOAT64 = r"\d[ps]d\s|\.2d|\sd\d"
FORBIDDEN = {
    "an estimate": r"^\s+(v?rsqrt|v?rcp|frsqrte|frecpe)",
    "a conversion that flushes subnormals": r"^\s+(vcvtne2?ps2bf16|bfcvt)",
    "a call": r"^\s+(callq?|blr?)\s|@PLT",
}


@cache
def _assembly(kernel, name):
    return jit.assembly(loops.source(kernel, TARGETS[name]), TARGETS[name])


def _assert_portable(text, name, exact_squares=False):
    """An fp32's square is exact in float64, so fusing it into a sum changes no bit."""
    for line in re.findall(FUSED, text, re.MULTILINE):
        assert exact_squares and re.search(IN_FLOAT64, line), line
    for what, pattern in (FORBIDDEN | {"too new": TOO_NEW.get(name, "(?!)")}).items():
        assert not re.findall(pattern, text, re.MULTILINE), what


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", TARGETS)
def test_adamw_is_vectorised(name, dtype):
    text = _assembly(update_kernel(update("adamw", dtype, "compensated")), name)
    for pattern in ARITHMETIC[name] + CONVERSIONS.get((name, dtype), []):
        assert re.search(pattern, text), pattern
    _assert_portable(text, name)


@pytest.mark.parametrize(
    "kernel", ["adagrad-fp16-int8", "lion-bf16-bf16", "lamb", "adam-fp64", "norm-fp16", "norm-fp64"]
)
@pytest.mark.parametrize("name", TARGETS)
def test_no_instruction_rounds_differently_by_target(name, kernel):
    _assert_portable(_assembly(KERNELS[kernel], name), name, kernel in ("lamb", "norm-fp16"))


@pytest.mark.parametrize("kernel", ["lion-fp16", "sgd-bf16", "amsgrad-bf16-int8"])
@pytest.mark.parametrize("name", TARGETS)
def test_only_whole_cache_lines_are_streamed(name, kernel):
    source = loops.source(KERNELS[kernel], TARGETS[name])
    stores = re.findall(r"store <(\d+) x (\w+)>.*nontemporal", source)
    sizes = [int(count) * {"i8": 1, "i16": 2, "float": 4}[type] for count, type in stores]
    assert all(size % 64 == 0 for size in sizes)
    assert sizes or KERNELS[kernel].maxima
