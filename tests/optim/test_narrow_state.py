"""Long runs with bf16 and int8 state, against the same runs with fp32 state."""

from functools import cache

import pytest
import torch

import hoststep

OPTIMIZERS = {
    "SGD": lambda params, **options: hoststep.SGD(params, lr=1.0, momentum=0.9, **options),
    "Adam": lambda params, **options: hoststep.Adam(params, lr=1.0, **options),
    "Adagrad": lambda params, **options: hoststep.Adagrad(params, lr=1.0, **options),
    "Lion": lambda params, **options: hoststep.Lion(params, lr=1.0, **options),
}
every_narrow_state = pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8], ids=str)


def _moment(optimizer, name):
    return optimizer.state_dict(portable=True)["state"][0][name]


@cache
def _beside_an_outlier(name, state_dtype, outlier, spread):
    """How far the other weights go on average in 1,000 steps, and their longest single step."""
    generator = torch.Generator().manual_seed(0)
    param = torch.zeros(16, 128, requires_grad=True)
    optimizer, distance, longest = OPTIMIZERS[name]([param], state_dtype=state_dtype), 0.0, 0.0
    for _ in range(1000):
        param.grad = 1 + spread * torch.randn(param.shape, generator=generator)
        param.grad[:, 0] = outlier
        optimizer.step()
        steps = param.detach()[:, 1:]
        distance, longest = distance - steps.mean().item(), max(longest, steps.abs().max().item())
        param.data.zero_()
    return distance, longest


@every_narrow_state
@pytest.mark.parametrize(("outlier", "spread"), [(1e2, 2), (1e4, 0), (1e4, 2), (1e6, 2)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_beside_an_outlier_weights_go_no_further_than_in_fp32(name, state_dtype, outlier, spread):
    distance, longest = _beside_an_outlier(name, state_dtype, outlier, spread)
    wanted, longest_wanted = _beside_an_outlier(name, torch.float32, outlier, spread)
    assert 0 < distance < 1.05 * wanted
    if name == "SGD" or state_dtype is torch.bfloat16 or outlier == 1e2:
        assert distance > 0.95 * wanted
    if name != "SGD":  # Its step is its momentum, noise and all.
        assert longest < 4 * longest_wanted


@every_narrow_state
@pytest.mark.parametrize("outlier", [1e4, 1e5, 1e6])
def test_momentum_beside_an_outlier_is_stored_without_bias(state_dtype, outlier):
    param = torch.zeros(2048, 128, requires_grad=True)
    param.grad = torch.ones_like(param)
    param.grad[:, 0] = outlier
    optimizer = OPTIMIZERS["SGD"]([param], state_dtype=state_dtype)
    optimizer.step()
    assert _moment(optimizer, "momentum_buffer")[:, 1:].mean() == pytest.approx(1, abs=0.05)


@cache
def _amsgrads_maximum(state_dtype):
    """Read from a last step, whose length is the gradient over the maximum's root."""
    generator = torch.Generator().manual_seed(0)
    param = torch.zeros(1024, requires_grad=True)
    optimizer = OPTIMIZERS["Adam"]([param], betas=(0, 0.999), amsgrad=True, state_dtype=state_dtype)
    for _ in range(10_000):
        param.grad = torch.randn(1024, generator=generator)
        optimizer.step()
    param.data.zero_()
    param.grad.fill_(1)
    optimizer.step()
    return param.detach().pow(-2).mean().item()


@pytest.mark.parametrize(("state_dtype", "most"), [(torch.bfloat16, 1.01), (torch.int8, 1.05)])
def test_amsgrads_maximum_does_not_collect_rounding_noise(state_dtype, most):
    assert 0.99 < _amsgrads_maximum(state_dtype) / _amsgrads_maximum(torch.float32) < most
