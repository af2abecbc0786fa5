"""The float64 formulas with DeepSpeed's arguments, and tensors to try them on."""

import math

import pytest
import torch

from hoststep.deepspeed import (
    DeepSpeedCPUAdagrad,
    DeepSpeedCPUAdam,
    DeepSpeedCPULion,
    FusedAdam,
    FusedLamb,
    FusedLion,
)
from tests.optim import formulas
from tests.optim.catalogue import bits

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
DTYPE_PAIRS = [(F32, F32), (F16, F32), (F16, F16), (BF16, F32), (BF16, BF16)]
"""Of weights and of moments."""

CLASSES = [DeepSpeedCPUAdam, DeepSpeedCPULion, DeepSpeedCPUAdagrad, FusedAdam, FusedLion, FusedLamb]
every_class = pytest.mark.parametrize("kind", CLASSES)


def sample(length, dtype=F32, state_dtype=F32):
    """A weight, a gradient and two moments from the middle of a run."""
    weight, grad = torch.randn(2, length).to(dtype)
    mean, square = torch.randn(length) * 0.3, torch.rand(length) + 0.1
    return [weight.clone(), grad.clone(), mean.to(state_dtype), square.to(state_dtype)]


def clones(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def assert_same_bits(actual, expected):
    assert bits(list(actual)) == bits(list(expected))


def assert_rounds_to(actual, expected, ulps=0.5):
    """Within `ulps` of each tensor's own dtype, beyond the error of fp32 arithmetic."""
    for got, wanted in zip(actual, expected, strict=True):
        rtol = torch.finfo(got.dtype).eps * ulps + 1e-6
        torch.testing.assert_close(got.double(), wanted.double(), rtol=rtol, atol=1e-6)


def _by_formula(formula, tensors, names, step, scale=1.0, **options):
    """The weight, the unchanged gradient and the moments, after a step of the shared formula."""
    weight, grad, *moments = (tensor.double() for tensor in tensors)
    state = dict(zip(names, moments, strict=True))
    return [formula(weight, grad * scale, state, step, options), tensors[1], *state.values()]


def adam(tensors, step, lr, beta1, beta2, eps, decay, corrected, decoupled, scale=1.0):
    options = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": decay}
    options |= {"bias_correction": corrected, "decoupled_weight_decay": decoupled}
    return _by_formula(formulas.adam, tensors, ("exp_avg", "exp_avg_sq"), step, scale, **options)


def lion(tensors, lr, beta1, beta2, decay):
    options = {"lr": lr, "betas": (beta1, beta2), "weight_decay": decay}
    return _by_formula(formulas.lion, tensors, ["exp_avg"], 1, **options)


def adagrad(tensors, lr, eps, decay):
    options = {"lr": lr, "eps": eps, "weight_decay": decay, "lr_decay": 0}
    return _by_formula(
        formulas.adagrad, tensors, ["sum"], 1, initial_accumulator_value=0, **options
    )


class LambOp:
    """Stands for DeepSpeed's fused_lamb op, which exists only for CUDA."""

    @staticmethod
    def lamb(p, copy, m, v, g, lr, beta1, beta2, most, least, eps, scale, *rest):
        step, eps_outside, corrected, decay = rest
        g = g.double() / scale
        m.copy_(beta1 * m.double() + (1 - beta1) * g)
        v.copy_(beta2 * v.double() + (1 - beta2) * g * g)
        u = m / (v.double().sqrt() + eps if eps_outside else (v.double() + eps).sqrt()) + decay * p
        ratio = (p.norm() / u.norm()).clamp(least, most) if p.any() and u.any() else torch.ones(())
        if corrected:
            lr = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        p.copy_(p - lr * ratio * u)
        if copy.numel():
            copy.copy_(p)
        return ratio
