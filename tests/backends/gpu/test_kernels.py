"""All that a kernel and a row can ask of a back end, on each GPU back end against the CPU's."""

import math

import pytest
import torch

from hoststep._backends import Row, Strides, Work, launch
from hoststep._backends.gpu import packing
from hoststep._backends.gpu.layout import TILE
from hoststep._formats import Nearest, ScaledBytes
from hoststep._ir import (
    BLOCK,
    CHUNK,
    F32,
    F64,
    Buffer,
    Kernel,
    block_max,
    element_index,
    line_sum,
    scalar,
    sqrt,
    tensor_max,
    tensor_ordinal,
    tensor_sum,
)
from tests.backends.catalogue import assert_same_bits
from tests.backends.cpu.reducing import (
    LINES,
    RESULTS,
    SCALED_LINES,
    SCALING,
    SWITCH,
    X,
    Y,
    by_line,
    spread,
)
from tests.backends.gpu.jobs import Job, assert_as_on_cpu, shifted

HALF = Buffer("half", torch.bfloat16)


def whole(buffers, term):
    wide = term.to(F64)
    each = tensor_sum(term), tensor_max(term), tensor_sum(wide * wide), tensor_sum(wide / 3.0)
    return Kernel("whole", [*buffers, *RESULTS], {}, dict(zip(RESULTS, each, strict=True)))


WHOLE = whole([X], X.load())
_NARROWED = Nearest(torch.bfloat16).write("half", X.load() + element_index().to(F32), None)
NARROWING = Kernel("narrowing", [X, HALF], _NARROWED | {X: Nearest(torch.bfloat16).read("half")})
SIZES = [0, 1, 7, 16, BLOCK - 1, BLOCK, 0, 0, BLOCK + 1, TILE - 1, TILE + 9, 2 * CHUNK + 5, 0]


def test_sums_of_tensors_keep_the_fixed_order(machine):
    tensors = [*map(spread, [*SIZES, CHUNK, CHUNK + 128, 9 * CHUNK + 31]), shifted(spread(500))]
    found = assert_as_on_cpu(machine, [Job(WHOLE, x.shape, [x]) for x in tensors])
    assert [result.item() for result in found[0][1:]] == [0.0, -math.inf, 0.0, 0.0]
    assert found[-2][1] != tensors[-2].double().sum()  # So the order shows in these inputs.


def test_a_sum_of_more_chunks_than_a_team_fetches_at_once(machine):
    x = spread(131 * CHUNK + 3)
    kernel = Kernel("sum", [X, RESULTS[0]], {}, {RESULTS[0]: tensor_sum(X.load())})
    assert_as_on_cpu(machine, [Job(kernel, x.shape, [x])])


def test_sums_of_lines_keep_the_fixed_order(machine):
    empty = [(1, 0, 5), (2, 4, 0), (0, 3, 3), (0, 0, 5)]
    shapes = [(1, 1, 1), (1, 8, 768), (150, 3, 3), (3, 257, 33), (2, 600, 1), (1, 257, 132)]
    tensors = [spread(*shape) for shape in [*empty, *shapes, (3, 3, CHUNK + 13)]]
    tensors.append(shifted(spread(2, 9, 16)))
    assert_as_on_cpu(machine, [Job(LINES, x.shape, [x]) for x in tensors])


@pytest.mark.parametrize("along", ["width", "height"])
def test_one_direction_alone(along, cuda):
    term = Nearest(torch.bfloat16).read("half").to(F64)
    kernel = Kernel(along, [HALF, RESULTS[0]], {}, {RESULTS[0]: line_sum(term * term, along)})
    tensors = [spread(*shape).bfloat16() for shape in [(2, 259, 24), (1, 2, CHUNK + 8), (3, 1, 5)]]
    assert_as_on_cpu(cuda, [Job(kernel, x.shape, [x]) for x in tensors])


def test_maxima_keep_nan_and_order_zeros(machine):
    jobs = []
    for width in 3, 16, 200:
        x = torch.full((1, 4, width), -0.0)
        x[0, 1, 1], x[0, 2, -1], x[0, 3] = 0.0, math.nan, -math.inf
        jobs += [Job(LINES, x.shape, [x]), *(Job(WHOLE, (width,), [line]) for line in x[0])]
    across = assert_as_on_cpu(machine, jobs)[0][3]
    assert_same_bits(across, torch.tensor([-0.0, 0.0, math.nan, -math.inf]).double())


def test_batches_that_need_much_scratch_take_turns(machine, monkeypatch):
    monkeypatch.setattr(packing, "MOST_SCRATCH", 100)
    tensors = [spread(*shape) for shape in [(1, 257, 20), (4, 2, 2), (1, 513, 30), (1, 257, 20)]]
    assert_as_on_cpu(machine, [Job(LINES, x.shape, [x]) for x in tensors])


