"""Rules in the styles in which researchers publish them, against their own eager runs."""

import math
from math import log

import numpy
import pytest
import torch

import hoststep
from hoststep import State
from tests.optim.catalogue import assert_near
from tests.rules.catalogue import Eager

MOMENTS = {"m": State(), "v": State(nonnegative=True)}


@hoststep.optimizer(**MOMENTS)
@torch.no_grad()
def Cautious(p, grad, state, lr=0.1, betas=(0.9, 0.99), eps=1e-6, weight_decay=0.1):
    exp_avg, exp_avg_sq = state.m, state.v
    beta1, beta2 = betas
    if weight_decay > 0.0:
        p.add_(p, alpha=(-lr * weight_decay))
    exp_avg.mul_(beta1).add_(grad, alpha=(1.0 - beta1))
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1.0 - beta2)
    denom = exp_avg_sq.sqrt().add_(eps)
    step_size = lr * math.sqrt(1.0 - beta2**state.step) / (1.0 - beta1**state.step)
    mask = (exp_avg * grad > 0).to(grad.dtype)
    mask.div_(mask.mean().clamp_(min=1e-3))
    return p.add_((exp_avg * mask) / denom, alpha=-step_size)


def half_life_warmup(step, start, end, steps):
    def half_life(beta):
        return log(0.5) / log(beta + 1e-8) - 1

    if step < steps:
        share = step / float(steps)
        return math.pow(0.5, 1 / ((1.0 - share) * half_life(start) + share * half_life(end) + 1))
    return end


@hoststep.optimizer(slow=State(), **MOMENTS)
def AdEMAMix(p, grad, state, *, lr=0.1, betas=(0.9, 0.99, 0.999), alpha=2.0, warmup=4, eps=1e-8):
    beta1, beta2, beta3 = betas
    if warmup is not None:
        beta3 = half_life_warmup(state.step, beta1, beta3, warmup)
        alpha = min(state.step * alpha / warmup, alpha)
    state.m.lerp_(grad, 1 - beta1)
    state.slow.mul_(beta3).add_(grad, alpha=1 - beta3)
    state.v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denom = (state.v.sqrt() / math.sqrt(1 - beta2**state.step)).add_(eps)
    p.data.addcdiv_(state.m.div(1 - beta1**state.step) + alpha * state.slow, denom, value=-lr)
    return p


@hoststep.optimizer(**MOMENTS)
def Sophia(param, grad, state, *, lr=0.1, betas=(0.9, 0.9), rho=0.04, bs=50, k=2):
    if grad.is_sparse or torch.is_complex(param):
        raise RuntimeError("not supported")
    if state.step % k == 1:
        state.v.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
    state.m.mul_(betas[0]).add_(grad, alpha=1 - betas[0])
    ratio = (state.m.abs() / (rho * bs * state.v + 1e-15)).clamp(None, 1)
    return param.addcmul_(state.m.sign(), ratio, value=-lr)


@hoststep.optimizer(m=State(), v=State(per="tensor"))
def NovoGrad(p, grad, state, *, lr=0.1, betas=(0.95, 0.98), eps=1e-8, weight_decay=0.1):
    norm = torch.sum(torch.pow(grad, 2))
    if state.step == 1:
        state.v.copy_(norm)
    else:
        square = state.v
        square *= betas[1]
        square.add_(norm, alpha=1 - betas[1])
    grad.div_(state.v.sqrt().add_(eps))
    grad.add_(p.data, alpha=weight_decay)
    state.m.mul_(betas[0]).add_(grad)
    return p.add_(state.m, alpha=-lr)


@hoststep.optimizer(diff=State(), neg_pre_grad=State(), **MOMENTS)
def Adan(param, grad, state, *, lr=0.1, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0.1):
    (beta1, beta2, beta3), step = betas, int(state.step)
    if step == 1:
        state.neg_pre_grad = grad.clone().mul_(-1.0)
    scratch = state.neg_pre_grad.add_(grad)
    state.m.mul_(beta1).add_(grad, alpha=1 - beta1)
    state.diff.mul_(beta2).add_(scratch, alpha=1 - beta2)
    scratch.mul_(beta2).add_(grad)
    state.v.mul_(beta3).addcmul_(scratch, scratch, value=1 - beta3)
    denom = (state.v.sqrt() / numpy.sqrt(1.0 - beta3**step)).add_(eps)
    param.addcdiv_(state.m, denom, value=-lr / (1.0 - beta1**step))
    param.addcdiv_(state.diff, denom, value=-lr * beta2 / (1.0 - beta2**step))
    scratch.zero_().add_(grad, alpha=-1.0)
    return param.div_(1 + lr * weight_decay)


