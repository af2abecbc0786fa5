"""Kernels on a SYCL device, against the interpreter and the CPU back end.

Each test runs on the SYCL CPU device, and again on a real xpu device if there is one.
"""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hoststep._backends import Work, launch
from hoststep._backends.sycl.programs import needs_float64
from hoststep._backends.sycl.records import CHUNK, GROUP
from hoststep._formats import Nearest
from hoststep._ir import BLOCK, F32, Buffer, Kernel, scalar, sqrt
from hoststep._ir.interpreter import interpret
from hoststep._kernels import conversion_kernel, square_sum_kernel, update_kernel
from hoststep._placement.binding import bind, run_once
from tests.backends.catalogue import (
    OTHER_SAMPLES,
    SAMPLES,
    assert_same_bits,
    fresh_tensors,
    scalars,
    set_scalars,
)

SIZES = [0, 1, BLOCK - 1, BLOCK, 0, 0, BLOCK + 1, CHUNK - 1, CHUNK, 2 * CHUNK + 5, 0]
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, -1e-39, 6e-8, 65504.0, 65520.0, 3e38]


def require(kernel, device):
    on_gpu = device.type == "xpu"
    if on_gpu and needs_float64(kernel) and not torch.xpu.get_device_properties(device).has_fp64:
        pytest.skip("the device has no float64")
    return kernel


def between_guards(tensor, device):
    """A copy of a flat tensor with ones on both sides, and the whole allocation."""
    whole = torch.ones(len(tensor) + 2 * GROUP, dtype=tensor.dtype, device=device)
    return whole[GROUP:-GROUP].copy_(tensor), whole


def expect(kernel, tensors, numbers, ordinal=0, first_index=0):
    by_name = {buffer.name: t for buffer, t in zip(kernel.buffers, tensors, strict=True)}
    return interpret(kernel, by_name, numbers, ordinal, first_index)


def run_all(rows, numbers):
    """One launch, with each row's own scalars. Gives their sums."""
    launch([*map(set_scalars, rows, numbers)], Work.PASSES | Work.KEEP_SUMS)
    return [row.sums.tolist() for row in rows]


def assert_all_same(kernel, actual, expected):
    for buffer, one, other in zip(kernel.buffers, actual, expected, strict=True):
        assert_same_bits(one, other, f"{buffer.name} of {len(expected[0])} elements")


@pytest.mark.parametrize("name", SAMPLES)
def test_many_tensors_in_one_launch_match_the_interpreter(name, device):
    kernel = require(update_kernel(SAMPLES[name]), device)
    expected = [fresh_tensors(kernel, (size,)) for size in SIZES]
    guarded = [[between_guards(tensor, device) for tensor in row] for row in expected]
    actual = [[tensor for tensor, _ in row] for row in guarded]
    rows = [
        bind(kernel, tensors, ordinal=2**31 + index, first_index=2**33 - 100)
        for index, tensors in enumerate(actual)
    ]
    for step in 1, 2, 3:
        pair = scalars(kernel, step), scalars(kernel, step + 7, lr=0.2)
        numbers = [pair[index % 2] for index in range(len(rows))]
        for index, sums in enumerate(run_all(rows, numbers)):
            found = expect(kernel, expected[index], numbers[index], 2**31 + index, 2**33 - 100)
            assert sums == pytest.approx(found, rel=1e-13, abs=0)
            assert_all_same(kernel, actual[index], expected[index])
    for _, whole in (pair for row in guarded for pair in row):
        assert whole[:GROUP].eq(1).all() and whole[-GROUP:].eq(1).all()


@pytest.mark.parametrize("name", [name for name in SAMPLES | OTHER_SAMPLES if "lamb" not in name])
def test_special_values_match_the_interpreter(name, device):
    kernel = require(update_kernel((SAMPLES | OTHER_SAMPLES)[name]), device)
    pairs = torch.cartesian_prod(*[torch.tensor([*SPECIAL, 1.0, -1e-20])] * 2)
    expected = fresh_tensors(kernel, (len(pairs),))
    expected[0].copy_(pairs[:, 0])
    expected[1].copy_(pairs[:, 1])
    actual = [tensor.to(device, copy=True) for tensor in expected]
    for step in 1, 7:
        run_once(bind(kernel, actual), scalars(kernel, step))
        expect(kernel, expected, scalars(kernel, step))
        assert_all_same(kernel, actual, expected)


