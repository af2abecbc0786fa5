"""`ema_decay`. The shared contracts cover resuming, skipping, rolling back and offload with it."""

import copy
import math
import pickle
import threading

import pytest
import torch
from torch import nn

import hoststep
from tests.backends.gpu.machines import CUDA_MACHINES, machine_called
from tests.optim.catalogue import (
    BF16,
    C64,
    F16,
    F32,
    F64,
    INT8,
    assert_near,
    bits,
    copies,
    give_gradients,
    over,
    parameters,
    random_weights,
    refused,
    resume,
    set_grad,
    snapshot,
    through_a_file,
    train,
    weight,
)
from tests.rules.catalogue import dealt, matrices


@pytest.mark.parametrize(("entry", "dtype"), dealt([F32, BF16, F16, F64], 2), ids=str)
def test_it_follows_the_master_weights_and_changes_nothing_else(entry, dtype):
    optimizer, plain = entry(matrices(dtype), ema_decay=0.5), entry(matrices(dtype))
    averages = [param.detach().to(F64, copy=True) for param in parameters(optimizer)]
    assert bits(optimizer.ema_weights()) == bits(optimizer.master_weights())
    for seed, decay in enumerate([0.5, 0.9, 1.0, 0.0, 0.25]):
        optimizer.param_groups[0]["ema_decay"] = decay
        masters = train(optimizer, [seed]).master_weights()
        averages = [decay * a + (1 - decay) * m for a, m in zip(averages, masters, strict=True)]
        for found, expected in zip(optimizer.ema_weights(), averages, strict=True):
            assert found.dtype is (F64 if dtype is F64 else F32)
            assert_near(found, expected, 1e-14 if dtype is F64 else 1e-6)
    assert bits(masters) == bits(train(plain, range(5)).master_weights())


def test_a_slow_average_of_bf16_weights_with_int8_state_moves():
    param = weight(torch.ones(200), 1, BF16)
    optimizer = hoststep.Lion([param], lr=0.5, ema_decay=0.9999, state_dtype=INT8)
    optimizer.step()
    assert_near(optimizer.ema_weights()[0], 0.99995, 1e-7)


def test_complex_scalar_and_empty_weights():
    params = random_weights(C64)
    start = copies(params)
    optimizer = train(hoststep.Adam(params, lr=0.1, ema_decay=0.75), [0])
    for average, param, first in zip(optimizer.ema_weights(), params, start, strict=True):
        assert average.dtype is C64
        assert_near(average, 0.75 * first + 0.25 * param)


def test_each_group_has_its_own_decay_or_none():
    params = [weight([1.0], 1) for _ in range(3)] + [weight([1.0])]
    groups = [{"params": params[:1], "ema_decay": 0.9}, {"params": params[1:2], "ema_decay": None}]
    optimizer = hoststep.SGD([*groups, {"params": params[2:]}], lr=0.1, ema_decay=0.5)
    optimizer.step()
    assert_near(torch.cat(optimizer.ema_weights()), [0.99, 0.9, 0.95, 1])
    assert "weight_ema" not in optimizer.state[params[1]]
    with optimizer.ema_applied():
        assert_near(torch.cat(params), [0.99, 0.9, 0.95, 1])


def test_it_can_start_pause_and_go_on_during_a_run():
    optimizer = hoststep.SGD([weight([1.0], 1)], lr=0.1)
    optimizer.step()
    with pytest.raises(RuntimeError, match="pass ema_decay"):
        optimizer.ema_weights()
    # A decay of 1 holds it still. A step without any ends it.
    for decays, expected in [([0.5], 0.85), ([1.0], 0.85), ([0.5], 0.725), ([None, 0.5], 0.45)]:
        for decay in decays:
            optimizer.param_groups[0]["ema_decay"] = decay
            optimizer.step()
        assert_near(optimizer.ema_weights()[0], expected)


def test_a_checkpoint_of_torchs_leaves_the_average_switched_on():
    theirs = torch.optim.Adam([weight([1.0], 1)], lr=0.1)
    theirs.step()
    ours = hoststep.Adam([weight([0.9], 1)], ema_decay=0.5)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    ours.step()
    assert_near(ours.ema_weights()[0], 0.85)


