"""What every optimizer promises, whatever its rule. Each is dealt one format for each contract."""

import copy
import math
import pickle

import llvmlite.binding
import pytest
import torch

from tests.optim.catalogue import (
    BF16,
    F16,
    F32,
    F64,
    FORMATS,
    INT8,
    assert_near,
    bits,
    copies,
    give_gradients,
    moments_of,
    over,
    parameters,
    refused,
    snapshot,
    through_a_file,
    train,
    weight,
)
from tests.rules.catalogue import BY_NAME, TABLE, dealt, matrices

every_entry = over("entry", *TABLE)
LARGE = ((9, 31), (517, 611))
"""The second is more than one slab, and enough for threads and for trading state with backups."""


def in_some_format(seed):
    cases = [
        pytest.param(entry, *FORMATS[name], id=f"{entry}-{name}")
        for entry, name in dealt(list(FORMATS), seed)
    ]
    return pytest.mark.parametrize(("entry", "dtype", "options"), cases)


@in_some_format(0)
def test_a_format_follows_float64(entry, dtype, options):
    start = matrices(dtype)
    narrow = entry(copies(start), **options)
    wide = entry([weight(param.detach(), dtype=F64) for param in start])
    for seed in range(5):
        train(narrow, [seed])
        for param, other in zip(parameters(narrow), parameters(wide), strict=True):
            other.grad = param.grad.double()
        wide.step()
    for master, other, first in zip(narrow.master_weights(), parameters(wide), start, strict=True):
        lossy = "state_dtype" in options or repr(entry) == "Muon"
        allowed = (other - first).norm() * (0.15 if lossy else 1e-3)
        if "rounding" in options:
            allowed += 2 * torch.finfo(dtype).eps * other.norm()
        assert (master - other).norm() <= allowed


@in_some_format(0)
def test_resuming_and_pickling_keep_every_bit(entry, dtype, options):
    optimizer = train(entry(matrices(dtype), ema_decay=0.7, seed=3, **options), range(2))
    resumed = entry(copies(parameters(optimizer)), lr=1.0, **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    others = [resumed, pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)]
    expected = snapshot(train(optimizer, range(2, 4)))
    for other in others:
        assert type(other) is entry.kind
        assert snapshot(train(other, range(2, 4))) == expected


@in_some_format(0)
def test_offload_gives_the_same_bits(entry, dtype, options):
    here, there = (
        train(entry(matrices(dtype), ema_decay=0.7, offload=offload, **options), range(3))
        for offload in (False, True)
    )
    assert snapshot(here) == snapshot(there)


@in_some_format(1)
def test_skipping_and_rolling_back_leave_no_trace(entry, dtype, options):
    shapes = [(9, 31), (260, 260)]
    plain = entry(matrices(dtype, shapes), ema_decay=0.7, **options)
    careful = entry(
        matrices(dtype, shapes), ema_decay=0.7, undo=True, skip_nonfinite=True, **options
    )
    for seed in range(3):
        train(careful, [99]).rollback()
        assert snapshot(careful) == snapshot(plain)
        parameters(careful)[-1].grad[5, 5] = math.inf
        careful.step()
        assert careful.step_skipped
        assert snapshot(train(careful, [seed])) == snapshot(train(plain, [seed]))


@every_entry
def test_clipping_loss_scale_and_maximize_act_on_the_gradient(entry):
    fused, by_hand = entry(matrices(), max_grad_norm=4.0, maximize=True), entry(matrices())
    for seed in range(3):
        give_gradients(parameters(by_hand), seed)
        for param, other in zip(parameters(fused), parameters(by_hand), strict=True):
            param.grad = -64 * other.grad
        norm = torch.nn.utils.clip_grad_norm_(parameters(by_hand), 4.0)
        fused.step(loss_scale=64)
        by_hand.step()
        assert_near(fused.grad_norm, norm)
    for index, (param, other) in enumerate(zip(*map(parameters, (fused, by_hand)), strict=True)):
        assert_near(param, other, 1e-3 if repr(entry) == "Muon" else 1e-5)
        for key, value in moments_of(by_hand, index).items():
            assert_near(moments_of(fused, index)[key], value, 1e-5)


