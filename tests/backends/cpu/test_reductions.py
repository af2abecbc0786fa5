"""Sums and maxima in their fixed order, against numpy, and what else a kernel can take."""

import math

import numpy as np
import pytest
import torch

from hoststep._backends import Row, Work, launch
from hoststep._backends.cpu import launch as cpu_launch
from hoststep._backends.cpu import sweep
from hoststep._formats import Nearest, ScaledBytes
from hoststep._ir import (
    F32,
    F64,
    I32,
    Kernel,
    constant,
    element_index,
    line_sum,
    scalar,
    tensor_max,
    tensor_sum,
)
from hoststep._ir.interpreter import interpret
from tests.backends.catalogue import assert_same_bits
from tests.backends.cpu.reducing import (
    LINES,
    RESULTS,
    SCALED_LINES,
    SCALED_WHOLE,
    SCALING,
    SWITCH,
    WHOLE,
    X,
    Y,
    by_line,
    of_whole,
    results_of,
    row_over,
    spread,
)

SHAPES = [
    (1, 1, 1),
    (1, 8, 768),
    (1, 768, 8),
    (1500, 3, 3),
    (3, 257, 43),
    (2, 600, 1),
    (5, 1, 48),
    (2, 3, 16_500),
    (1, 258, 8200),
]


def _in_turn(terms):
    """Along the last axis, from 0.0. An accumulation cannot reorder, as numpy's sum does."""
    zero = np.zeros((*terms.shape[:-1], 1))
    return np.add.accumulate(np.concatenate([zero, terms], -1), -1)[..., -1]


def _along_width(lines):
    chunks = []
    for start in range(0, max(lines.shape[-1], 1), 8192):
        chunk = lines[..., start : start + 8192]
        whole = chunk.shape[-1] // 16 * 16
        parts = [chunk[..., whole:], *(chunk[..., lane:whole:16] for lane in range(16))]
        chunks.append(_in_turn(np.stack([_in_turn(part) for part in parts], -1)))
    return _in_turn(np.stack(chunks, -1))


def _along_height(planes):
    columns, starts = planes.swapaxes(1, 2), range(0, max(planes.shape[1], 1), 256)
    return _in_turn(np.stack([_in_turn(columns[..., s : s + 256]) for s in starts], -1))


def _expected(kernel, terms):
    terms = terms.double().numpy()
    if kernel.by_line:
        largest = (terms.max(axis, initial=-math.inf) for axis in (2, 1))
        found = [_along_width(terms), _along_height(terms), *largest]
    else:
        found = [_along_width(terms.reshape(-1)), terms.max(initial=-math.inf)]
    return [torch.tensor(np.asarray(each)).flatten() for each in found]


def _assert_all(actual, expected, name=""):
    for place, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same_bits(*pair, f"{name} {place}")


@pytest.fixture(scope="module")
def cases():
    torch.manual_seed(0)
    empty = [(1, 0, 5), (2, 4, 0), (0, 3, 3), (0, 0, 5)]
    tensors = [spread(*shape) for shape in [*empty, *SHAPES]]
    return [(kernel, x, _expected(kernel, x)) for x in tensors for kernel in (LINES, WHOLE)]