@over("portable", False, True)
def test_it_is_saved_whole_for_16_bit_weights(portable):
    optimizer = train(hoststep.AdamW(matrices(BF16), lr=0.1, ema_decay=0.9), range(2))
    loaded = hoststep.AdamW(copies(parameters(optimizer)), state_dtype=INT8)
    loaded.load_state_dict(through_a_file(optimizer.state_dict(portable=portable)))
    assert bits(loaded.ema_weights()) == bits(optimizer.ema_weights())


def test_ema_weights_are_copies():
    optimizer = train(hoststep.SGD(matrices(), ema_decay=0.5), [0])
    before = snapshot(optimizer)
    optimizer.ema_weights()[0].zero_()
    assert snapshot(optimizer) == before


@over("dtype", F32, BF16)
@over("offload", False, True)
def test_applying_it_leaves_training_as_it_was(dtype, offload):
    watched, alone = (
        train(hoststep.AdamW(matrices(dtype), lr=0.1, ema_decay=0.5, offload=offload), range(2))
        for _ in range(2)
    )
    averages = [average.to(dtype) for average in watched.ema_weights()]
    with pytest.raises(KeyError), watched.ema_applied():
        assert bits(parameters(watched)) == bits(averages)
        raise KeyError
    assert snapshot(train(watched, [2])) == snapshot(train(alone, [2]))


def test_the_average_of_a_weight_with_no_gradient_moves_on():
    idle, busy, unused = weight([0.0], -1), weight([0.0], 1), weight([3.0])
    optimizer = hoststep.SGD([idle, busy, unused], lr=1, ema_decay=0.5, skip_nonfinite=True)
    optimizer.step()
    idle.grad = None
    for grad in (1, math.inf, 1):
        set_grad(busy, grad)
        optimizer.step()
    assert [average.item() for average in optimizer.ema_weights()] == [0.875, -2.125, 3]


@over("warms_up", False, True)
@over("how", "step", "offload", "undo", "in backward", "resumed")
def test_averages_follow_the_formula_whichever_gradients_are_absent(how, warms_up):
    options = {"lr": 0.1, "ema_decay": 0.35, "ema_warmup": warms_up}
    options |= {how: True} if how in ("offload", "undo") else {}
    optimizer = hoststep.AdamW(random_weights(BF16), **options)
    averages = [master.double() for master in optimizer.master_weights()]
    for t, absent in enumerate([(3,), (0, 2), (0, 1, 2, 3), (2,), (3,), ()], 1):
        params = parameters(optimizer)
        give_gradients(params, t, absent)
        if how == "in backward":
            terms = [(p * p.grad).sum() for p in params if p.grad is not None]
            optimizer.zero_grad()
            with optimizer.step_in_backward():
                torch.autograd.backward(terms)
        else:
            if how == "undo":
                before = snapshot(optimizer)
                optimizer.step()
                optimizer.rollback()
                assert snapshot(optimizer) == before
            optimizer.step()
        optimizer = resume(optimizer, hoststep.AdamW) if how == "resumed" else optimizer
        decay = min(0.35, (1 + t) / (10 + t)) if warms_up else 0.35
        masters = optimizer.master_weights()
        averages = [decay * a + (1 - decay) * m for a, m in zip(averages, masters, strict=True)]
        for found, expected in zip(optimizer.ema_weights(), averages, strict=True):
            assert_near(found, expected)


def test_an_average_that_warms_up():
    optimizer = hoststep.Adam([weight([1.0], 1)], lr=0.1, ema_decay=0.9999, ema_warmup=True)
    optimizer.step()
    assert_near(optimizer.ema_weights()[0], 0.918182)


def _made_by_the_checkpoint_library(layer, optimizer):
    pytest.importorskip("torch.distributed.checkpoint.state_dict").get_state_dict(layer, optimizer)


@pytest.mark.parametrize(
    "make_state", [_made_by_the_checkpoint_library, lambda _, optimizer: optimizer.share_memory()]
)
@over("idles", False, True)
def test_it_starts_from_the_weights_that_training_starts_from(make_state, idles):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 100)
    optimizer = hoststep.SGD(layer.parameters(), lr=0.1, ema_decay=0.9)
    make_state(layer, optimizer)
    layer.load_state_dict({"weight": torch.ones(1, 1)})
    if idles:
        optimizer.step()
    with optimizer.ema_applied():
        assert layer.weight == optimizer.ema_weights()[0] == 1
    set_grad(layer.weight, 1)
    optimizer.step()
    assert_near(optimizer.ema_weights()[0], 0.99)


