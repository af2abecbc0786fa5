"""Faults that users of other optimizers have met, each with the result that the formula gives."""

import inspect
import math

import pytest
import torch

from tests.optim.catalogue import (
    ADAGRAD,
    ADAM,
    ADAMW,
    BF16,
    F16,
    F32,
    INT8,
    KINDS,
    LAMB,
    LION,
    SGD,
    assert_follows,
    assert_near,
    bits,
    every_dtype,
    every_kind,
    master,
    moments_of,
    over,
    random_weights,
    refused,
    set_grad,
    snapshot,
    train,
    weight,
)
from tests.optim.formulas import Model


@every_kind
@every_dtype
def test_tails_and_unaligned_views(kind, dtype, target):
    lengths = [0, 1, 7, 15, 17, 1023, 1024, 1025]
    arenas = [torch.ones(length + 65, dtype=dtype) for length in lengths]
    views = [torch.nn.Parameter(arena[1:-64]) for arena in arenas]
    for view in views:
        view.grad = torch.ones(len(view) + 1, dtype=dtype)[1:]
    whole = [weight(torch.ones(length), 1, dtype) for length in lengths]
    optimizer = kind(whole + views)
    optimizer.step()
    for param, full in zip(whole + views, optimizer.master_weights(), strict=True):
        assert_near(full, 0.9)
        assert_near(param, torch.full_like(param, 0.9))
    for arena in arenas:
        assert arena[0] == 1 and (arena[-64:] == 1).all()


@every_kind
@every_dtype
def test_a_gradient_laid_out_unlike_its_weight(kind, dtype):
    param = weight(torch.zeros(2, 3), dtype=dtype)
    param.grad = torch.tensor([[1, -1]] * 3, dtype=dtype).T
    assert not param.grad.is_contiguous()
    optimizer = kind([param])
    optimizer.step()
    assert_near(master(optimizer), [[-0.1], [0.1]])


@every_kind
@every_dtype
def test_each_tensor_counts_its_own_steps(kind, dtype):
    options = {ADAGRAD: {"lr_decay": 0.5}, SGD: {"dampening": 0.5}}.get(kind, {})
    early, late = weight([1.0], 1, dtype), weight([1.0], None, dtype)
    models = [Model(kind, param, **options) for param in (early, late)]
    optimizer = kind([early, late], **options)
    for _ in range(2):
        optimizer.step()
        models[0].step(early.grad)
    assert late == 1 and late not in optimizer.state
    set_grad(late, 1)
    optimizer.step()
    assert_follows(optimizer, [model.step(early.grad) for model in models])
    assert_near(optimizer.master_weights()[1], 0.9)
    if kind in (ADAM, ADAMW, LION):
        assert_near(master(optimizer), 0.7)


@every_dtype
@pytest.mark.parametrize(
    ("kind", "grad", "decay", "expected"),
    [
        (ADAMW, 1, 0.1, 0.89),
        (ADAM, 0, 0.1, 0.9),
        (ADAMW, 0, 0.1, 0.99),
        (ADAGRAD, 0, 0.1, 0.9),
        (SGD, 0, 0.1, 0.99),
        (LAMB, 0, 0.1, 0.9),
        (LION, -0.01, 0.5, 1.05),
    ],
    ids=str,
)
def test_where_decay_goes(kind, dtype, grad, decay, expected):
    optimizer = kind([weight([1.0], grad, dtype)], weight_decay=decay)
    optimizer.step()
    assert_near(master(optimizer), expected)


@every_kind
@every_dtype
def test_a_zero_gradient_of_either_sign_moves_nothing(kind, dtype):
    optimizer = kind([weight(torch.ones(40), [0.0, -0.0] * 20, dtype)])
    optimizer.step()
    assert (master(optimizer) == 1).all()


@every_kind
@every_dtype
def test_a_nan_gradient_is_not_hidden(kind, dtype):
    param = weight(torch.ones(40), [math.nan, 1.0] * 20, dtype)
    kind([param]).step()
    assert param[::2].isnan().all()
    if kind is not LAMB:  # Its norm takes the NaN to the whole tensor.
        assert_near(param[1::2], torch.full((20,), 0.9, dtype=dtype))


@every_dtype
def test_lambs_trust_ratio_is_each_tensors_own(dtype):
    optimizer = LAMB([weight([3.0, 4.0], 1, dtype), weight([0.0, 0.0], 1, dtype)])
    optimizer.step()
    sized, zero = optimizer.master_weights()
    assert_near(sized, [2.64645, 3.64645], 2e-6)
    assert_near(zero, -0.1)


@pytest.mark.parametrize(("bounds", "trust"), [((0, 2), 2), ((5, 9), 5), ((1, math.inf), 3.535534)])
def test_lambs_trust_bounds(bounds, trust):
    param = weight([3.0, 4.0], 1)
    LAMB([param], trust_bounds=bounds).step()
    assert_near(param, [3 - 0.1 * trust, 4 - 0.1 * trust])


@over("size", 1e-30, 1e30)
def test_lambs_norms_neither_overflow_nor_vanish(size):
    param = weight([3 * size, 4 * size], 1)
    LAMB([param]).step()
    assert_near(param.double() / size, [2.64645, 3.64645], 2e-6)


