"""Faults that users of other offloading optimizers have met. The values come from the formulas."""

import types
import warnings

import pytest
import torch

import hoststep
from hoststep._placement.offload import device as devices
from tests.offload import late
from tests.offload.support import accelerator, backward

# Hooks exist from the second step on. A first step with lr=0 and g=0 leaves p, m and v as they are.
with_early_copies = pytest.mark.parametrize("warm", [False, True])


def adam(device, count=1, warm=False):
    params = [torch.ones(300, device=device, requires_grad=True) for _ in range(count)]
    optimizer = hoststep.Adam(params, lr=0.0, offload=True)
    if warm:
        push(params, [0.0] * count)
        optimizer.step()
        optimizer.zero_grad()
        for state in optimizer.state.values():
            state["step"].zero_()
    optimizer.param_groups[0]["lr"] = 0.1
    return params, optimizer


def push(params, values):
    backward(params, [torch.full((300,), float(value)) for value in values])


def assert_all(tensor, value):
    torch.testing.assert_close(tensor.detach().cpu(), torch.full((300,), value))


@with_early_copies
def test_no_micro_batch_is_lost(device, warm):
    params, optimizer = adam(device, warm=warm)
    push(params, [3])
    push(params, [-1])
    optimizer.step()
    assert_all(optimizer.state[params[0]]["exp_avg"], 0.2)
    assert_all(params[0], 0.9)


@pytest.mark.parametrize("after_a_step", [False, True])
def test_weights_loaded_late_are_the_ones_updated(device, after_a_step):
    params, optimizer = adam(device)
    if after_a_step:
        push(params, [1])
        optimizer.step()
        optimizer.zero_grad()
    params[0].data.fill_(5)
    push(params, [1])
    optimizer.step()
    assert_all(params[0], 4.9)


@with_early_copies
@pytest.mark.parametrize(
    "change",
    [
        lambda params: torch.nn.utils.clip_grad_norm_(params, 300**0.5),
        lambda params: [param.grad.data.mul_(0.2) for param in params],
    ],
    ids=["clip_grad_norm_", "data.mul_"],
)
def test_a_gradient_changed_after_its_copy_began(device, warm, change, downloads):
    params, optimizer = adam(device, 2, warm)
    downloads.clear()
    push(params, [3, 4])
    assert bool(downloads) == warm
    change(params)
    optimizer.step()
    assert_all(optimizer.state[params[0]]["exp_avg"], 0.06)
    assert_all(optimizer.state[params[1]]["exp_avg"], 0.08)


def test_a_scheduler_with_a_frozen_tensor(device):
    (param, frozen), optimizer = adam(device, 2)
    frozen.requires_grad_(False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        push([param], [1])
        optimizer.step()
        scheduler.step()
    assert_all(param, 0.85)
    assert frozen.eq(1).all() and frozen not in optimizer.state


def test_refused_pinning_warns_once(device, monkeypatch):
    def refuse(size):
        raise RuntimeError("out of lockable memory")

    if device.type == "cpu":
        late.install(monkeypatch, late.Machine("at once"))
    monkeypatch.setattr(devices, "pinned_bytes", refuse)
    params, optimizer = adam(device, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for param in params:  # Each needs more host memory.
            optimizer.zero_grad()
            push([param], [1])
            optimizer.step()
    assert [warning.category for warning in caught] == [RuntimeWarning]
    assert "could not pin host memory (out of lockable memory)" in str(caught[0].message)
    for param in params:
        assert_all(param, 0.9)


class OnCuda(torch.Tensor):
    device = torch.device("cuda", 0)


KINDS = [getattr(hoststep, name) for name in ("Adam", "AdamW", "Adagrad", "Lion", "Lamb", "SGD")]


@pytest.mark.parametrize("kind", KINDS)
def test_cuda_weights_that_have_no_kernels_are_told_of_offload(kind, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.0")  # ROCm, which also calls its devices "cuda".
    param = torch.ones(3).as_subclass(OnCuda)
    param.grad = torch.ones(3)
    with pytest.raises(ValueError, match=r"cuda:0.*offload=True"):
        kind([param]).step()
    assert param.tolist() == [1, 1, 1]


def test_weights_that_share_memory_are_refused_before_any_write(device):
    memory = torch.ones(6, device=device)
    params = [torch.nn.Parameter(memory[:4]), torch.nn.Parameter(memory[2:])]
    backward(params, [torch.ones(4)] * 2)
    with pytest.raises(ValueError, match="share memory"):
        hoststep.Adam(params, offload=True).step()
    assert memory.eq(1).all()


def test_a_gradient_that_is_another_weight_is_refused():
    first, second = torch.nn.Parameter(torch.ones(4)), torch.nn.Parameter(torch.ones(4))
    first.grad, second.grad = second.detach(), torch.ones(4)
    with pytest.raises(ValueError, match="parameter 0 of group 0: its gradient shares memory"):
        hoststep.Adam([first, second], offload=True).step()
    assert first.eq(1).all() and second.eq(1).all()


def test_a_device_without_streams_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "mps", types.SimpleNamespace())
    with pytest.raises(ValueError, match="mps has none"):
        devices.Device(torch.device("mps"))


@pytest.mark.gpu
def test_weights_on_the_cpu_and_on_a_gpu_together():
    params = [torch.ones(300, device=d, requires_grad=True) for d in ("cpu", accelerator())]
    optimizer = hoststep.Adam(params, lr=0.1, offload=True)
    for _ in range(3):
        optimizer.zero_grad()
        push(params, [1, 1])
        optimizer.step()
    for param in params:
        assert_all(param, 0.7)


@pytest.mark.parametrize("which", ["weight", "grad"])
def test_storage_freed_between_steps_is_refused(device, which):
    params, optimizer = adam(device, 2, warm=True)
    push(params, [1, 1])
    (params[1] if which == "weight" else params[1].grad).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{which}'s storage has been freed"):
        optimizer.step()
    assert_all(params[0], 1.0)


def test_weights_made_to_share_memory_between_steps_are_refused(device):
    params, optimizer = adam(device, 2, warm=True)
    params[1].data = params[0].data
    push(params, [1, 1])
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step()


@pytest.mark.gpu
def test_state_that_a_framework_moved_to_the_gpu_comes_back():
    device = accelerator()
    params, optimizer = adam(device, warm=True)
    state = optimizer.state[params[0]]
    state.update({key: state[key].to(device) for key in ("exp_avg", "exp_avg_sq")})
    push(params, [1])
    optimizer.step()
    assert state["exp_avg"].is_cpu and state["exp_avg_sq"].is_cpu
    assert_all(params[0], 0.9)
