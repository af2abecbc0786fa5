"""What each operation means, in plain Python, for the interpreter and for every target."""

import math
import operator
from functools import cache
from itertools import product

import pytest
import torch

from hoststep._ir import (
    BLOCK,
    F32,
    F64,
    I32,
    Buffer,
    Kernel,
    block_max,
    element_index,
    maximum,
    minimum,
    reachable,
    scalar,
    select,
    sqrt,
    tensor_ordinal,
    tensor_sum,
)
from tests.backends.catalogue import assert_same_bits
from tests.backends.cpu.workload import FIRST_INDEX, ORDINAL, run, run_interpreted

INTEGERS = [0, 1, -1, 5, -77, 0x12345678, 2**31 - 1, -(2**31), 0x8000]
FLOATS = [0.0, -0.0, 1.0, -2.5, 1 / 3, 2.0**-140, 3e38, math.inf, -math.inf, math.nan, 7.0]


def _choosing(compare):
    return lambda a, b: select(compare(a, b), a, b), lambda a, b: a if compare(a, b) else b


def _divide(a, b):
    return a / b if b else a * math.copysign(math.inf, b)


# Each is the symbolic form, then its meaning.
COMMON = [
    *((op, op) for op in (operator.add, operator.sub, operator.mul, lambda a, _: 3 - a)),
    *map(_choosing, (operator.lt, operator.le, operator.gt, operator.ge)),
    (lambda a, b: select(a.equals(b), a, 9), lambda a, b: a if a == b else 9),
    (lambda a, b: select((a < b) & (b < 2), a, 9), lambda a, b: a if a < b < 2 else 9),
    (lambda a, b: select((a < b) | (b < 2), a, 9), lambda a, b: a if a < b or b < 2 else 9),
    (maximum, max),
    (minimum, min),
]
ON_INTEGERS = [
    *((op, op) for op in (operator.and_, operator.or_, operator.xor, lambda a, _: a << 7)),
    (lambda a, _: a >> 7, lambda a, _: a % 2**32 >> 7),
    (lambda a, _: a.shift_right_signed(7), lambda a, _: a >> 7),
    (lambda a, _: a + 0xFFFFFFFE, lambda a, _: a - 2),
    (lambda a, _: ((a & 0xFF).to(F32) * -0.75).to(I32), lambda a, _: int((a & 0xFF) * -0.75)),
]
ON_FLOATS = [
    (operator.truediv, _divide),
    (lambda a, _: abs(a), lambda a, _: abs(a)),
    (lambda a, _: sqrt(a), lambda a, _: math.sqrt(a) if a >= 0 else math.nan),
]


@pytest.fixture(params=["compiled", "interpreted"])
def runner(request):
    return run if request.param == "compiled" else run_interpreted


def _wrapped(numbers):
    return torch.tensor([(n + 2**31) % 2**32 - 2**31 for n in numbers], dtype=torch.int32)


@cache
def _table_kernel(dtype):
    table = COMMON + (ON_FLOATS if dtype.is_floating_point else ON_INTEGERS)
    a, b = Buffer("a", dtype), Buffer("b", dtype)
    stores = {
        Buffer(f"result {row}", dtype): symbolic(a.load(), b.load())
        for row, (symbolic, _) in enumerate(table)
    }
    return Kernel("table", [a, b, *stores], stores), [meaning for _, meaning in table]


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.float64])
def test_elementwise_operations(runner, target, dtype):
    kernel, meanings = _table_kernel(dtype)
    pairs = list(product(FLOATS if dtype.is_floating_point else INTEGERS, repeat=2))
    operands = list(torch.tensor(pairs, dtype=dtype).T.contiguous())
    results = [torch.zeros(len(pairs), dtype=dtype) for _ in meanings]
    runner(kernel, operands + results)
    for row, (meaning, result) in enumerate(zip(meanings, results, strict=True)):
        # One operation in float64, then rounded, is the correctly rounded fp32 one.
        exact = list(map(meaning, *(operand.tolist() for operand in operands)))
        wide = torch.tensor(exact, dtype=torch.float64) if dtype.is_floating_point else None
        assert_same_bits(result, _wrapped(exact) if wide is None else wide.to(dtype), f"row {row}")


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_narrow_integers_load_with_their_sign_and_store_their_low_bits(runner, dtype):
    narrow, wide = Buffer("narrow", dtype), Buffer("wide", torch.int32)
    swap = Kernel("swap", [narrow, wide], {narrow: wide.load(), wide: narrow.load()})
    before = torch.randint(-(2**31), 2**31, (2, 101)).int()
    tensors = [before[0].to(dtype), before[1].clone()]
    runner(swap, tensors)
    assert torch.equal(tensors[0], before[1].to(dtype))
    assert torch.equal(tensors[1], before[0].to(dtype).int())


def test_index_ordinal_and_scalars(runner):
    out = Buffer("out", torch.int32)
    value = element_index() * 3 + (tensor_ordinal() << 8) + scalar("offset", I32)
    result = torch.zeros(20_003, dtype=torch.int32)
    runner(Kernel("leaves", [out], {out: value}), [result], {"offset": 2**32 - 5})
    indices = range(FIRST_INDEX, FIRST_INDEX + len(result))
    assert torch.equal(result, _wrapped(3 * index + (ORDINAL << 8) - 5 for index in indices))


def test_a_sum_covers_the_whole_tensor_before_any_store(runner):
    x = Buffer("x", torch.float32)
    kernel = Kernel("centre", [x], {x: x.load() - tensor_sum(x.load()).to(F32)})
    before = torch.randint(-9, 10, (40_001,)).float()
    values = before.clone()
    runner(kernel, [values])
    assert torch.equal(values, before - sum(before.tolist()))


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 70 * BLOCK + 19])
def test_blocks(runner, length):
    x, peaks = Buffer("x", torch.int32), Buffer("peaks", torch.int32, per_block=True)
    peak = block_max(x.load())
    kernel = Kernel("blocks", [x, peaks], {x: peak - x.load() + peaks.load(), peaks: peak})
    blocks = torch.randint(2**30, (length,)).int().split(BLOCK)
    tensors = [torch.cat(blocks), torch.arange(len(blocks)).int()]
    runner(kernel, tensors)
    assert tensors[1].tolist() == [max(block.tolist()) for block in blocks]
    assert torch.equal(tensors[0], torch.cat([b.max() - b + n for n, b in enumerate(blocks)]))


def test_mistakes_in_a_rule_raise_while_it_is_traced():
    x = Buffer("x", torch.float32)
    with pytest.raises(TypeError, match="cannot combine f32 with f64"):
        x.load() + scalar("lr", F64)
    with pytest.raises(TypeError, match="select"):
        bool(x.load() < 0.0)
    with pytest.raises(TypeError, match="x cannot store"):
        Kernel("mistyped", [x], {x: x.load().bits()})


def test_shared_values_are_found_once_however_many_paths_reach_them():
    first, second = scalar("first", F32), scalar("second", F32)
    value = first * second
    for _ in range(100):
        value = value + value
    assert [found.attr for found in reachable([value, first], "scalar")] == ["first", "second"]