def row_one_twice(dtype):
    values = torch.ones(2, 2, dtype=dtype)
    return torch.sparse_coo_tensor([[1, 1]], values, (3, 2), check_invariants=True)


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(F32, None), (BF16, None), (F16, None), (F32, BF16), (F32, INT8)]
)
def test_a_sparse_gradient_that_names_a_row_twice(dtype, state_dtype):
    table, dense = weight(torch.ones(3, 2), dtype=dtype), weight([1.0], 2, dtype)
    table.grad = row_one_twice(dtype)
    optimizer = ADAGRAD([table], state_dtype=state_dtype)
    optimizer.add_param_group({"params": [dense]})
    optimizer.step()
    optimizer.step()
    rows, joined = optimizer.master_weights()
    assert_near(rows, [[1], [0.82929], [1]], 2e-6)
    assert_near(joined, 0.82929, 2e-6)
    assert_near(moments_of(optimizer, 0)["sum"], [[0], [8], [0]])
    assert_near(moments_of(optimizer, 1)["sum"], 8)
    assert not table.grad.is_coalesced() and table.grad._nnz() == 2


@over("kind", ADAM, ADAMW, LION, LAMB)
def test_rules_that_move_every_row_refuse_a_sparse_gradient(kind):
    table = weight(torch.ones(3, 2))
    table.grad = row_one_twice(F32)
    optimizer = kind([weight([1.0], 1), table])
    with refused(optimizer, "parameter 1 of group 0.*sparse"):
        optimizer.step()


@every_kind
@over("rounding", "compensated", "nearest")
def test_fp16_gradients_whose_squares_underflow(kind, rounding):
    param = weight([1.0, 1.0], [0.0, 1e-4], F16)
    model = Model(kind, param).step(param.grad)
    kind([param], rounding=rounding).step()
    assert_near(param, model.weight, 3e-4)
    if kind not in (LAMB, SGD):
        assert_near(param, [1, 0.9], 3e-4)


def subnormals_survive():
    return sum([5e-324, 5e-324]) > 0 and bits(torch.tensor(1e-38) / 4) != bits(torch.tensor(0.0))


@every_kind
@over("state_dtype", F32, BF16)
def test_no_stored_moment_is_subnormal(kind, state_dtype):
    # Of these gradients, some start in the subnormal range and others decay through it.
    param = weight(torch.ones(40), torch.logspace(-39, 0, 40))
    optimizer = kind([param], state_dtype=state_dtype)
    history = []
    for _ in range(3001 if state_dtype is F32 else 300):
        optimizer.step()
        param.grad.zero_()
        history += [optimizer.state[param][name].clone() for name in kind.moments]
    stored = torch.stack(history).abs()
    assert (stored > 0).any()
    assert not ((stored > 0) & (stored < torch.finfo(F32).smallest_normal)).any()
    assert subnormals_survive()


@every_kind
def test_the_callers_flush_mode_is_kept_and_changes_nothing(kind):
    def prepared():
        return kind([weight(torch.full((100_000,), 1e-39), 1e-30)], lr=1e-40)

    plain, flushing = prepared(), prepared()
    plain.step()
    assert torch.set_flush_denormal(True)
    try:
        flushing.step()
        assert not subnormals_survive()
    finally:
        torch.set_flush_denormal(False)
    assert snapshot(flushing) == snapshot(plain)


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in KINDS for name in kind.others], ids=str
)
@over("given", "to the constructor", "in a group")
def test_each_option_changes_the_result_as_the_formula_says(kind, name, given):
    # Decay, a fast beta2 and shrinking gradients give every option something to act on.
    base = {"weight_decay": 0.05} | ({"betas": (0.8, 0.7)} if "betas" in kind.defaults else {})
    flipped = {name: kind.others[name]}
    (param,) = random_weights(shapes=[(50,)])
    model, control = Model(kind, param, **base | flipped), Model(kind, param, **base)
    if given == "in a group":
        optimizer = kind([{"params": [param], **flipped}], **base)
    else:
        optimizer = kind([param], **base | flipped)
    for size in (1, 0.3, 0.1, 0.1):
        set_grad(param, size * torch.randn(50))
        optimizer.step()
        model.step(param.grad)
        control.step(param.grad)
    assert_follows(optimizer, [model], 1e-5)
    assert (model.weight - control.weight).abs().max() > 1e-3


@every_kind
def test_no_argument_is_left_untested(kind):
    precision = {"state_dtype", "rounding", "max_grad_norm", "skip_nonfinite", "seed", "undo"}
    of_torch = {"foreach", "fused", "capturable", "differentiable"}
    elsewhere = {"offload", "release_grads", "device_budget", "ema_decay", "ema_warmup"}
    arguments = set(inspect.signature(kind.ours).parameters) - {"params"} - elsewhere
    assert arguments - of_torch == kind.others.keys() | precision


@over("kind", ADAM, ADAMW, ADAGRAD, SGD)
def test_foreach_and_fused_only_pick_an_implementation(kind):
    results = [
        snapshot(train(kind(random_weights(), **options), range(2)))
        for options in ({}, {"foreach": True}, {"foreach": False}, {"fused": True})
    ]
    assert all(result == results[0] for result in results)


@every_kind
@over("name", "capturable", "differentiable", "amsgard")
def test_an_option_that_cannot_be_honoured_raises(kind, name):
    with pytest.raises((ValueError, TypeError), match=name):
        kind([weight([1.0])], **{name: True})
