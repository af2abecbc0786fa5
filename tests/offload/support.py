"""Runs one piece of training with offload and without, to compare every bit."""

import pytest
import torch

from tests.optim.catalogue import bits, parameters

BUCKET = 256


def accelerator():
    for name in ("cuda", "xpu"):
        if getattr(torch, name).is_available():
            return torch.device(name, 0)
    pytest.skip("no CUDA or XPU device")


def _move(optimizer, device):
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.device == torch.device(device):
                continue
            grad, param.grad = param.grad, None
            param.data = param.data.to(device)
            if grad is not None:
                param.grad = grad.to(device)


def plain(kind, params, device, **options):
    """An optimizer without offload. A GPU's weights visit the CPU for each of its steps."""
    optimizer = kind(params, **options)
    optimizer.register_step_pre_hook(lambda *_: _move(optimizer, "cpu"))
    optimizer.register_step_post_hook(lambda *_: _move(optimizer, device))
    return optimizer


def resident(kind, params, device, **options):
    return kind(params, **options)


def offloaded(kind, params, device, **options):
    return kind(params, offload=True, **options)


def released(kind, params, device, **options):
    return kind(params, offload=True, release_grads=True, **options)


def on_host(value):
    if isinstance(value, list | tuple):
        return list(map(on_host, value))
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def outcome(optimizer):
    """Everything that a step leaves behind."""
    params = parameters(optimizer)
    states = [optimizer.state.get(param, {}) for param in params]
    assert all(v.is_cpu for s in states for v in s.values() if isinstance(v, torch.Tensor))
    return {
        "weights": bits(on_host(params)),
        "state": bits(states),
        "norm": bits(optimizer.grad_norm),
        "skipped": optimizer.step_skipped,
    }


def assert_same(train):
    """`train` takes `plain` or `offloaded`, and yields its optimizer after each step."""
    assert_same_runs(train(plain), train(offloaded))


def assert_same_runs(*trainings):
    """Two generators that have not started."""
    runs = []
    for training in trainings:
        torch.manual_seed(0)
        runs.append([outcome(optimizer) for optimizer in training])
    for step, (expected, found) in enumerate(zip(*runs, strict=True)):
        differing = [key for key in expected if expected[key] != found[key]]
        assert not differing, f"after step {step}"
    assert runs[0][0]["weights"] != runs[0][-1]["weights"]


def backward(params, grads):
    """A real backward pass that gives exactly these gradients."""
    torch.autograd.backward(
        list(params), [g.to(p.device, p.dtype) for p, g in zip(params, grads, strict=True)]
    )


def random_backward(params):
    backward(params, [torch.randn(param.shape, dtype=param.dtype) for param in params])