@every_entry
def test_a_scheduler_is_followed_and_compiles_nothing(entry, monkeypatch):
    optimizer = entry(matrices())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.5, total_iters=6)
    train(optimizer, [0])
    monkeypatch.setattr(llvmlite.binding, "parse_assembly", None)
    for seed in range(1, 9):
        scheduler.step()
        group = optimizer.param_groups[0]
        group |= {"weight_decay": 0.1 * (seed % 2)} if "weight_decay" in group else {}
        afresh = copy.deepcopy(optimizer)
        assert snapshot(train(optimizer, [seed])) == snapshot(train(afresh, [seed]))


@every_entry
def test_the_number_of_threads_changes_no_bit(entry, monkeypatch):
    shapes, results = [(9, 31), (70, 4001)] if repr(entry) == "Muon" else LARGE, []
    for threads in ("1", "3"):
        monkeypatch.setenv("HOSTSTEP_NUM_THREADS", threads)
        results.append(snapshot(train(entry(matrices(F32, shapes)), range(2))))
    assert results[0] == results[1]


@over("name", "Adafactor", "Staged")
def test_torchs_threads_change_no_bit_of_rows_and_columns(name):
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            shapes = [(3, 200_003), (200_003, 3), *LARGE]
            results.append(snapshot(train(BY_NAME[name](matrices(F32, shapes)), range(2))))
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1]


@over("name", "Adafactor", "Staged")
@pytest.mark.parametrize(("dtype", "state_dtype"), [(BF16, INT8), (F16, BF16)], ids=str)
def test_slabs_read_narrow_formats_and_views(name, dtype, state_dtype):
    """The transposed weight has gaps, and its slabs do not end where its rows' blocks do."""
    values = torch.randn(701, 2 * 403).to(dtype)[:, ::2].T
    narrow = BY_NAME[name]([torch.nn.Parameter(values)], state_dtype=state_dtype)
    wide = BY_NAME[name]([weight(values, dtype=F64)])
    (param,), (other,), start = parameters(narrow), parameters(wide), values.clone()
    for seed in range(2):
        train(narrow, [seed])
        other.grad = param.grad.double()
        wide.step()
    assert (narrow.master_weights()[0] - other).norm() < 0.03 * (other - start).norm()


@every_entry
def test_bad_state_is_refused_before_any_write(entry):
    optimizer = train(entry(matrices()), [0])
    state = optimizer.state[parameters(optimizer)[-1]]
    for key, good in list(state.items()):
        state[key] = torch.ones(2, 2)
        with refused(optimizer, key):
            optimizer.step()
        state[key] = good


@every_entry
def test_it_steps_under_inference_mode_autocast_and_another_default_dtype(entry):
    expected, optimizer = snapshot(train(entry(matrices()), range(3))), entry(matrices())
    with torch.inference_mode():
        train(optimizer, [0])
    with torch.autocast("cpu"):
        train(optimizer, [1])
    torch.set_default_dtype(F64)
    try:
        train(optimizer, [2])
    finally:
        torch.set_default_dtype(F32)
    assert snapshot(optimizer) == expected


@every_entry
def test_gradients_are_left_alone_and_autograd_sees_the_write(entry):
    params = matrices()
    give_gradients(params, 0)
    grads, loss = bits([param.grad for param in params]), params[0].square().sum()
    entry(params).step()
    assert bits([param.grad for param in params]) == grads
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@over("name", "Adamax", "Adadelta", "RMSprop")
def test_int8_state_does_not_drift(name):
    states = []
    for state_dtype in (F32, INT8):
        optimizer = BY_NAME[name]([weight(torch.zeros(1024))], state_dtype=state_dtype)
        states.append(moments_of(train(optimizer, range(2000))))
    for key, value in states[0].items():
        assert 0.95 < states[1][key].abs().mean() / value.abs().mean() < 1.05, key


@every_entry
def test_the_step_inside_backward_gives_the_same_bits(entry):
    waits = repr(entry) == "Prodigy"  # For every gradient, on the host.
    inside, after = entry(matrices(), offload=waits), entry(matrices())
    for _ in range(2):
        with inside.step_in_backward():
            sum(param.sin().sum() for param in parameters(inside)).backward()
        sum(param.sin().sum() for param in parameters(after)).backward()
        after.step()
        after.zero_grad()
    assert snapshot(inside) == snapshot(after)
