"""Released gradients while optimizers, options and the weights' own tensors come and go."""

import gc
import sys
import weakref
from concurrent.futures import Future

import pytest
import torch
from torch import nn

from hoststep import SGD, AdamW
from hoststep._placement.offload import buckets
from hoststep._placement.offload.released import ReleasedGradient
from tests.offload.loops import ones, push
from tests.offload.support import offloaded, on_host, released, resident


def is_released(param):
    return isinstance(param.grad, ReleasedGradient)


@pytest.mark.parametrize("off", [["release_grads"], ["release_grads", "offload"]], ids=str)
def test_offload_is_switched_off_between_backward_and_step(off, place):
    params = ones(place if off[1:] == [] else "cpu", 300)
    optimizer = released(SGD, params, place, lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        push(params, [1])
        assert is_released(params[0]) == (step < 2)
        if step == 1:
            optimizer.param_groups[0].update(dict.fromkeys(off, False))
        optimizer.step()
    assert on_host(params[0]).tolist() == pytest.approx([0.7] * 300)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("build", [resident, offloaded, released])
def test_the_optimizer_is_replaced_while_the_old_one_lives(build, in_backward, monkeypatch):
    params = ones("cpu", 300, 300, 5)

    def iterate(optimizer):
        optimizer.zero_grad()
        if in_backward and optimizer is not old:
            with optimizer.step_in_backward():
                push(params, [1] * 3)
        else:
            push(params, [1] * 3)
            optimizer.step()

    old, new = released(SGD, params, "cpu", lr=1.0), build(SGD, params, "cpu", lr=2.0)
    for optimizer in (old, new, old):
        for turn in range(2):
            with monkeypatch.context() as patch:
                if turn:  # Once it has stepped, gradients go straight to where it wants them.
                    patch.delattr(ReleasedGradient, "on_device")
                iterate(optimizer)
    assert is_released(params[0]) and all(param.eq(1 - 8).all() for param in params)


@pytest.fixture(params=[False, True], ids=["data", "swap_tensors"])
def _conversion(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.usefixtures("_conversion")
@pytest.mark.parametrize("change", ["double", "float", "load"])
def test_the_module_is_converted_between_backward_and_step(change):
    model = nn.ParameterList([torch.ones(300)])
    optimizer = released(SGD, model.parameters(), "cpu", lr=0.25)
    for step in range(3):
        optimizer.zero_grad()
        push(model, [1])
        assert is_released(model[0])
        if step == 1 and change == "load":
            model.load_state_dict({"0": model[0].detach().clone()})
        elif step == 1:
            getattr(model, change)()
        if step == 1 and model[0].grad is None:  # A load by swap_tensors drops it, in torch too.
            push(model, [1])
        optimizer.step()
    assert model[0].eq(0.25).all()


def test_the_module_is_converted_after_the_optimizer_has_gone():
    model = nn.ParameterList([torch.ones(3)])
    optimizer = released(SGD, model.parameters(), "cpu")
    push(model, [2])
    del optimizer
    gc.collect()
    assert model.double()[0].grad.numpy().tolist() == [2, 2, 2]


def test_a_weight_that_refers_to_its_optimizer_is_freed_with_it():
    params = ones("cpu", 3)
    params[0].optimizer = released(SGD, params, "cpu")
    push(params, [1])
    gone = weakref.ref(params.pop().optimizer)
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("build", [resident, offloaded, released])
def test_lazy_modules(build, in_backward):
    model, unused = nn.LazyLinear(1, bias=False), nn.LazyLinear(1)
    optimizer = build(SGD, [*model.parameters(), *unused.parameters()], "cpu", lr=0.1)

    def backward():
        loss = model(torch.ones(1))
        nn.init.ones_(model.weight.data)
        loss.backward()

    if in_backward:
        with optimizer.step_in_backward():
            backward()
    else:
        backward()
        assert is_released(model.weight) == (build is released)
        optimizer.step()
    assert model.weight.item() == pytest.approx(0.9)


def calls_of(action):
    """Of Python functions in hoststep, on this thread."""
    modules = []
    sys.setprofile(lambda frame, *_: modules.append(frame.f_globals.get("__name__", "")))
    try:
        action()
    finally:
        sys.setprofile(None)
    return sum(module.startswith("hoststep._placement.offload") for module in modules)


def test_a_new_group_costs_the_same_however_many_came_before():
    def cost(before):
        optimizer = released(AdamW, ones("cpu", *[1] * before), "cpu")
        return calls_of(lambda: optimizer.add_param_group({"params": ones("cpu", 1)}))

    assert cost(200) == cost(2) > 0


@pytest.mark.parametrize("bucket", [16, 1 << 24])
def test_the_block_costs_in_proportion_to_its_tensors(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", bucket)
    monkeypatch.setattr("hoststep._step.in_backward.BATCH_ELEMENTS", 16)
    # Every job runs on this thread, where its calls are counted.
    monkeypatch.setattr("concurrent.futures.ThreadPoolExecutor.submit", _at_once)

    def cost(tensors):
        params = ones("cpu", *[4] * tensors)
        optimizer = offloaded(AdamW, params, "cpu")

        def iterate():
            with optimizer.step_in_backward():
                push(params, [1] * tensors)

        iterate()
        return calls_of(iterate) / tensors

    assert cost(160) <= 1.05 * cost(20)


def _at_once(_, job, *arguments):
    future = Future()
    future.set_result(job(*arguments))
    return future