@over("portable", False, True)
def test_it_starts_afresh_after_steps_that_it_did_not_see(portable):
    param = weight([1.0], 1)
    ours, theirs = hoststep.Adam([param], lr=0.1, ema_decay=0.5), torch.optim.Adam([param])
    ours.step()
    theirs.load_state_dict(through_a_file(ours.state_dict(portable=portable)))
    for _ in range(3):
        theirs.step()
    with pytest.warns(UserWarning, match="starts afresh"):
        ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert_near(ours.ema_weights()[0], 0.6)
    ours.step()
    assert_near(ours.ema_weights()[0], 0.55)


def test_what_would_be_lost_or_saved_wrongly_is_refused_while_it_is_applied():
    optimizer = train(hoststep.SGD(matrices(), ema_decay=0.5, undo=True), [0])
    saved = optimizer.state_dict()
    with optimizer.ema_applied():
        for action in (
            optimizer.step,
            optimizer.rollback,
            optimizer.ema_applied().__enter__,
            optimizer.step_in_backward().__enter__,
            optimizer.state_dict,
            optimizer.master_weights,
            optimizer.share_memory,
            lambda: optimizer.load_state_dict(saved),
            lambda: copy.deepcopy(optimizer),
            lambda: pickle.dumps(optimizer),
        ):
            with refused(optimizer, r"inside ema_applied\(\)"):
                action()
    optimizer.rollback()
    assert not optimizer.state


def test_another_thread_saves_once_the_block_has_ended():
    layer, optimizer = stepped_layer()
    seen = []
    saver = threading.Thread(target=lambda: seen.append(copy.deepcopy(optimizer)))
    with optimizer.ema_applied(layer):
        saver.start()
        saver.join(0.05)
    saver.join()
    assert parameters(seen[0])[0] == 1


