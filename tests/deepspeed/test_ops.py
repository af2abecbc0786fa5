"""The op modules, against formulas and against bad input."""

import logging
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hoststep._backends.cpu.targets import available_targets
from hoststep.deepspeed import _updates, cpu_adagrad, cpu_adam, cpu_lion, fused_adam, fused_lion
from tests.deepspeed import formulas
from tests.deepspeed.formulas import (
    BF16,
    DTYPE_PAIRS,
    F16,
    assert_rounds_to,
    assert_same_bits,
    clones,
    sample,
)
from tests.spies import watch_builds

pytestmark = pytest.mark.usefixtures("ids")

ADAM = (0.1, 0.8, 0.95, 1e-3, 0.2)
LENGTHS = [0, 1, 7, 17, 1025]
CLEAR = torch.zeros(1, dtype=torch.int32)


@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids=str)
@pytest.mark.parametrize("decoupled", [0, 1])
def test_adam_follows_the_formula(dtypes, decoupled):
    for length in LENGTHS:
        for corrected in (False, True):
            tensors = sample(length, *dtypes)
            expected = formulas.adam(clones(tensors), 3, *ADAM, corrected, decoupled)
            assert cpu_adam.adam_update(decoupled, 3, *ADAM, corrected, *tensors) == 0
            assert_rounds_to(tensors, expected)


@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids=str)
def test_lion_and_adagrad_follow_their_formulas(dtypes):
    for length in LENGTHS:
        weight, grad, mean, square = sample(length, *dtypes)
        expected = formulas.lion(clones([weight, grad, mean]), 0.1, 0.875, 0.95, 0.2)
        assert cpu_lion.lion_update(0, 1, 0.1, 0.875, 0.95, 0.2, weight, grad, mean) == 0
        assert_rounds_to([weight, grad, mean], expected)
        expected = formulas.adagrad(clones([weight, grad, square]), 0.1, 1e-3, 0.2)
        assert cpu_adagrad.adagrad_update(0, 1, 0.1, 1e-3, 0.2, weight, grad, square) == 0
        assert_rounds_to([weight, grad, square], expected)


def test_lion_leaves_a_weight_with_no_gradient_and_no_momentum():
    weight = torch.ones(40)
    cpu_lion.lion_update(0, 1, 0.1, 0.9, 0.99, 0, weight, torch.zeros(40), torch.zeros(40))
    assert weight.eq(1).all()


def test_scaled_updates_and_the_copy_in_pieces(target):
    whole = sample(1000)
    pieces, copy = clones(whole), torch.empty(1000, dtype=BF16)
    expected = formulas.adam(clones(whole), 2, *ADAM, True, True, scale=0.3)
    assert cpu_adam.adam_update_scaled(1, 2, *ADAM, True, *whole, 0.3) == 0
    assert_rounds_to(whole, expected)
    assert cpu_adam.adam_copy_supported()
    assert cpu_adam.adam_grad_scale_supported()
    length = 333 * cpu_adam.adam_block_numel()
    for *piece, out in zip(*(tensor.split(length) for tensor in [*pieces, copy]), strict=True):
        assert cpu_adam.adam_update_scaled_copy(1, 2, *ADAM, True, *piece, 0.3, out) == 0
    assert_same_bits([*pieces, copy], [*whole, whole[0].bfloat16()])


@pytest.mark.parametrize("mode", [0, 1])
def test_fused_ops_take_lists_of_mixed_dtypes(mode):
    rows = [sample(length, *pair) for length, pair in zip(LENGTHS, DTYPE_PAIRS, strict=True)]
    weights, grads, means, squares = map(list, zip(*rows, strict=True))
    expected = [formulas.adam(clones(row), 4, *ADAM, True, mode) for row in rows]
    lists = [grads, weights, means, squares]
    assert fused_adam.multi_tensor_adam(2048, CLEAR, lists, *ADAM[:4], 4, mode, 1, ADAM[4]) == 0
    for row, wanted in zip(rows, expected, strict=True):
        assert_rounds_to(row, wanted)
    expected = [formulas.lion(clones(row[:3]), 0.1, 0.875, 0.95, 0.2) for row in rows]
    assert fused_lion.multi_tensor_lion(2048, CLEAR, lists[:3], 0.1, 0.875, 0.95, 1, 0.2) == 0
    for row, wanted in zip(rows, expected, strict=True):
        assert_rounds_to(row[:3], wanted)
    assert fused_lion.multi_tensor_lion(2048, CLEAR, [[], [], []], 0.1, 0.875, 0.95, 1, 0.2) == 0