@pytest.mark.parametrize("threads", [1, 3])
def test_the_fixed_order_in_one_launch(cases, threads, target, monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", str(threads))
    rows = [row_over(kernel, x.shape, [x]) for kernel, x, _ in cases]
    launch([row for row, _ in rows], Work.KERNELS)
    for (_, results), (kernel, x, expected) in zip(rows, cases, strict=True):
        _assert_all(results, expected, f"{kernel} of {x.shape}")


def test_the_interpreter_has_the_same_order(cases):
    for kernel, x, expected in cases[:-2]:
        results = {
            b.name: torch.empty_like(e) for b, e in zip(kernel.results, expected, strict=True)
        }
        interpret(kernel, {"x": x.flatten(), **results}, {}, plane=x.shape[1:], planes=len(x))
        _assert_all(results.values(), expected, f"{kernel} of {x.shape}")


def test_the_order_shows_in_these_inputs(cases):
    _, x, (across, down, *_) = cases[-2]
    assert not torch.equal(across, x.double().sum(2).flatten())
    assert not torch.equal(down, x.double().cumsum(1)[:, -1].flatten())


def test_rows_wait_for_room_for_their_partials(monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "2")
    tensors = [spread(*shape) for shape in [(1, 3000, 20), (4, 2, 2), (3, 520, 17), (1, 257, 20)]]
    rows = [row_over(LINES, x.shape, [x]) for x in tensors]
    monkeypatch.setattr(cpu_launch.workshop().record, "partial_room", 100)
    launch([row for row, _ in rows], Work.KERNELS)
    for (_, results), x in zip(rows, tensors, strict=True):
        _assert_all(results, _expected(LINES, x))


@pytest.mark.parametrize("along", ["width", "height"])
def test_one_direction_alone(along):
    term = X.load().to(F64)
    kernel = Kernel(along, [X, RESULTS[0]], {}, {RESULTS[0]: line_sum(term * term, along)})
    for shape in SHAPES[:-1]:
        x = spread(*shape)
        expected = _expected(LINES, x.double() ** 2)[along == "height"]
        _assert_all(results_of(kernel, shape, [x]), [expected], shape)


@pytest.mark.parametrize("width", [3, 16, 8200])
def test_maxima_keep_nan_and_order_zeros(width, target):
    x = torch.full((1, 4, width), -0.0)
    x[0, 1, 1], x[0, 2, -1], x[0, 3] = 0.0, math.nan, -math.inf
    _, _, across, down = results_of(LINES, x.shape, [x])
    assert_same_bits(across, torch.tensor([-0.0, 0.0, math.nan, -math.inf]).double())
    assert_same_bits(down, torch.tensor([-0.0, 0.0, *[-0.0] * (width - 3), math.nan]).double())
    for line, largest in zip(x[0], across, strict=True):
        assert_same_bits(results_of(WHOLE, (1, 1, width), [line])[1], largest)


@pytest.mark.parametrize("layout", ["dense", "gaps", "transposed"])
def test_values_by_row_and_column(layout, target):
    for shape in [*SHAPES[1:-1], (3, 70, 48)]:
        planes, height, width = shape
        x = {
            "dense": spread(*shape),
            "gaps": spread(planes, height + 1, width + 3)[:, 1:, 3:],
            "transposed": spread(planes, width, height).mT,
        }[layout]
        tensors = x, torch.randn(planes, height, 1), torch.randn(planes, 1, width)
        terms = x * tensors[1] * tensors[2]
        for kernel in SCALED_LINES, SCALED_WHOLE:
            _assert_all(
                results_of(kernel, shape, tensors), _expected(kernel, terms), f"{kernel} {shape}"
            )
        results_of(SCALING, shape, tensors)
        assert_same_bits(x, terms, shape)


@pytest.mark.parametrize("kernel", [SCALED_LINES, SCALED_WHOLE, SCALING])
def test_values_by_row_and_column_are_read_in_place(kernel):
    tensors = torch.ones(1, 5, 768), torch.ones(5, 1), torch.ones(768)
    assert sweep.steps_in_place(row_over(kernel, (1, 5, 768), tensors)[0]) == ((1, 0), (2, 1))


@pytest.mark.parametrize("shape", [(2, 300, 50), (700, 3, 3), (1, 2, 8300)])
def test_lines_of_blocks_and_indices(shape, target):
    format, count = ScaledBytes(signed=True), math.prod(shape)
    buffers = format.buffers("x")
    term = format.read("x") + element_index().to(F32)
    tensors = torch.randint(-126, 127, shape, dtype=torch.int8), spread(-(-count // 128)).abs()
    named = {b.name: t.flatten() for b, t in zip(buffers, tensors, strict=True)}
    terms = named["y"] = torch.empty(count)
    interpret(Kernel("decode", [*buffers, Y], {Y: term}), named, {}, first_index=5)
    for kernel in by_line(buffers, term), of_whole(buffers, term):
        results = results_of(kernel, shape, tensors, first_index=5)
        _assert_all(results, _expected(kernel, terms.view(shape)))


def _gated(name):
    """Each way in which stores and reductions meet."""
    x, y, total = X.load(), Y.load() * 0.5 + X.load(), tensor_sum(X.load())
    format = ScaledBytes(signed=True) if name == "in blocks" else Nearest(torch.float32)
    stores = format.write("y", x if name == "in blocks" else y, constant(9, I32))
    if name == "carried":
        stores[X] = y / (tensor_max(y) + total).to(F32)
    if name == "twice":
        stores = {Y: y / total.to(F32)}
    results = {} if name == "alone" else {RESULTS[0]: total}
    gate = SWITCH.load() < scalar("limit", F32)
    buffers = dict.fromkeys([X, SWITCH, *stores, *results])
    return Kernel(name, list(buffers), stores, results, gate=gate, scalars=["unused", "limit"])


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("name", ["alone", "beside", "in blocks", "carried", "twice"])
def test_a_gate_stops_stores_but_not_results(name, step):
    kernel, shape = _gated(name), (1, 1, 20_001)
    for switch in 0.0, 2.0, math.nan:
        named = {
            b.name: torch.rand(b.length(shape[2]) * step).to(b.dtype)[:: step if b is X else 1][
                : b.length(shape[2])
            ]
            for b in kernel.buffers
            if b not in kernel.results
        }
        named["switch"].fill_(switch)
        before = [tensor.clone() for tensor in named.values()]
        expected = {key: tensor.clone() for key, tensor in named.items()}
        expected |= {buffer.name: torch.empty(1).double() for buffer in kernel.results}
        interpret(kernel, expected, {"limit": 1.0})
        row, results = row_over(kernel, shape, named.values())
        row.scalars[1] = 1.0
        launch([row], Work.KERNELS)
        _assert_all([*named.values(), *results], expected.values())
        assert all(map(torch.equal, before[2:], list(named.values())[2:])) == (switch != 0)


def test_rows_share_scalars_and_leave_unused_buffers_alone():
    kernel = Kernel("fill", [X, Y], {X: scalar("b", F32)}, scalars=["a", "b"])
    tensors, nowhere = [torch.zeros(3), torch.zeros(3)], torch.empty(0)
    first, _ = row_over(kernel, (1, 1, 3), [tensors[0], nowhere])
    second, _ = row_over(kernel, (1, 1, 3), [tensors[1], nowhere], scalars=first.scalars)
    first.scalars[1] = 4.0
    launch([first, second], Work.KERNELS)
    assert torch.cat(tensors).tolist() == [4.0] * 6


def test_a_deep_graph_compiles():
    value = X.load()
    for _ in range(1500):
        value = value + 1.0
    kernel, x, y = Kernel("deep", [X], {X: value}), torch.zeros(9), torch.zeros(9)
    results_of(kernel, (1, 1, 9), [x])
    interpret(kernel, {"x": y}, {})
    assert x.tolist() == y.tolist() == [1500.0] * 9


@pytest.mark.parametrize(
    ("stores", "results", "options", "message"),
    [
        ({SWITCH: X.load()}, {}, {}, "uniform"),
        ({}, {Y: tensor_sum(X.load())}, {}, "float64"),
        ({}, {RESULTS[1]: tensor_sum(X.load())}, {}, "no other use"),
        ({}, {RESULTS[0]: tensor_sum(tensor_max(X.load()))}, {}, "depends on another"),
        ({X: X.load()}, {RESULTS[0]: line_sum(X.load(), "width")}, {}, "nothing else"),
        ({X: X.load()}, {}, {"gate": X.load() < 1.0}, "gate"),
        ({X: scalar("a", F32)}, {}, {"scalars": ["b"]}, "does not list"),
    ],
)
def test_a_kernel_that_no_back_end_could_run_is_refused(stores, results, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Kernel("bad", [X, Y, SWITCH, RESULTS[0]], stores, results, **options)


@pytest.mark.parametrize("options", [{}, {"plane": (0, 3)}, {"plane": (2, 2)}])
def test_planes_must_cover_the_row(options):
    with pytest.raises(ValueError, match="plane"):
        Row(LINES, 6, None, torch.device("cpu"), **options)