def test_tails_unaligned_views_spans_and_indices(machine):
    jobs = [
        Job(NARROWING, (size,), [shifted(spread(size), a), shifted(spread(size).bfloat16(), b)])
        for size in SIZES
        for a, b in [(0, 0), (1, 0), (0, 1), (4, 2)]
    ]
    tensors = [spread(3 * TILE), spread(3 * TILE).bfloat16()]
    for span in (BLOCK, BLOCK), (BLOCK, TILE + BLOCK + 3), (2 * TILE, 3 * TILE):
        jobs.append(
            Job(NARROWING, (3 * TILE,), tensors, span=span, options={"first_index": 2**33 - 9})
        )
    assert_as_on_cpu(machine, jobs, launches=2)


@pytest.mark.parametrize(
    "layout", ["dense", "gaps", pytest.param("transposed", marks=pytest.mark.exhaustive)]
)
def test_values_by_row_and_column(layout, machine):
    jobs = []
    for planes, height, width in (1, 8, 264), (40, 3, 3), (2, 257, 13), (3, 7, 48):
        x = {
            "dense": spread(planes, height, width),
            "gaps": spread(planes, height + 1, width + 4)[:, 1:, 4:],
            "transposed": spread(planes, width, height).mT,
        }[layout]
        tensors = [x, torch.randn(planes, height, 1), torch.randn(planes, 1, width)]
        jobs += [Job(kernel, x.shape, tensors) for kernel in (SCALING, SCALED_LINES)]
    assert_as_on_cpu(machine, jobs)


def test_any_strides(cuda):
    generator = torch.Generator().manual_seed(0)
    jobs = []
    for shape in [(300,), (9, 16), (9, 19), (3, 5, 8), (2, 3, 4, 5), (4, 3, 2, 8)]:
        tensors = []
        for dtype in torch.float32, torch.bfloat16:
            order = torch.randperm(len(shape), generator=generator).tolist()
            gap = int(torch.randint(1, 3, (), generator=generator))
            stored = spread(*(shape[dim] for dim in order), gap).to(dtype)[..., 0]
            tensors.append(stored.permute([order.index(dim) for dim in range(len(shape))]))
        jobs.append(Job(NARROWING, shape, tensors))
    assert_as_on_cpu(cuda, jobs)


def test_picked_rows(machine):
    picks, jobs = torch.tensor([7, 0, 19, 3, 4]), []
    for inner in (), (5,), (16,), (3, 8):
        tensors = [spread(20, *inner), spread(5, *inner).bfloat16()]
        jobs.append(Job(NARROWING, (5, *inner), tensors, picks=picks))
    x = assert_as_on_cpu(machine, jobs)[2][0].view(20, 16)
    assert x.ne(jobs[2].tensors[0]).any(1).nonzero().flatten().tolist() == sorted(picks.tolist())


