"""Bad input gets an error that names the parameter and the cause, before anything has changed."""

import math

import pytest
import torch

from tests.optim.catalogue import (
    ADAGRAD,
    ADAM,
    BF16,
    F32,
    F64,
    INT8,
    SGD,
    bits,
    every_kind,
    over,
    parameters,
    random_weights,
    refused,
    snapshot,
    train,
    weight,
)

OVERSHOOT = -1e-3
SCHEDULED = {"lr", "weight_decay", "momentum", "dampening"}
"""A schedule may carry these below zero during a run. test_habits.py has the results."""
NOT_A_SIZE = [OVERSHOOT, math.nan, math.inf, "0.1.2", "true", None, 1j, torch.ones(2)]
BAD_VALUES = {
    "lr": NOT_A_SIZE,
    "eps": NOT_A_SIZE,
    "weight_decay": NOT_A_SIZE,
    "lr_decay": NOT_A_SIZE,
    "initial_accumulator_value": NOT_A_SIZE,
    "momentum": NOT_A_SIZE,
    "dampening": NOT_A_SIZE,
    "betas": [0.9, (0.9,), (0.9, 0.9, 0.9), (1.0, 0.9), (0.9, -0.1), (0.9, math.nan), "ab", None],
    "trust_bounds": [1.0, (2, 1), (-1, 1), (0, math.nan), (math.inf, math.inf)],
    "amsgrad": ["Flase", 2],
    "nesterov": ["None"],
    "bias_correction": ["no"],
    "maximize": ["", None],
    "state_dtype": [torch.float16, torch.uint8, F64, "float16", "int7", "nn"],
    "rounding": ["kahan", None],
    "max_grad_norm": [0, -1.0, math.nan, True, "one"],
    "skip_nonfinite": ["yes"],
    "seed": [0.5, 2**64, None],
    "undo": [2],
    "offload": ["cpu"],
}


@every_kind
def test_bad_options_wherever_they_are_given(kind):
    optimizer = train(kind([{"params": [p]} for p in random_weights()]), range(2))
    group = optimizer.param_groups[2]
    for name in sorted(BAD_VALUES.keys() & optimizer.defaults.keys()):
        good = group[name]
        for bad in BAD_VALUES[name]:
            with pytest.raises(ValueError, match=f"Invalid {name}="):
                kind([weight([1.0])], **{name: bad})
            with refused(optimizer, f"(?s)Invalid {name}=.* in param group 4"):
                optimizer.add_param_group({"params": [weight([1.0])], name: bad})
            if name in SCHEDULED and bad is OVERSHOOT:
                continue
            group[name] = bad
            with refused(optimizer, f"(?s)Invalid {name}=.* in param group 2"):
                optimizer.step()
        group[name] = good
    assert snapshot(train(optimizer, [2])) == snapshot(train(kind(random_weights()), range(3)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_grad_norm", 1),
        ("skip_nonfinite", True),
        ("seed", 1),
        ("undo", True),
        ("device_budget", 5),
    ],
)
def test_options_of_the_whole_optimizer_cannot_differ_by_group(name, value):
    first, second = weight([1.0], 1), weight([1.0], 1)
    with pytest.raises(ValueError, match=f"{name}.*whole optimizer"):
        ADAM([{"params": [first]}, {"params": [second], name: value}])
    optimizer = ADAM([{"params": [first]}, {"params": [second]}])
    optimizer.param_groups[1][name] = value
    with refused(optimizer, f"{name}.*whole optimizer"):
        optimizer.step()


@over("options", {"momentum": 0}, {"dampening": 0.5})
def test_nesterov_needs_momentum_and_no_dampening(options):
    with pytest.raises(ValueError, match="nesterov"):
        SGD([weight([1.0])], nesterov=True, **options)


@over("scale", 0, -1, math.inf, math.nan, 1e-60, "1", None, torch.ones(2))
def test_a_bad_loss_scale(scale):
    optimizer = train(ADAM(random_weights()), [0])
    with refused(optimizer, "loss_scale"):
        optimizer.step(loss_scale=scale)