def test_different_kernels_share_a_launch_and_match_the_cpu_back_end(device, monkeypatch):
    updates = [SAMPLES[name] for name in ("lamb", "adamw", "lamb-bf16-int8", "lamb", "adamw")]
    kernels = [require(update_kernel(update), device) for update in updates]
    sizes = [CHUNK + 1, 3, (GROUP + 2) * CHUNK + 9, 77, 5 * CHUNK]
    expected = [fresh_tensors(k, (size,)) for k, size in zip(kernels, sizes, strict=True)]
    actual = [[tensor.to(device, copy=True) for tensor in row] for row in expected]

    def run(each):
        rows = list(map(bind, kernels, each))
        for step in 1, 2:
            found = run_all(rows, [scalars(k, step, 0.01 * i) for i, k in enumerate(kernels, 1)])
        return [total for sums in found for total in sums]

    sums = run(actual)
    monkeypatch.delenv("HOSTSTEP_TARGET", raising=False)
    assert sums == pytest.approx(run(expected), rel=1e-13)
    for kernel, one, other in zip(kernels, actual, expected, strict=True):
        assert_all_same(kernel, one, other)


def test_arithmetic_is_rounded_correctly_and_never_fused(device):
    a, b, *outputs = buffers = [Buffer(name, torch.float32) for name in "abqrs"]
    x, y = a.load(), b.load()
    values = [x / y, sqrt(abs(x)), x * y + x * scalar("k", F32)]
    kernel = Kernel("arithmetic", buffers, dict(zip(outputs, values, strict=True)))
    bits = torch.randint(-(2**31), 2**31, (5, 100_000), dtype=torch.int32)
    expected = list(bits.view(torch.float32))
    for row in expected:
        row[:20_000].normal_()
    actual = [tensor.to(device, copy=True) for tensor in expected]
    run_once(bind(kernel, actual), {"k": 0.1})
    expect(kernel, expected, {"k": 0.1})
    assert_all_same(kernel, actual, expected)


@pytest.mark.parametrize("flushing", [False, True])
def test_scalars_are_rounded_to_nearest(flushing, device):
    numbers = [0.1, 1e99, math.nan, 0.0, -0.0, -1e-40, 2.0**-150, 3 * 2.0**-150, 2.0**-126 - 1e-48]
    out = Buffer("out", torch.float32)
    kernel = Kernel("fill", [out], {out: scalar("k", F32)})
    actual = torch.ones(len(numbers), device=device)
    rows = [bind(kernel, [cell]) for cell in actual]
    torch.set_flush_denormal(flushing)
    try:
        run_all(rows, [{"k": number} for number in numbers])
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(actual, torch.tensor(numbers, dtype=torch.float64).float())


def test_every_item_sees_a_per_block_value_as_it_was(device):
    data, gain = Buffer("data", torch.float32), Buffer("gain", torch.float32, per_block=True)
    kernel = Kernel("gain", [data, gain], {gain: gain.load() + 1.0, data: gain.load()})
    gains = torch.arange(100.0)
    tensors = [torch.zeros(100 * BLOCK - 3, device=device), gains.to(device, copy=True)]
    run_once(bind(kernel, tensors), {})
    assert_all_same(kernel, tensors, [gains.repeat_interleave(BLOCK)[:-3], gains + 1])