def test_every_function_takes_its_documented_keywords():
    p, g, m, v = torch.ones(3), torch.ones(3), torch.zeros(3), torch.zeros(3)
    created = {"optimizer_id": 7, "weight_decay": 0, "should_log": False}
    bettas, betas = {"betta1": 0.9, "betta2": 0.99}, {"beta1": 0.9, "beta2": 0.99}
    common = {"step": 1, "lr": 0.1, "weight_decay": 0}
    single = common | {"optimizer_id": 7, "params": p, "grads": g}
    adam = single | betas | {"epsilon": 1e-8, "bias_correction": True}
    adam |= {"exp_avg": m, "exp_avg_sq": v}
    fused = common | betas | {"chunk_size": 64, "noop_flag": CLEAR}
    out = torch.empty(3, dtype=BF16)
    for rate in ("alpha", "lr"):
        assert cpu_adam.create_adam(**created, **bettas, eps=0, adamw_mode=True, **{rate: 1}) == 0
        assert cpu_lion.create_lion(**created, **bettas, **{rate: 1}) == 0
        assert cpu_adagrad.create_adagrad(**created, eps=0, **{rate: 1}) == 0
    for update in (
        lambda: cpu_adam.adam_update(**adam),
        lambda: cpu_adam.adam_update_scaled(**adam, grad_scale=1),
        lambda: cpu_adam.adam_update_scaled_copy(**adam, grad_scale=1, bf16_out=out),
        lambda: fused_adam.multi_tensor_adam(
            **fused, tensor_lists=[[g], [p], [m], [v]], eps=1e-8, mode=1, bias_correction=1
        ),
    ):
        assert update() == 0
        assert p.tolist() == pytest.approx([0.9] * 3)
        assert cpu_adam.adam_rollback(**adam) == 0
    cpu_lion.lion_update(**single, **betas, exp_avg=m)
    fused_lion.multi_tensor_lion(**fused, tensor_lists=[[g], [p], [m]])
    cpu_adagrad.adagrad_update(**single, epsilon=0, exp_avg_sq=v)
    assert p.tolist() == pytest.approx([0.7] * 3)
    for destroy in (cpu_adam.destroy_adam, cpu_lion.destroy_lion, cpu_adagrad.destroy_adagrad):
        assert destroy(optimizer_id=7) == 0
        with pytest.raises(ValueError, match="has the id 7"):
            destroy(7)
    with pytest.raises(TypeError, match="only one"):
        cpu_adam.create_adam(7, 0.1, lr=0.1)


def test_should_log_shows_the_target_and_settings(caplog, capsys, monkeypatch):
    monkeypatch.delenv("HOSTSTEP_TARGET", raising=False)
    cpu_adam.create_adam(0)
    assert not caplog.text
    cpu_adam.create_adam(0, lr=0.25, should_log=True)
    for word in (available_targets()[0].name, "lr=0.25", "adamw_mode=True"):
        assert word in caplog.text
    monkeypatch.setattr(logging.Logger, "hasHandlers", lambda _: False)
    cpu_lion.create_lion(0, should_log=True)
    assert "lr=0.001" in capsys.readouterr().out


def test_shapes_and_strides_may_differ_when_lengths_agree():
    weight, grad, mean, square = sample(12)
    expected = formulas.adam(clones([weight, grad, mean, square]), 1, *ADAM, True, True)
    strided = weight.view(3, 4).t().contiguous().t()
    cpu_adam.adam_update(1, 1, *ADAM, True, strided, grad, mean.view(2, 6), square)
    assert_rounds_to([strided.flatten(), grad, mean, square], expected)


OPS = {
    "adam": lambda i, step, p, g, m: cpu_adam.adam_update(i, step, *ADAM, True, p, g, m, p * p),
    "rollback": lambda i, step, p, g, m: cpu_adam.adam_rollback(i, step, *ADAM, 1, p, g, m, p * p),
    "lion": lambda i, step, *tensors: cpu_lion.lion_update(i, step, 0.1, 0.9, 0.99, 0, *tensors),
    "adagrad": lambda i, step, *tensors: cpu_adagrad.adagrad_update(i, step, 0.1, 0, 0, *tensors),
}
MISTAKES = {
    "has the id 99": lambda p, g, m: (99, 1, p, g, m),
    "count from 1": lambda p, g, m: (0, 0, p, g, m),
    "must be a whole number": lambda p, g, m: (0, 1.5, p, g, m),
    "gradient has 7 elements": lambda p, g, m: (0, 1, p, g[:7], m),
    "exp_avg.* has 7 elements": lambda p, g, m: (0, 1, p, g, m[:7]),
    "gradient has dtype": lambda p, g, m: (0, 1, p, g.half(), m),
    "exp_avg.* has dtype": lambda p, g, m: (0, 1, p, g, m.half()),
    "weight has dtype": lambda p, g, m: (0, 1, p.double(), g.double(), m.double()),
    "must be on cpu": lambda *tensors: (0, 1, *(tensor.to("meta") for tensor in tensors)),
    "grad is on meta": lambda p, g, m: (0, 1, p, g.to("meta"), m),
    "must be dense": lambda p, g, m: (0, 1, p, g.to_sparse(), m),
    "must be a tensor": lambda p, g, m: (0, 1, p, None, m),
    "overlap": lambda p, g, m: (0, 1, p, g, p),
}


