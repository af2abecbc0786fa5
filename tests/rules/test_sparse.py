"""Sparse gradients: only the rows that they name change."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import hoststep
from tests.optim.catalogue import (
    BF16,
    C64,
    F16,
    F32,
    F64,
    INT8,
    assert_near,
    bits,
    copies,
    moments_of,
    over,
    refused,
    snapshot,
    through_a_file,
    weight,
)

NAMES = "SparseAdam", "Adagrad", "RowwiseAdagrad", "SGD"
every_name = over("name", *NAMES)
FORMATS = {
    "fp32": (F32, {}),
    "bf16": (BF16, {}),
    "fp16-bf16state": (F16, {"state_dtype": BF16}),
    "bf16-int8state": (BF16, {"state_dtype": INT8}),
}
every_format = pytest.mark.parametrize(("dtype", "options"), FORMATS.values(), ids=FORMATS)
LOOKUPS = [[7, 2, 7, 7, 29], [2, 3, 2], [], [29, 0, 7]]
"""Of 30 rows."""


def build(name, params, **options):
    return getattr(hoststep, name)(params, lr=0.1, **options)


def sparse(param, rows, values=None):
    """By default its values are small whole numbers, whose sums are exact in every dtype."""
    index = torch.tensor(rows, dtype=torch.int64)
    index = index[None] if index.dim() == 1 else index
    shape = index.shape[1], *param.shape[len(index) :]
    values = torch.randint(1, 9, shape) if values is None else torch.as_tensor(values).expand(shape)
    values = values.to(param.dtype).contiguous()
    return torch.sparse_coo_tensor(index, values, param.shape, check_invariants=False)


def by_formula(name, table, state, grad, rows, step):
    """In place, in float64, at lr=0.1."""
    rows = sorted(set(rows))
    grad = grad.double().to_dense()[rows]
    if name == "SparseAdam":
        mean = state[0][rows] = 0.9 * state[0][rows] + 0.1 * grad
        square = state[1][rows] = 0.999 * state[1][rows] + 0.001 * grad**2
        grad = mean / (square.sqrt() + 1e-8) * math.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    elif name != "SGD":
        state[0][rows] += grad**2 if name == "Adagrad" else (grad**2).mean(-1, keepdim=True)
        grad = grad / state[0][rows].sqrt()
    table[rows] -= 0.1 * grad


def follow_the_formula(name, param, tolerance, **options):
    optimizer, table = build(name, [param], **options), param.detach().double()
    state = torch.zeros(2, *param.shape, dtype=F64)
    for step, rows in enumerate(LOOKUPS, 1):
        param.grad, others = sparse(param, rows), sorted(set(range(30)) - set(rows))
        given, before = param.grad.clone(), optimizer.master_weights()[0]
        optimizer.step()
        by_formula(name, table, state, given, rows, step)
        (master,) = optimizer.master_weights()
        assert_near(master, table, tolerance)
        assert bits(master[others]) == bits(before[others])
        assert bits([param.grad._indices(), param.grad._values()]) == bits(
            [given._indices(), given._values()]
        )
    return optimizer


@every_name
@every_format
@over("width", 5, 37, 96, 128)
def test_named_rows_follow_the_formula_and_the_others_keep_their_bits(name, dtype, options, width):
    param = weight(torch.randn(30, width), dtype=dtype)
    follow_the_formula(name, param, 0.02 if options else 2e-6, **options)


@every_name
@over("layout", "transposed", "gaps", "3-D")
@over("state_dtype", None, INT8)
def test_tables_in_any_layout(name, layout, state_dtype):
    arena = torch.randn(30, 3, 14)
    before = arena.clone()
    views = {"transposed": torch.randn(9, 30).T, "gaps": arena[:, 1, ::2], "3-D": arena.mT}
    param = torch.nn.Parameter(views[layout])
    follow_the_formula(name, param, 0.02 if state_dtype else 2e-6, state_dtype=state_dtype)
    assert layout == "3-D" or torch.equal(arena[:, ::2], before[:, ::2])


@every_name
@over("option", "offload", "ema_decay")
@over("state_dtype", None, INT8)
def test_with_options_that_visit_every_row(name, option, state_dtype):
    param = weight(torch.randn(30, 5), dtype=BF16)
    options = {option: 0.5 if option == "ema_decay" else True, "state_dtype": state_dtype}
    follow_the_formula(name, param, 0.02 if state_dtype else 2e-6, **options)


def test_the_average_moves_in_rows_that_are_not_named():
    param = weight(torch.ones(2, 1))
    optimizer = build("SGD", [param], ema_decay=0.5)
    for row in (0, 1):
        param.grad = sparse(param, [row], 1.0)
        optimizer.step()
    assert_near(optimizer.ema_weights()[0], [[0.925], [0.95]])


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("SparseAdam", F32, {"betas": (0.5, 0.6), "eps": 0.3, "maximize": True}),
        ("Adagrad", F32, {"lr_decay": 0.5, "initial_accumulator_value": 2.0, "eps": 0.3}),
        ("Adagrad", F64, {"maximize": True}),
        ("SGD", C64, {}),
        ("SGD", F32, {"momentum": 0.5, "dampening": 0.2}),
        ("SGD", F32, {"momentum": 0.5, "nesterov": True}),
    ],
    ids=str,
)
@over("form", "rows", "vector", "elements")
def test_against_torch(name, dtype, options, form):
    param = weight(torch.randn((30,) if form == "vector" else (30, 6)), dtype=dtype)
    (other,) = copies([param])
    ours, theirs = (
        build(name, [param], **options),
        getattr(torch.optim, name)([other], 0.1, **options),
    )
    for rows in filter(None, LOOKUPS):
        param.grad = sparse(param, [rows, [r % 6 for r in rows]] if form == "elements" else rows)
        other.grad = param.grad.clone()
        ours.step()
        theirs.step()
        assert_near(param, other)
    for key, value in theirs.state[other].items():
        assert_near(ours.state[param][key], value.to_dense() if torch.is_tensor(value) else value)
    loaded = build(name, [weight(other.detach(), dtype=dtype)])
    loaded.load_state_dict(theirs.state_dict())
    for key, value in moments_of(ours).items():
        assert_near(moments_of(loaded)[key], value)


def test_rowwise_adagrad_with_single_elements_named():
    param = weight(torch.ones(2, 2))
    param.grad = sparse(param, [[0, 0, 0], [0, 1, 1]], [1.0, 3.0, 4.0])
    build("RowwiseAdagrad", [param]).step()
    assert_near(param, [[0.98, 0.86], [1, 1]])


@every_name
@over("state_dtype", None, BF16, INT8)
def test_the_state_of_other_rows_keeps_its_bits(name, state_dtype):
    param = weight(torch.randn(30, 128))
    optimizer = build(name, [param], state_dtype=state_dtype)
    param.grad = torch.randn(30, 128)
    optimizer.step()
    before = {key: value.clone() for key, value in moments_of(optimizer).items()}
    param.grad = sparse(param, [28, 29])
    optimizer.step()
    for key, value in moments_of(optimizer).items():
        assert bits(value[:28]) == bits(before[key][:28])
        assert not torch.equal(value[28:], before[key][28:])


def test_int8_state_of_a_row_that_shares_its_block_stays_near_its_value():
    param = weight(torch.zeros(256, 64), 1)
    optimizer = build("SparseAdam", [param], state_dtype=INT8)
    optimizer.step()
    for _ in range(100):
        param.grad = sparse(param, list(range(0, 256, 2)), torch.randn(128, 64))
        optimizer.step()
    assert abs(moments_of(optimizer)["exp_avg"][1::2].mean() - 0.1) < 0.005


def test_duplicates_are_added_in_order_and_in_at_least_fp32():
    param = weight(torch.zeros(2, 1))
    param.grad = sparse(param, [1, 0, 1, 1, 1], [[2.0**24], [5], [1], [-(2.0**24)], [3]])
    hoststep.SGD([param], lr=1).step()
    assert param.tolist() == [[-5], [-3]]
    param = weight(torch.zeros(1, 1), dtype=BF16)
    param.grad = sparse(param, [0] * 1024, 1.0)
    hoststep.SGD([param], lr=1).step()
    assert param.item() == -1024


def test_duplicates_whose_sum_is_beyond_fp16():
    param = weight(torch.zeros(1, 1), dtype=F16)
    param.grad = sparse(param, [0, 0], 49152.0)
    hoststep.SGD([param], lr=1).step(loss_scale=32768)
    assert param.item() == -3


@over("threads", "1", "3")
def test_many_rows_on_several_threads(threads, monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", threads)
    param = weight(torch.zeros(20_000, 37))
    param.grad = sparse(param, torch.randint(20_000, (30_000,)).tolist())
    hoststep.SGD([param], lr=1).step()
    assert torch.equal(param, -param.grad.to_dense())


@every_name
@over("bad", -1, 30, 2**40)
def test_an_index_out_of_range_is_refused_before_any_write(name, bad):
    first, param = weight([1.0], 1), weight(torch.ones(30, 4))
    optimizer = build(name, [first, param])
    param.grad = sparse(param, [0, bad, 1])
    with pytest.raises(ValueError, match=r"parameter 1.*outside 0 to 29"):
        optimizer.step()
    assert first == 1 and (param == 1).all() and not optimizer.state


@over("name", "SGD", "Adagrad")
def test_weight_decay_is_refused(name):
    param = weight(torch.ones(30, 4))
    param.grad = sparse(param, [0])
    with refused(optimizer := build(name, [param], weight_decay=0.1), "weight_decay"):
        optimizer.step()


@every_name
@every_format
def test_skipping_rolling_back_and_resuming(name, dtype, options):
    param = weight(torch.randn(30, 5), dtype=dtype)
    careful = build(name, [param], undo=True, skip_nonfinite=True, **options)
    (other,) = copies([param])
    plain = build(name, [other], **options)
    for rows in LOOKUPS:
        param.grad = sparse(param, [2, 11, 29, 2])
        careful.step()
        careful.rollback()
        param.grad = sparse(param, [2, 11], math.nan)
        careful.step()
        assert careful.step_skipped and snapshot(careful) == snapshot(plain)
        saved, plain = through_a_file(plain.state_dict()), build(name, [other], **options)
        plain.load_state_dict(saved)
        param.grad = other.grad = sparse(param, rows)
        careful.step()
        plain.step()
        assert snapshot(careful) == snapshot(plain)


@over("state_dtype", None, INT8)
def test_the_norm_is_that_of_the_summed_duplicates(state_dtype):
    dense, table = weight([1.0], 3), weight(torch.ones(30, 1))
    table.grad = sparse(table, [4, 4], 2.0)
    optimizer = build("SparseAdam", [dense, table], max_grad_norm=1.0, state_dtype=state_dtype)
    optimizer.step()
    assert_near(optimizer.grad_norm, 5)
    assert_near(moments_of(optimizer, 1)["exp_avg"][4], 0.08, 2e-3 if state_dtype else 1e-6)


@every_name
def test_dense_and_sparse_gradients_take_turns(name):
    """As with an embedding that is tied to an output layer, which some batches do not reach."""
    param = weight(torch.randn(30, 6))
    optimizer, table = build(name, [param]), param.detach().double()
    state = torch.zeros(2, 30, 6, dtype=F64)
    for step in range(1, 7):
        loss = torch.nn.functional.embedding(torch.tensor([3, 8, 3]), param, sparse=True).sum()
        (loss + param.square().sum() if step % 3 else loss).backward()
        assert param.grad.is_sparse == (step % 3 == 0)
        optimizer.step()
        by_formula(name, table, state, param.grad, range(30) if step % 3 else [3, 8], step)
        optimizer.zero_grad()
    assert_near(param, table, 2e-6)


def test_two_parameters_in_one_memory_both_step():
    table = torch.zeros(4, 2)
    params = [torch.nn.Parameter(table), torch.nn.Parameter(table)]
    for param, rows in zip(params, ([0, 1], [1, 2]), strict=True):
        param.grad = sparse(param, rows, 1.0)
    optimizer = hoststep.SGD(params, lr=1, undo=True)
    optimizer.step()
    assert table[:, 0].tolist() == [-1, -2, -1, 0]
    optimizer.rollback()
    assert not table.any()


@every_name
@over("options", {}, {"state_dtype": INT8, "undo": True, "max_grad_norm": 1.0})
def test_temporary_memory_does_not_grow_with_the_table(name, options):
    def allocated(rows):
        param = weight(torch.zeros(rows, 16), dtype=BF16)
        optimizer = build(name, [param], **options)
        param.grad = sparse(param, [5, 900, 5, 77])
        optimizer.step()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            optimizer.step()
        return sum(max(event.self_cpu_memory_usage, 0) for event in recorded.events())

    assert 0 < allocated(100_000) <= 1.1 * allocated(1000)
