"""Thousands of steps with narrow state beside an outlier, where rounding noise could compound."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import hoststep
from hoststep import State
from tests.rules.catalogue import BY_NAME, TABLE, Entry

BF16, INT8 = torch.bfloat16, torch.int8
SQUARES = State(nonnegative=True)


@hoststep.optimizer(squares=SQUARES, even=SQUARES, odd=SQUARES)
def Relay(weight, grad, state, *, lr=1.0):
    """Adadelta, but its loop goes through two states."""
    state.squares = 0.9 * state.squares + 0.1 * grad * grad
    step = grad * torch.sqrt(state.odd + 1e-6) * torch.rsqrt(state.squares + 1e-6)
    state.even, state.odd = 0.9 * state.even + 0.1 * step * step, state.even
    return weight - lr * step


@hoststep.optimizer(mean=State(), gain=State(init=1.0, narrow=False))
def Gains(weight, grad, state, *, lr=1.0):
    """A narrow state sets the factor by which a wide one grows."""
    state.mean = 0.9 * state.mean + 0.1 * grad
    state.gain = state.gain * (1 + 1e-3 * state.mean * grad)
    return weight - lr * state.gain * grad


@hoststep.optimizer(mean=State(), spread=SQUARES)
def Belief(weight, grad, state, *, lr=1.0):
    """One state feeds another, but each is linear in its own past."""
    state.mean = torch.lerp(state.mean, grad, 0.1)
    state.spread = torch.lerp(state.spread, (grad - state.mean).square(), 0.01)
    return weight - lr * state.mean / (state.spread.sqrt() + 1e-8)


def _fine_states(entry, state_dtype=INT8):
    weight = torch.ones(2, 2, requires_grad=True)
    optimizer = entry([weight], state_dtype=state_dtype)
    weight.grad = torch.ones(2, 2)
    optimizer.step()
    held = optimizer.state[weight].items()
    wide = {INT8: torch.float16, BF16: torch.float32}[state_dtype]
    return {k.removesuffix("_codes") for k, v in held if v.dtype is wide and v.shape == (2, 2)}


@pytest.mark.parametrize(
    ("entry", "state_dtype", "names"),
    [
        (BY_NAME["Adadelta"], INT8, {"square_avg", "acc_delta"}),
        (BY_NAME["Adadelta"], BF16, set()),
        (Entry(Relay), INT8, {"squares", "odd"}),
        (Entry(Gains), INT8, {"mean"}),
        (Entry(Belief), INT8, set()),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_only_state_that_compounds_gets_finer_codes(entry, state_dtype, names):
    assert _fine_states(entry, state_dtype) == names


def _gradients(mean, outlier):
    """One of each block is `outlier` times as large as the others."""
    gradients = mean + torch.randn(4000, 4, 128, generator=torch.Generator().manual_seed(0))
    gradients[..., 0] *= outlier
    return gradients


def _distance(entry, state_dtype, mean=0.3, steps=4000, outlier=1000):
    """How far the weights beside the outliers go, on average."""
    weight = torch.ones(4, 128, requires_grad=True)
    optimizer = entry([weight], state_dtype=state_dtype)
    for weight.grad in _gradients(mean, outlier)[:steps]:
        optimizer.step()
    return (1 - weight.detach()[:, 1:]).mean().item()


@pytest.mark.parametrize("mean", [0.3, 5.0])
@pytest.mark.parametrize("kind", [hoststep.Adadelta, Relay])
def test_state_that_feeds_itself_goes_as_far_as_in_fp32(kind, mean):
    entry = Entry(kind, {"lr": 1.0})
    assert _distance(entry, INT8, mean) == pytest.approx(_distance(entry, None, mean), rel=0.03)


@pytest.mark.parametrize(
    ("outlier", "share"), [(1, 1.0), (100, 1.04), (1e3, 1.14), (1e4, 0.4), (1e6, 0.004)]
)
def test_how_far_adamw_goes_is_as_the_manual_says(outlier, share):
    entry = Entry(hoststep.AdamW, {"lr": 1e-3, "weight_decay": 0})
    narrow, wide = (_distance(entry, dtype, outlier=outlier) for dtype in (INT8, None))
    assert narrow / wide == pytest.approx(share, rel=0.02, abs=0.004)


@pytest.mark.exhaustive
@pytest.mark.parametrize("entry", TABLE, ids=repr)
def test_every_rule_goes_about_as_far_as_in_fp32(entry):
    own = {"Prodigy": {"lr": 1.0, "d0": 1e-6, "growth_rate": 1.001}, "Muon": {"ns_steps": 1}}
    entry = Entry(entry.kind, entry.options | {"lr": 1e-4} | own.get(repr(entry), {}))
    wanted, bf16, int8 = (_distance(entry, dtype, steps=2000) for dtype in (None, BF16, INT8))
    assert wanted > 0
    assert bf16 == pytest.approx(wanted, rel=0.02)
    assert int8 == pytest.approx(wanted, rel=0.2)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("distributed", [False, True])
def test_a_checkpoint_with_coarse_codes_loads_and_is_refined(distributed, tmp_path):
    """Release 25340e8 wrote it, and then took a step from zero with a gradient of ones."""
    released = torch.load(Path(__file__).with_name("adadelta-int8-25340e8.pt"))
    assert released["checkpoint"]["state"][0]["square_avg_codes"].dtype is torch.uint8
    weight = torch.zeros(2, 128, requires_grad=True)
    optimizer = hoststep.Adadelta([weight], state_dtype=INT8)
    weight.grad, checkpoint = torch.zeros_like(weight), released["checkpoint"]
    if distributed:  # It copies into the tensors of live state, and so casts the codes.
        dcp.save(checkpoint["state"][0], checkpoint_id=tmp_path)
        optimizer.step()
        checkpoint = optimizer.state_dict()
        dcp.load(checkpoint["state"][0], checkpoint_id=tmp_path)
    optimizer.load_state_dict(checkpoint)
    weight.grad.fill_(1)
    optimizer.step()
    assert optimizer.state[weight]["square_avg_codes"].dtype is torch.float16
    torch.testing.assert_close(weight.detach(), released["next"], rtol=2**-8, atol=0)