def _fused_adam(_, step, p, g, m):
    lists = [[g], [p], [m], [p * p]]
    fused_adam.multi_tensor_adam(1, None, lists, 0.1, 0.9, 0.999, 1e-8, step, 1, 1, 0.0)


def _fused_lion(_, step, p, g, m):
    fused_lion.multi_tensor_lion(1, None, [[g], [p], [m]], 0.1, 0.9, 0.99, step, 0.0)


@pytest.mark.parametrize("op", [*OPS.values(), _fused_adam, _fused_lion])
def test_a_count_may_be_a_float_tensor_as_a_universal_checkpoint_leaves_it(op):
    weight, grad, _, moment = sample(8)
    outcomes = [clones([weight, grad, moment]) for _ in range(2)]
    for step, tensors in zip((3, torch.tensor(3.0)), outcomes, strict=True):
        op(0, step, *tensors)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("message", MISTAKES)
def test_bad_input_raises_before_any_write(op, message):
    weight, grad, _, moment = sample(8)
    OPS[op](0, 1, weight, grad, moment)  # A kept launch must not let the mistake through.
    before = clones([weight, grad, moment])
    with pytest.raises((TypeError, ValueError), match=message):
        OPS[op](*MISTAKES[message](weight, grad, moment))
    assert_same_bits([weight, grad, moment], before)


@pytest.mark.parametrize(
    ("position", "value"), [(0, math.nan), (1, 1.0), (2, -0.1), (3, -1.0), (4, math.nan)]
)
def test_bad_hyperparameters_raise(position, value):
    settings = [value if index == position else good for index, good in enumerate(ADAM)]
    with pytest.raises(ValueError, match=r"lr|betas|eps|weight_decay"):
        cpu_adam.adam_update(1, 1, *settings, True, *sample(4))


def test_a_bad_copy_or_list_raises_before_any_write():
    p, g, m, v = tensors = sample(8)
    before = clones(tensors)
    for out in (torch.empty(8, dtype=F16), torch.empty(7, dtype=BF16), None):
        with pytest.raises((TypeError, ValueError), match=r"bf16_out|copy has 7"):
            cpu_adam.adam_update_scaled_copy(1, 1, *ADAM, True, *tensors, 1.0, out)
    good = [[g], [p], [m], [v]]
    for message, chunk_size, flag, lists, mode in [
        ("tensor 1", 1, CLEAR, [[g, g[:3]], [p, p + 1], [m, m + 1], [v, v + 1]], 1),
        ("4 lists", 1, CLEAR, good[:3], 1),
        ("one length", 1, CLEAR, [[g, g], [p], [m], [v]], 1),
        ("chunk_size", 0, CLEAR, good, 1),
        ("noop_flag", 1, CLEAR + 1, good, 1),
        ("mode", 1, CLEAR, good, 2),
    ]:
        with pytest.raises(ValueError, match=message):
            fused_adam.multi_tensor_adam(chunk_size, flag, lists, *ADAM[:4], 1, mode, 1, 0)
    assert_same_bits(tensors, before)


def test_slots_are_reused_bounded_and_keep_no_tensor_alive(monkeypatch):
    built = watch_builds(monkeypatch)
    monkeypatch.setattr(_updates, "_kept", _updates._Kept())
    monkeypatch.setattr(_updates, "_MOST_KEPT_SLOTS", 4)  # A table counts as one too.
    rows = [sample(length) for length in (64, 65, 66)]
    for step in (1, 2, 3):
        for row in rows[:2]:
            row[1] = torch.randn_like(row[1])
            expected = formulas.adam(clones(row), step, *ADAM, True, True)
            cpu_adam.adam_update(1, step, *ADAM, True, *(tensor.data for tensor in row))
            assert_rounds_to(row, expected)
    assert len(built) == 2
    for row in (rows[2], rows[0]):
        cpu_adam.adam_update(1, 1, *ADAM, True, *row)
    assert len(built) == 4
    grad = weakref.ref(rows[0].pop(1))
    assert grad() is None


def test_threads_may_share_an_id():
    def train(tensors):
        for step in range(1, 30):
            cpu_adam.adam_update(1, step, *ADAM, True, *tensors)
        return tensors

    rows = [sample(50_000) for _ in range(4)]
    expected = [train(clones(row)) for row in rows]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(pool.map(train, rows), expected)
