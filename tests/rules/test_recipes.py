"""Adafactor's other recipes, and runs whose gradients stop."""

import pytest

import hoststep
from tests.optim.catalogue import (
    F32,
    F64,
    assert_near,
    copies,
    give_gradients,
    over,
    parameters,
    random_weights,
    weight,
)
from tests.rules.catalogue import TABLE


def test_adafactor_with_an_absolute_rate():
    param = weight([0.02], 1)
    hoststep.Adafactor([param], lr=1e-3, scale_parameter=False, relative_step=False).step()
    assert_near(param, 0.019, 1e-8)


@pytest.mark.parametrize(
    "recipe",
    [
        {"scale_parameter": False, "relative_step": False, "lr": 0.5},
        {"relative_step": False, "lr": 0.5, "eps": (1e-12, 2.0)},
        {"scale_parameter": False},
        {"warmup_init": True},
    ],
    ids=str,
)
def test_adafactor_follows_transformers(recipe):
    optimization = pytest.importorskip("transformers.optimization")
    start = random_weights(F64, [(7, 19), (5,), (2, 3, 4)])
    ours = hoststep.Adafactor(copies(start), weight_decay=0.1, **recipe)
    theirs = optimization.Adafactor(copies(start), weight_decay=0.1, **recipe)
    for seed in range(8):
        for optimizer in (ours, theirs):
            give_gradients(parameters(optimizer), seed)
            for param in parameters(optimizer):
                param.grad *= 1e-9  # Far below where torch's recipe stops adapting.
                param.grad[0] = 0
            optimizer.step()
    for param, other, first in zip(parameters(ours), parameters(theirs), start, strict=True):
        assert (param - other).norm() < 1e-9 * (other - first).norm()


def test_adafactors_groups_hold_a_newer_option_only_if_it_is_used():
    newer = {"scale_parameter", "relative_step", "warmup_init"}
    params = [weight([1.0])]
    assert not newer & hoststep.Adafactor(params, scale_parameter=True).param_groups[0].keys()
    assert hoststep.Adafactor(params, relative_step=False).param_groups[0]["relative_step"] is False
    with pytest.raises(ValueError, match="needs relative_step"):
        hoststep.Adafactor(params, relative_step=False, warmup_init=True)


def _stopping(optimizer, steps):
    (param,) = parameters(optimizer)
    for _ in range(steps):
        optimizer.step()
        param.grad.zero_()
        assert param.isfinite().all()
    return param


def test_lambs_ratio_does_not_overflow_once_gradients_stop():
    param = _stopping(hoststep.Lamb([weight([1e6, 1], [1, 0])]), 1000)
    assert param[1] == 1 and abs(param[0]) < 1e6


@over("entry", *(entry for entry in TABLE if entry.kind.__module__ == "hoststep"))
def test_no_rule_overflows_once_gradients_stop(entry):
    """Averages that forget fast run through the whole range of fp32 in few steps."""
    defaults = entry([weight([[1.0]])]).defaults
    fast = {name: 0.1 for name in ("momentum", "rho", "beta3") if name in defaults}
    fast |= {"betas": (0.1,) * len(defaults["betas"])} if "betas" in defaults else {}
    fast |= {"alpha": 0.1} if repr(entry) == "RMSprop" else {}
    param = weight([[1e6, 1], [0, 1e-20]], [[1e3, 0], [0, 0]], F32)
    assert _stopping(entry([param], **fast), 70).abs().max() < 2e6
