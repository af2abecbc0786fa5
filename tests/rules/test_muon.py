"""Muon beyond what torch's has: other shapes, batches, and AdamW beside it."""

import pytest
import torch

import hoststep
from hoststep._optimizers import newton_schulz
from tests.optim.catalogue import (
    assert_near,
    bits,
    copies,
    give_gradients,
    over,
    parameters,
    through_a_file,
    train,
    weight,
)


def after_two_steps(values, grads, **options):
    params = [weight(one, grad) for one, grad in zip(values, grads, strict=True)]
    optimizer = hoststep.Muon(params, lr=0.1, **options)
    optimizer.step()
    optimizer.step()
    return torch.stack(params).detach()


@over("memory_format", torch.contiguous_format, torch.channels_last)
def test_a_convolution_is_one_matrix(memory_format):
    values, grads = torch.randn(2, 1, 16, 3, 2, 2)
    laid_out = [values[0].contiguous(memory_format=memory_format)]
    found = after_two_steps(laid_out, grads, as_matrix="flatten")
    assert torch.equal(found.flatten(2), after_two_steps(values.flatten(2), grads.flatten(2)))


def test_stacked_experts_are_matrices_one_by_one():
    values, grads = torch.randn(2, 1, 3, 9, 5)
    grads[0, 1] *= 100
    found = after_two_steps(values, grads, as_matrix="batch")
    assert torch.equal(found[0], after_two_steps(values[0], grads[0]))


@over("shape", (3, 4), (300, 8), (16, 9000))
def test_a_matrix_does_not_depend_on_its_batch(shape):
    values, grads = torch.randn(2, 5, *shape)
    grads[1], grads[2] = torch.nan, 0
    together = after_two_steps(values, grads)
    for place in (0, 2, 4):
        alone = after_two_steps(values[place : place + 1], grads[place : place + 1])
        assert torch.equal(alone[0], together[place])


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 1.0),
        ({"transposed": True}, 2.0),
        ({"adjust_lr_fn": "spectral_unclamped"}, 0.5),
        ({"adjust_lr_fn": "spectral_unclamped", "transposed": True}, 2.0),
        ({"adjust_lr_fn": "match_rms_adamw", "transposed": True}, 0.4),
    ],
    ids=str,
)
def test_the_scale_of_one_output_and_four_inputs(options, scale):
    param = weight(torch.zeros(1, 4), 1)
    hoststep.Muon([param], lr=1.0, ns_steps=0, **options).step()
    assert_near(param, -0.5 * scale)


@over("fast", False, True)
def test_either_kind_of_product_follows_float64(fast, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_has_fast_bfloat16", lambda device: fast)
    grad = torch.randn(40, 24)
    u, values, vh = torch.linalg.svd(grad.double() / grad.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    wanted = -((40 / 24) ** 0.5) * u * values @ vh
    param = weight(torch.zeros_like(grad), grad)
    hoststep.Muon([param], lr=1.0).step()
    assert (param - wanted).norm() < 0.03 * wanted.norm()


def test_a_shape_that_is_no_matrix_is_refused_with_advice():
    with pytest.raises(ValueError, match='as_matrix="flatten"'):
        hoststep.Muon([weight(torch.ones(2, 3, 4))])
    with pytest.raises(ValueError, match="muon_groups"):
        hoststep.Muon([weight(torch.ones(3))], as_matrix="flatten")
    assert not {"as_matrix", "transposed"} & hoststep.Muon([weight([[1.0]])]).defaults.keys()


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 2),
        torch.nn.Linear(8, 6),
        torch.nn.LayerNorm(6),
        torch.nn.Linear(6, 2),
    )


@over("name", "Muon", "AdamW")
def test_two_rules_share_one_norm_and_one_checkpoint(name):
    def make(network):
        groups = hoststep.muon_groups(network, muon={"lr": 0.02})
        return getattr(hoststep, name)(groups, lr=0.01, weight_decay=0.1, max_grad_norm=1)

    first = train(make(network := model()), range(2))
    (twin := model()).load_state_dict(network.state_dict())
    (resumed := make(twin)).load_state_dict(through_a_file(first.state_dict()))
    train(first, range(2, 4))
    assert bits(parameters(train(resumed, range(2, 4)))) == bits(parameters(first))

    start = parameters(make(model()))
    params = copies(start)
    params[1].data = params[1].data.flatten(1)
    apart = [
        torch.optim.Muon(params[:2], lr=0.02, weight_decay=0.1),
        torch.optim.AdamW(params[2:], lr=0.01, weight_decay=0.1),
    ]
    for seed in range(4):
        give_gradients(params, seed)
        assert torch.nn.utils.clip_grad_norm_(params, 1) > 1
        for optimizer in apart:
            optimizer.step()
    for place, (param, other) in enumerate(zip(parameters(first), params, strict=True)):
        error, moved = ((x.flatten() - other.flatten()).norm() for x in (param, start[place]))
        assert error < (0.02 if place < 2 else 1e-4) * moved