def stepped_layer(start=0.0, **options):
    """SGD has taken its weight from `start` to one more, so the average lies halfway."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, start)
    optimizer = hoststep.SGD(layer.parameters(), lr=1, ema_decay=0.5, **options)
    layer.weight.grad = torch.full((1, 1), -1.0)
    optimizer.step()
    optimizer.zero_grad()
    return layer, optimizer


def batch_normed(**options):
    """Trained for two steps. It has a frozen weight, and a buffer that cannot be written."""
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model[2].weight.requires_grad_(False)
    model.register_buffer("spread", torch.rand(1).expand(5))
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = hoststep.AdamW(trained, lr=0.1, ema_decay=0.5, **options)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(8, 3)).square().mean().backward()
        optimizer.step()
    return model, optimizer


def _swapping(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.half().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def _zeros_like_state(model):
    return {key: torch.zeros_like(value) for key, value in model.state_dict().items()}


def _cast_in_inference_mode(model):
    with torch.inference_mode():
        model.half()


CHANGES = {
    "cast and back": lambda model: model.half().float(),
    "cast": lambda model: model.bfloat16(),
    "cast in inference mode": _cast_in_inference_mode,
    "cast by swapping": _swapping,
    "moved": lambda model: model.to("meta"),
    "loaded": lambda model: model[:2].load_state_dict(_zeros_like_state(model[:2])),
    "assigned": lambda model: model.load_state_dict(_zeros_like_state(model), assign=True),
    "run": lambda model: model(torch.randn(8, 3)),
}


@over("change", *CHANGES)
def test_whatever_is_done_to_the_model_ends_with_the_block(change):
    def everything(model):
        tensors = [*model.parameters(), *model.buffers()]
        grads = [param.grad for param in model.parameters()]
        return bits([tensors, grads]), [(id(t), t.data_ptr()) for t in tensors]

    model, optimizer = batch_normed()
    twin_model, twin = copy.deepcopy((model, optimizer))
    before = everything(model)
    with optimizer.ema_applied(model):
        CHANGES[change](model)
    assert everything(model) == before
    for each_model, each in ((model, optimizer), (twin_model, twin)):
        each.zero_grad()
        each_model(torch.arange(6.0).view(2, 3)).square().mean().backward()
        each.step()
    assert snapshot(optimizer) == snapshot(twin)


@pytest.mark.parametrize("machine", CUDA_MACHINES)
@over("offload", False, True)
def test_weights_on_a_gpu_are_lent_the_average_and_come_back_from_a_move(machine, offload):
    with machine_called(machine)() as device:
        layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(layer.weight)
        optimizer = hoststep.SGD(layer.to(device).parameters(), 1, ema_decay=0.5, offload=offload)
        layer.weight.grad = torch.full((1, 1), -1.0).to(device)
        for average, trained in [(0.5, 1), (1.25, 2)]:
            optimizer.step()
            with optimizer.ema_applied(layer):
                assert layer.cpu().weight.item() == average
            assert layer.weight.device == layer.weight.grad.device == device
            assert layer.weight.detach().cpu().item() == trained


def test_a_cast_ends_with_the_block_without_the_model_too():
    layer, optimizer = stepped_layer(1e-4)
    own = bits(layer.weight)
    with optimizer.ema_applied():
        layer.half().float()
    assert bits(layer.weight) == own


def test_batchnorms_statistics_are_the_averages_only_inside():
    layer = nn.BatchNorm1d(1)
    optimizer = hoststep.SGD(layer.parameters(), ema_decay=0.5)
    with optimizer.ema_applied(layer):
        torch.optim.swa_utils.update_bn([torch.tensor([[4.0], [6.0]])], layer)
        exported = copy.deepcopy(layer)
        assert layer.running_mean == 5
    assert (layer.running_mean, layer.num_batches_tracked, exported.running_mean) == (0, 0, 5)


@over("mode", torch.enable_grad, torch.no_grad, torch.inference_mode)
def test_the_block_runs_in_any_mode_and_views_of_the_weights_follow(mode):
    layer, optimizer = stepped_layer()
    view = layer.weight.detach().t()
    with mode(), optimizer.ema_applied(layer):
        assert view == layer(torch.ones(1)) == 0.5
    layer(torch.ones(1)).backward()
    optimizer.step()
    assert view == 0


def test_two_optimizers_lend_to_one_model():
    (first, one), (second, other) = stepped_layer(), stepped_layer(2.0)
    model = nn.Sequential(first, second)
    with one.ema_applied(model), other.ema_applied(model):
        assert model(torch.ones(1)) == 0.5 * 2.5
    assert model(torch.ones(1)) == 3


def test_autocast_casts_anew_after_each_change():
    layer, optimizer = stepped_layer(undo=True)
    with torch.autocast("cpu", BF16):
        seen = [layer(torch.ones(1))]
        with optimizer.ema_applied():
            seen.append(layer(torch.ones(1)))
        seen.append(layer(torch.ones(1)))
        optimizer.rollback()
        seen.append(layer(torch.ones(1)))
    assert torch.cat(seen).tolist() == [1, 0.5, 1, 0]


@over("offload", False, True)
def test_the_average_as_a_teacher(offload):
    layer, optimizer = stepped_layer(offload=offload)
    student = layer.weight * layer.weight
    with optimizer.ema_applied(), torch.no_grad():
        teacher = layer.weight * layer.weight
    (student - teacher).square().backward()
    assert layer.weight.grad == 3


def test_autograd_refuses_a_backward_through_weights_that_it_did_not_see():
    layer, optimizer = stepped_layer()
    outside = layer.weight * layer.weight
    with optimizer.ema_applied():
        inside = layer.weight * layer.weight
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            outside.backward()
    for _ in range(3):
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            inside.backward(retain_graph=True)
        train(optimizer, [0])


def test_a_weight_freed_inside_the_block_raises_once_the_others_are_back():
    optimizer = train(hoststep.SGD(matrices(), lr=1, ema_decay=0.5), [0])
    freed, other = parameters(optimizer)
    own = bits(other)
    with pytest.raises(ValueError, match="freed"), optimizer.ema_applied():
        freed.untyped_storage().resize_(0)
    assert bits(other) == own


def test_a_lazy_module_that_has_not_run_has_no_average():
    layer, optimizer = stepped_layer()
    model = nn.ModuleList([layer, nn.LazyBatchNorm1d()])
    optimizer.add_param_group({"params": model[1].parameters()})
    optimizer.step()
    with optimizer.ema_applied(model):
        assert layer.weight == 0.75


def test_the_model_must_be_a_module():
    layer, optimizer = stepped_layer()
    with refused(optimizer, "takes the model itself"):
        optimizer.ema_applied(layer.parameters()).__enter__()


@over("decay", -0.1, 1.1, float("nan"), "half")
def test_a_decay_outside_0_to_1_is_refused(decay):
    with pytest.raises(ValueError, match="ema_decay"):
        hoststep.SGD([weight([1.0])], ema_decay=decay)