def test_lines_of_blocks_and_indices(cuda):
    format, jobs = ScaledBytes(signed=True), []
    term = format.read("x") + (element_index() ^ tensor_ordinal()).to(F32)
    kernels = by_line(format.buffers("x"), term), whole(format.buffers("x"), term)
    for shape in (2, 30, 50), (70, 3, 3), (1, 3, 256):
        scales = spread(-(-math.prod(shape) // BLOCK)).abs()
        tensors = [torch.randint(-126, 127, shape, dtype=torch.int8), scales]
        options = {"first_index": 5, "ordinal": 2**31 + 3}
        jobs += [Job(kernel, shape, tensors, options=options) for kernel in kernels]
    assert_as_on_cpu(cuda, jobs)


def test_blocks_see_old_values_and_no_element_past_the_end(machine):
    data, peak = Buffer("data", torch.int32), Buffer("peak", torch.int32, per_block=True)
    count = Buffer("count", torch.int32, per_block=True)
    stores = {
        peak: block_max(element_index() + 1),
        count: count.load() + 1,
        data: peak.load() + count.load(),
    }
    kernel, size = Kernel("blocks", [data, peak, count], stores), 40 * BLOCK - 3
    tensors = [torch.zeros(size).int(), torch.arange(40).int(), torch.arange(40).int()]
    (found,) = assert_as_on_cpu(machine, [Job(kernel, (size,), tensors)])
    assert found[1].tolist() == [*range(BLOCK, size, BLOCK), size]
    assert torch.equal(found[0], 2 * tensors[1].repeat_interleave(BLOCK)[:size])


@pytest.mark.parametrize("uses_its_sums", [False, True])
def test_a_gate_stops_stores_but_not_results(uses_its_sums, machine):
    y, total = Y.load() * 0.5 + X.load(), tensor_sum(X.load())
    stores = {Y: y / (tensor_max(y) + total).to(F32) if uses_its_sums else y}
    kernel = Kernel(
        "gated",
        [X, Y, SWITCH, RESULTS[0]],
        stores,
        {RESULTS[0]: total},
        gate=SWITCH.load() < scalar("limit", F32),
        scalars=["unused", "limit"],
    )
    jobs = [
        Job(kernel, (size,), [spread(size), spread(size), switch], {"unused": 5.0, "limit": 1.0})
        for size in (300, CHUNK + 1)
        for switch in torch.tensor([0.0, 2.0, math.nan])
    ]
    found = assert_as_on_cpu(machine, jobs)
    unchanged = [
        torch.equal(job.tensors[1], y) for job, (_, y, *_) in zip(jobs, found, strict=True)
    ]
    assert unchanged == [False, True, True] * 2
    assert all(total.item() != 7.0 for *_, total in found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic_is_rounded_correctly_and_never_fused(dtype, machine):
    a, b, *outputs = buffers = [Buffer(name, dtype) for name in "abqrst"]
    x, y = a.load(), b.load()
    values = [x / y, sqrt(abs(x)), x * y + x * scalar("k", x.type), x.lift(1.0) / sqrt(y)]
    kernel = Kernel("arithmetic", buffers, dict(zip(outputs, values, strict=True)))
    tensors = [torch.randint(256, (20_000 * dtype.itemsize,)).byte().view(dtype) for _ in buffers]
    for tensor in tensors:
        tensor[:5000].normal_()
    assert_as_on_cpu(machine, [Job(kernel, (20_000,), tensors, {"k": 0.1})])


@pytest.mark.parametrize("flushing", [False, True])
def test_each_row_has_its_own_scalars_rounded_to_nearest(flushing, machine):
    numbers = [0.1, 1e99, math.nan, 0.0, -0.0, -1e-40, 2.0**-150, 3 * 2.0**-150, 2.0**-126 - 1e-48]
    numbers += [0.5, 0.1, 0.5, 0.0]  # Some were seen lately, and some too long ago to be shared.
    kernel = Kernel("fill", [X, Y], {X: scalar("k", F32)})
    jobs = [Job(kernel, (1,), [torch.ones(1), torch.empty(0)], {"k": k}) for k in numbers]
    torch.set_flush_denormal(flushing)
    try:
        found = assert_as_on_cpu(machine, jobs)
    finally:
        torch.set_flush_denormal(False)
    expected = torch.tensor(numbers, dtype=torch.float64).float()
    assert_same_bits(torch.cat([x for x, _ in found]), expected)


def test_a_row_follows_new_addresses_scalars_and_spans(machine):
    kernel = Kernel("append", [X], {X: X.load() * 10.0 + scalar("digit", F32)})
    with machine() as device:
        first, second, third = (torch.zeros(2 * BLOCK, device=device) for _ in range(3))
        row, other = (Row(kernel, 2 * BLOCK, None, device) for _ in range(2))
        other.addresses[0], other.scalars[0] = third.data_ptr(), 1
        for tensor, digit, start in (first, 1, 0), (second, 2, 0), (first, 3, BLOCK), (first, 1, 0):
            row.addresses[0], row.scalars[0] = tensor.data_ptr(), digit
            row.span = start, 2 * BLOCK
            launch([other, row], Work.KERNELS)
        assert first.tolist() == [11.0] * BLOCK + [131.0] * BLOCK
        assert (set(second.tolist()), set(third.tolist())) == ({2.0}, {1111.0})


def test_offsets_and_indices_beyond_32_bits(machine):
    """The rows' addresses are set back, so that only their far elements need to exist."""
    data, far = Buffer("data", torch.uint8), 2**33 + BLOCK
    kernel = Kernel("count", [data], {data: element_index() + 1})
    with machine() as device:
        tail, picked = (torch.zeros(size, dtype=torch.uint8, device=device) for size in (21, 6))
        late = Row(kernel, far + 21, None, device)
        late.span, late.addresses[0] = (far, far + 21), (tail.data_ptr() - far) % 2**64
        picks = torch.tensor([2**32 + 1, 2**32]).to(device)
        apart = Row(kernel, 6, Strides((3, 2), ((1, 3),), (picks.data_ptr(),)), device)
        apart.addresses[0] = (picked.data_ptr() - 3 * 2**32) % 2**64
        launch([apart, late], Work.KERNELS)
        assert tail.tolist() == list(range(BLOCK + 1, BLOCK + 22))
        assert picked.tolist() == [4, 5, 6, 1, 2, 3]