@pytest.mark.parametrize(
    ("name", "value"),
    [("HOSTSTEP_TARGET", "sse9")] + [("HOSTSTEP_NUM_THREADS", v) for v in ("0", "two", "99999")],
)
@over("steps", 0, 2)
def test_a_bad_environment_value(name, value, steps, monkeypatch):
    optimizer = train(ADAM(random_weights(shapes=[(3,), (100_000,)])), range(steps))
    with monkeypatch.context() as patch:
        patch.setenv(name, value)
        with refused(optimizer, f"{name}.*{value}"):
            train(optimizer, [0])


def named(kind, dtype=F32, steps=2, **options):
    """The parameter to spoil comes last, so that a late check would leave the first one updated."""
    good, bad = random_weights(dtype, [(5,), (4, 6)])
    optimizer = train(kind([("good", good), ("bad", bad)], **options), range(steps))
    good.grad, bad.grad = torch.ones_like(good), torch.ones_like(bad)
    return optimizer, bad


def spoil(tensor, values):
    tensor.data = values


def as_integers(param):
    param.requires_grad_(False).data = torch.ones(4, 6, dtype=torch.int32)


SPOILERS = {
    "int32": as_integers,
    "float8": lambda p: spoil(p, p.data.to(torch.float8_e4m3fn)),
    "shape": lambda p: spoil(p, torch.ones(6, 4)),
    r"shape \(4, 5\)": lambda p: spoil(p.grad, torch.ones(4, 5)),
    r"shape \(1, 6\)": lambda p: spoil(p.grad, torch.ones(1, 6)),
    "int64 gradient": lambda p: spoil(p.grad, torch.ones(4, 6, dtype=torch.int64)),
    "complex64 gradient": lambda p: spoil(p.grad, torch.ones(4, 6, dtype=torch.complex64)),
    "overlaps itself": lambda p: spoil(p, torch.ones(6).expand(4, 6)),
    "overlaps": lambda p: spoil(p, torch.ones(20).as_strided((4, 6), (3, 1))),
    "negated": lambda p: spoil(p, torch.ones(4, 6, dtype=torch.complex64).conj().imag),
}
"""By the words that the error must have."""


@every_kind
@over("cause", *SPOILERS)
@over("steps", 0, 2)
def test_a_weight_or_gradient_that_does_not_fit(kind, cause, steps):
    optimizer, bad = named(kind, steps=steps)
    SPOILERS[cause](bad)
    with refused(optimizer, f"parameter 'bad'.*{cause}"):
        optimizer.step()


@over("what", "weight", "grad", "exp_avg")
@over("size", 0, 8)
def test_storage_that_has_been_freed(what, size):
    optimizer, bad = named(ADAM)
    good = parameters(optimizer)[0]
    before = bits([good, optimizer.state[good]])
    tensor = {"weight": bad, "grad": bad.grad, "exp_avg": optimizer.state[bad]["exp_avg"]}[what]
    tensor.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match=f"parameter 'bad'.*{what}.*freed"):
        optimizer.step()
    assert bits([good, optimizer.state[good]]) == before


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(3, device="meta"), "meta"),
        (lambda: torch.ones(3).to_sparse(), "dense"),
        (lambda: torch.ones(3).to_mkldnn(), "dense"),
    ],
)
def test_a_weight_without_plain_memory(make, cause):
    good, bad = weight([1.0], 1), make().requires_grad_()
    bad.grad = make()
    optimizer = ADAM([{"params": [good]}, {"params": [bad]}])
    with pytest.raises((TypeError, ValueError), match=f"parameter 0 of group 1.*{cause}"):
        optimizer.step()
    assert good == 1 and not optimizer.state


