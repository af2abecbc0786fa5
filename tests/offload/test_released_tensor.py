"""Whatever is done to a released gradient gives what an ordinary one would, or raises."""

import copy
import io

import pytest
import torch
from torch import nn

from hoststep import SGD
from tests.offload.support import on_host, released


def with_gradients(place, release, dtype=torch.float32):
    """One spans several buckets, one is transposed, and one is small. Each has two arrivals."""
    torch.manual_seed(0)
    values = [
        torch.randn(20, 30, dtype=dtype),
        torch.randn(30, 20, dtype=dtype).t(),
        torch.randn(3, dtype=dtype),
    ]
    params = [nn.Parameter(value.to(place)) for value in values]
    optimizer = released(SGD, params, place) if release else None
    for _ in range(2):
        torch.autograd.backward(
            params, [torch.randn(p.shape, dtype=dtype).to(place) for p in params]
        )
    assert all((type(param.grad) is not torch.Tensor) == release for param in params)
    return params, optimizer


def saved_and_loaded(grad):
    torch.save(
        grad.to("cpu", copy=True) if type(grad) is torch.Tensor else grad, file := io.BytesIO()
    )
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(g, w):
    with torch.inference_mode():
        g.reshape(-1)[5:9].mul_(2)
        return g.t().contiguous(), g.double()


def add_then_overwrite(g, w):
    other = w * 2
    g.add_(other)
    other.zero_()


def replace_data(g, w):
    g.data = w * 3


OPERATIONS = {
    "mul_": lambda g, w: g.mul_(0.3),
    "mul_ by a tensor": lambda g, w: g.mul_(w[0, 0]),
    "mul_ by one": lambda g, w: g.mul_(torch.ones_like(w[0, 0])) is g,
    "mul_ by a matrix": lambda g, w: g.mul_(w) is g,
    "data.div_": lambda g, w: g.data.div_(4),
    "zero_": lambda g, w: g.zero_() is g,
    "clamp_": lambda g, w: g.clamp_(-0.5, 0.5),
    "add_": add_then_overwrite,
    "add_ with alpha": lambda g, w: g.add_(w, alpha=0.5),
    "add_ of a row": lambda g, w: g.add_(w[0]),
    "add_ of itself": lambda g, w: g.add_(g),
    "add_ of float64": lambda g, w: g.add_(w.double()),
    "copy_ in": lambda g, w: g.copy_(w),
    "copy_ out": lambda g, w: torch.empty_like(w).copy_(g),
    "out=": lambda g, w: torch.mul(w, 2, out=g) is g,
    "a row is set": lambda g, w: g.__setitem__(3, 0.0),
    "a view of a view": lambda g, w: g.t()[2:5, ::3].neg_(),
    "a flat view": lambda g, w: g.view(-1)[100:400].copy_(w.view(-1)[:300]),
    "several views": lambda g, w: [part.mul_(n) for n, part in enumerate(g.chunk(3))],
    "its bits": lambda g, w: g.view(torch.int32).bitwise_and_(-65536),
    "masked": lambda g, w: g.masked_fill_(w > 0, 0),
    "arithmetic": lambda g, w: (g * 2 + w, g.abs().max(), g.isfinite().all(), g[1, 2].item()),
    "other norms": lambda g, w: (g.norm(torch.inf), g.norm(dim=0), g[1].norm()),
    "copies": lambda g, w: (g.clone(), g.double(), g.to("cpu", copy=True), copy.deepcopy(g).shape),
    "torch.save": lambda g, w: saved_and_loaded(g).shape,
    "inference mode": in_inference_mode,
    "data is replaced": replace_data,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_the_plain_result(name, place):
    def outcome(release):
        (param, *_), _optimizer = with_gradients(place, release)
        result = on_host(OPERATIONS[name](param.grad, param.detach()))
        return [0 if result is None else result, on_host(param.grad)]

    torch.testing.assert_close(outcome(True), outcome(False), rtol=0, atol=0)


def unscale(params, poison=False):
    if poison:
        params[1].grad[4, 4] = torch.inf
    found, factor = params[0].new_zeros(1).float(), params[0].new_full((1,), 0.25).float()
    torch._amp_foreach_non_finite_check_and_unscale_([p.grad for p in params], found, factor)
    return found


TOGETHER = {
    "nothing": lambda params: 0,
    "clip": lambda params: nn.utils.clip_grad_norm_(params, 0.5),
    "clip with foreach": lambda params: nn.utils.clip_grad_norm_(params, 0.5, foreach=True),
    "clip twice": lambda params: [nn.utils.clip_grad_norm_(params, top) for top in (1e9, 2, 1)],
    "clip by the maximum": lambda params: nn.utils.clip_grad_norm_(params, 0.5, torch.inf),
    "clip values": lambda params: nn.utils.clip_grad_value_(params, 0.5, foreach=True) or 0,
    "unscale": unscale,
    "unscale an inf": lambda params: unscale(params, poison=True),
    "foreach": lambda params: torch._foreach_add(
        [p.grad for p in params], [p.data for p in params]
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", TOGETHER)
def test_an_operation_on_all_of_them(name, dtype, place):
    def outcome(release):
        params, _optimizer = with_gradients(place, release, dtype)
        return on_host([TOGETHER[name](params), *(param.grad for param in params)])

    # On a device, the norm is summed by the host, in float64.
    rounded = name.startswith("clip") and place != torch.device("cpu")
    tolerance = {} if rounded else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(outcome(True), outcome(False), **tolerance)


def test_it_has_no_array():
    (param, *_), _optimizer = with_gradients("cpu", True)
    with pytest.raises(RuntimeError, match="subclass"):
        param.grad.numpy()


def test_it_can_be_printed_listed_and_saved(device):
    (*_, plain), _ = with_gradients(device, False)
    (*_, param), _optimizer = with_gradients(device, True)
    assert param.grad.tolist() == plain.grad.tolist()
    assert f"{plain.grad[0]:.4f}" in repr(param.grad)
    for twin in (saved_and_loaded(param.grad), copy.deepcopy(param.grad)):
        assert type(twin) is torch.Tensor and twin.device == device
        assert twin.tolist() == plain.grad.tolist()


@pytest.mark.parametrize(
    "operation",
    [
        lambda g: g.data_ptr(),
        lambda g: g.t_(),
        lambda g: g.resize_(7),
        lambda g: setattr(g.view(-1), "data", torch.zeros(600)),
        lambda g: torch.ops._c10d_functional.wait_tensor(g),
    ],
)
def test_what_cannot_be_followed_raises(operation, place):
    (param, *_), _optimizer = with_gradients(place, True)
    before = on_host(param.grad)
    with pytest.raises(RuntimeError, match="release_grads=True"):
        operation(param.grad)
    assert torch.equal(on_host(param.grad), before)