@hoststep.optimizer(m=State())
def LARS(p, dp, state, *, lr=1.0, weight_decay=0.1, momentum=0.9, trust=0.02):
    if p.ndim > 1:
        dp = dp.add(p, alpha=weight_decay)
        param_norm, update_norm = torch.norm(p), torch.linalg.norm(dp)
        one = torch.tensor(1.0, device=p.device)
        ratio = torch.where(update_norm > 0, trust * param_norm / update_norm, one)
        dp = dp.mul(torch.where(param_norm > 0.0, ratio, torch.ones_like(param_norm)))
    state.m.mul_(momentum).add_(dp)
    return p.add_(state.m, alpha=-lr)


@hoststep.optimizer(**MOMENTS)
def ADOPT(param, grad, state, *, lr=0.1, beta=0.9, clip=lambda step: math.sqrt(step) ** 0.5):
    if state.step == 1:
        state.v.addcmul_(grad, grad)
        return param
    normed = grad.div(torch.clamp(state.v.sqrt(), 1e-6))
    normed.clamp_(-clip(state.step), clip(state.step))
    state.m.lerp_(normed, 1 - beta)
    state.v.mul_(beta).addcmul_(grad, grad, value=1 - beta)
    return torch.add(param, state.m, alpha=-lr)


@hoststep.optimizer(**MOMENTS)
def StableAdamW(p, grad, state, *, lr=0.1, beta=0.9, eps=1e-6):
    grad = torch.nan_to_num(grad.float(), nan=0.0)
    if grad.dim() > 1:
        grad = grad - grad.mean(dim=tuple(range(1, grad.dim())), keepdim=True)
    if isinstance(lr, torch.Tensor) or not isinstance(beta, (int, float)):
        raise TypeError("numbers, please")
    state.m = numpy.float64(0.9) * state.m + grad / grad.std()
    state.v = torch.addcmul(beta * state.v, grad, grad, value=1 - beta)
    rms = grad.pow(2).div_(state.v.clamp_min(min=eps**2)).mean().sqrt().item()
    rate = lr / max(1.0, rms) * torch.sqrt(torch.tensor(1 - beta**state.step))
    return p - rate * state.m / (state.v**0.5 + eps)


@hoststep.torch_call
def newton_schulz(G, steps, coefficients=None):
    a, b = coefficients
    X = G / G.norm()
    for _ in range(steps):
        X = a * X + b * X @ X.mT @ X
    return X


@hoststep.optimizer(m=State())
def Orthogonal(p, grad, state, *, lr=0.1, beta=0.9, ns_steps=3):
    update = grad.lerp_(state.m.lerp_(grad, 1 - beta), beta)
    if p.ndim >= 2:
        update = newton_schulz(update, steps=ns_steps, coefficients=[1.5, -0.5])
        update *= max(1, grad.size(-2) / grad.size(-1)) ** 0.5
    return p.add_(update, alpha=-lr)


RULES = Cautious, AdEMAMix, Sophia, NovoGrad, Adan, LARS, ADOPT, StableAdamW, Orthogonal


@pytest.mark.parametrize("kind", RULES, ids=lambda kind: kind.__name__)
def test_it_computes_what_its_function_does(kind):
    params = [torch.randn(shape, requires_grad=True) for shape in [(13, 11), (17,)]]
    optimizer, eagers = kind(params), []
    for param in params:
        names = "m", "v", "slow", "diff", "neg_pre_grad"
        state = {name: torch.zeros_like(param) for name in names}
        state |= {"v": torch.zeros(())} if kind is NovoGrad else {}
        eagers.append(Eager(kind, param, state))
    for _ in range(6):
        for param in params:
            param.grad = torch.randn_like(param)
        grads = [param.grad.clone() for param in params]
        optimizer.step()
        for param, grad, eager in zip(params, grads, eagers, strict=True):
            assert torch.equal(param.grad, grad)
            assert_near(param, eager.step(grad), 1e-5)