@every_kind
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.ones(4, 5), "shape"),
        (torch.ones(24), "shape"),
        (torch.ones(4, 6, dtype=torch.int32), "dtype"),
        (torch.ones(4, 6).to_sparse(), "dense"),
        (torch.ones(4, 1).expand(4, 6), "overlaps itself"),
        (0.0, "tensor"),
    ],
    ids=["smaller", "flat", "dtype", "sparse", "broadcast", "number"],
)
def test_a_moment_that_does_not_fit(kind, value, cause):
    optimizer, bad = named(kind)
    name = kind.moments[-1]
    good, optimizer.state[bad][name] = optimizer.state[bad][name], value
    with refused(optimizer, f"parameter 'bad'.*{name}.*{cause}"):
        optimizer.step()
    optimizer.state[bad][name] = good
    assert snapshot(train(optimizer, [5])) == snapshot(train(named(kind)[0], [5]))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("step", -1),
        ("step", torch.tensor(math.nan)),
        ("step", torch.ones(2)),
        ("step", None),
        ("exp_avg_codes", None),
        ("exp_avg_scales", torch.ones(2)),
        ("exp_avg_sq_codes", torch.ones(4, 6, dtype=INT8)),
        ("weight_residual", torch.ones(4, 6, dtype=INT8)),
        ("block_layout", torch.tensor([[0, 0], [1, 1]])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_state_that_does_not_fit(key, value):
    optimizer, bad = named(ADAM, BF16, state_dtype=INT8)
    optimizer.state[bad][key] = value
    with refused(optimizer, f"parameter 'bad'.*{key}"):
        optimizer.step()


def test_a_step_count_spoilt_in_place():
    optimizer, _ = named(ADAM)
    for state in optimizer.state.values():
        state["step"].fill_(-1)
    with refused(optimizer, "parameter 'good'.*step"):
        optimizer.step()


def test_two_moments_in_one_tensor():
    optimizer, bad = named(ADAM)
    optimizer.state[bad]["exp_avg"] = optimizer.state[bad]["exp_avg_sq"]
    with refused(optimizer, "parameter 'bad'.*overlap"):
        optimizer.step()


def test_an_option_changed_so_that_the_state_no_longer_fits():
    optimizer, _ = named(ADAM)
    optimizer.param_groups[0]["amsgrad"] = True
    with refused(optimizer, "parameter 'good'.*state"):
        optimizer.step()


class TestSparseGradients:
    def test_with_decay(self):
        optimizer, bad = named(ADAGRAD, weight_decay=0.1)
        bad.grad = bad.grad.to_sparse()
        with refused(optimizer, "parameter 'bad'.*weight_decay"):
            optimizer.step()

    @over("row", 4, -1)
    def test_that_name_a_row_that_is_not_there(self, row):
        optimizer, bad = named(ADAGRAD)
        bad.grad = torch.sparse_coo_tensor(
            [[row]], torch.ones(1, 6), (4, 6), check_invariants=False
        )
        with refused(optimizer, "parameter 'bad'", Exception):
            optimizer.step()

    def test_of_a_weight_that_overlaps_itself(self):
        optimizer, bad = named(ADAGRAD)
        bad.grad, bad.data = bad.grad.to_sparse(1), torch.ones(4, 1).expand(4, 6)
        with refused(optimizer, "parameter 'bad'.*overlaps itself"):
            optimizer.step()


class TestRollback:
    def test_a_refused_step_leaves_the_last_good_one_to_roll_back(self):
        optimizer, bad = named(ADAM, undo=True)
        before = snapshot(optimizer)
        optimizer.step()
        bad.grad.data = torch.ones(3)
        with refused(optimizer, "shape"):
            optimizer.step()
        optimizer.rollback()
        assert snapshot(optimizer) == before

    @over("change", "shape", "dtype", "state", "overlap")
    def test_it_is_refused_whole_if_a_tensor_no_longer_fits(self, change):
        optimizer, _ = named(ADAM, undo=True)
        first = parameters(optimizer)[0]  # A rollback comes to it last.
        if change == "state":
            optimizer.state[first].clear()
        else:
            unfit = {"shape": torch.ones(6), "dtype": first.data.half()}
            first.data = unfit.get(change, torch.ones(1).expand(5))
        with refused(optimizer, "parameter 'good'"):
            optimizer.rollback()


def test_a_closure_that_raises_changes_nothing():
    optimizer, _ = named(ADAM)
    with refused(optimizer, "division", ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