@settings(suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(1, 19), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_strided_buffers_are_walked_in_the_weights_order(device, shape, random):
    kernel = update_kernel(SAMPLES["amsgrad-bf16-int8"])
    expected = fresh_tensors(kernel, shape)
    wholes, actual = [], []
    for slot, (buffer, tensor) in enumerate(zip(kernel.buffers, expected, strict=True)):
        order, gap = list(range(tensor.dim())), 1
        if not buffer.per_block and not buffer.streaming:
            order, gap = random.sample(order, len(order)) if slot else order, random.choice([1, 2])
        whole = tensor.new_ones([*tensor.permute(order).shape, gap], device=device)
        actual.append(whole[..., 0].permute([order.index(d) for d in sorted(order)]).copy_(tensor))
        wholes.append(whole)
    run_once(bind(kernel, actual), scalars(kernel, 1))
    expected = [tensor.flatten() for tensor in expected]
    expect(kernel, expected, scalars(kernel, 1))
    assert_all_same(kernel, actual, expected)
    assert all(whole[..., 1:].eq(1).all() for whole in wholes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_sums_are_accurate_and_repeatable(dtype, device):
    kernel = require(square_sum_kernel(dtype), device)
    grads = [torch.randn(size).to(dtype) for size in (*SIZES, (2 * GROUP + 1) * CHUNK + 3)]
    placed = [grad.to(device) for grad in grads]
    grads.append(grads[-2].expand(3, -1))
    placed.append(placed[-2].expand(3, -1))
    rows, numbers = [bind(kernel, [grad]) for grad in placed], [{"prescale": 1.0}] * len(placed)
    first = run_all(rows, numbers)
    for grad, (total,) in zip(grads, first, strict=True):
        exact = math.fsum(grad.double().square().flatten().tolist())
        assert total == pytest.approx(exact, rel=1e-14, abs=0)
    assert run_all(rows, numbers) == first


def test_shards_with_combined_sums_equal_the_whole(device):
    kernel = require(update_kernel(SAMPLES["lamb"]), device)
    expected = fresh_tensors(kernel, (3 * CHUNK,))
    actual = [tensor.to(device, copy=True) for tensor in expected]
    parts, numbers = (slice(99), slice(99, None)), scalars(kernel, 1)
    shards = [set_scalars(bind(kernel, [t[p] for t in actual], apart=True), numbers) for p in parts]
    launch(shards, Work.SUMS)
    for place in range(len(kernel.sums)):
        shards[0].sums[place] = shards[1].sums[place] = sum(row.sums[place] for row in shards)
    launch(shards, Work.STORES)
    expect(kernel, expected, scalars(kernel, 1))
    assert_all_same(kernel, actual, expected)


def test_a_row_reads_the_new_gradient(device):
    kernel = update_kernel(SAMPLES["adamw"])
    expected = fresh_tensors(kernel, (300,))
    actual = [tensor.to(device, copy=True) for tensor in expected]
    row = bind(kernel, actual)
    for step in 1, 2, 3:
        expected[1] = torch.randn(300)
        actual[1] = expected[1].to(device, copy=True)
        row.addresses[1] = actual[1].data_ptr()
        run_once(row, scalars(kernel, step))
        expect(kernel, expected, scalars(kernel, step))
    assert_all_same(kernel, actual, expected)


def test_offsets_beyond_32_bits(device):
    # Only the pages that are touched take memory on the host.
    spread = torch.empty(2**32 + 2, dtype=torch.bfloat16, device=device)[1 :: 2**31]
    kernel = conversion_kernel(Nearest(torch.float32), Nearest(torch.bfloat16))
    spread.zero_()
    values = torch.tensor([1.0, 2.0, 3.0], device=device)
    run_once(bind(kernel, [values, spread]), {})
    assert [value.item() for value in spread] == [1.0, 2.0, 3.0]


def test_the_callers_flush_mode_does_not_reach_the_kernel(device):
    a, b = buffers = [Buffer(name, torch.float32) for name in "ab"]
    kernel = Kernel("double", buffers, {b: a.load() + a.load()})
    tensors = [torch.full((50 * CHUNK,), 2.0**-140, device=device) for _ in buffers]
    row = bind(kernel, tensors)
    torch.set_flush_denormal(True)
    try:
        run_once(row, {})
    finally:
        torch.set_flush_denormal(False)
    assert tensors[1].cpu().eq(2.0**-139).all()
