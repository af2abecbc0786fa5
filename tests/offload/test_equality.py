"""Every optimizer and option gives the same bits with offload as without."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import bfloat16, complex64, complex128, float16, float32, float64, int8

from hoststep import SGD, Adagrad, Adam, AdamW, Lamb, Lion
from hoststep._backends.cpu import launch
from hoststep._placement.offload import buckets
from hoststep._step import executor
from tests.offload.support import BUCKET, assert_same, random_backward

RULES = {
    "Adam": (Adam, {"weight_decay": 0.1}),
    "AdamW": (AdamW, {}),
    "Adagrad": (Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    "Lion": (Lion, {"weight_decay": 0.1}),
    "Lamb": (Lamb, {"weight_decay": 0.1}),
    "SGD": (SGD, {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
}
VARIANTS = {
    "amsgrad": (Adam, {"amsgrad": True, "bias_correction": False, "betas": (0.5, 0.6)}),
    "trust_bounds": (Lamb, {"trust_bounds": (0.5, 0.9), "bias_correction": False}),
    "nesterov": (SGD, {"momentum": 0.9, "nesterov": True}),
    "no momentum": (SGD, {}),
}
OPTIONS = {
    "fp32": (float32, {}),
    "bf16": (bfloat16, {"maximize": True}),
    "fp16, int8, clipped": (float16, {"state_dtype": int8, "max_grad_norm": 1.0}),
    "stochastic": (bfloat16, {"state_dtype": bfloat16, "rounding": "stochastic", "seed": 7}),
    "nearest, skip": (float16, {"rounding": "nearest", "skip_nonfinite": True}),
    "undo": (bfloat16, {"state_dtype": int8, "undo": True}),
    "float64": (float64, {"state_dtype": float32, "max_grad_norm": 1.0}),
    "complex": (complex64, {"state_dtype": int8}),
}


def awkward_weights(dtype, device):
    def random(*shape):
        return torch.randn(shape, dtype=dtype).to(device)

    tensors = [
        random(2 * BUCKET + 1),
        random(),
        random(19, 31).t(),
        random(0, 3),
        random(12, 9, 8)[::2, :, 1:],
        random(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        random(BUCKET + 1)[1:],
        random(7),
    ]
    return list(map(torch.nn.Parameter, tensors))


def compare(kind, dtype, options, device):
    def train(build):
        params = awkward_weights(dtype, device)
        groups = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.02}]
        optimizer = build(kind, groups, device, lr=0.1, **options)
        for step in range(5):
            optimizer.zero_grad()
            random_backward(params[:-1] if step in (0, 3) else params)
            if step == 2 and options.get("skip_nonfinite"):
                params[2].grad.data[5, 5] = torch.inf
            optimizer.step(loss_scale=3.0 if step == 1 else 1.0)
            if step in (0, 3) and options.get("undo"):
                optimizer.rollback()
            yield optimizer

    assert_same(train)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("rule", RULES)
def test_each_optimizer_with_each_option(rule, options, device):
    (kind, own), (dtype, shared) = RULES[rule], OPTIONS[options]
    compare(kind, dtype, own | shared, device)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_the_rules(variant, device):
    kind, options = VARIANTS[variant]
    compare(kind, float32, options, device)


@pytest.mark.parametrize("kind", [AdamW, Lamb])
def test_mixed_dtypes_and_a_weight_listed_twice(kind, device):
    def train(build):
        dtypes = (float32, bfloat16, complex128)
        params = [param for dtype in dtypes for param in awkward_weights(dtype, device)[:3]]
        with pytest.warns(UserWarning, match="duplicate"):
            optimizer = build(kind, [*params, params[0]], device, max_grad_norm=1.0)
        for _ in range(3):
            optimizer.zero_grad()
            random_backward(params)
            optimizer.step()
            yield optimizer

    assert_same(train)


def test_gradients_cross_in_their_own_dtype(device, downloads):
    def train(build):
        param = torch.nn.Parameter(torch.randn(600).to(device))
        optimizer = build(AdamW, [param], device)
        for _ in range(2):
            downloads.clear()
            param.grad = torch.randn(600).to(device)
            param.grad.data = param.grad.bfloat16()
            if device.type != "cpu" and not optimizer.defaults["offload"]:
                param.grad.data = param.grad.float()
            optimizer.step()
            yield optimizer

    assert_same(train)
    assert sum(downloads) == 600 * 2


def test_sparse_gradients(device):
    def train(build):
        table = torch.nn.Embedding(100, 8, sparse=True).to(device)
        optimizer = build(Adagrad, table.parameters(), device)
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.randint(100, (20,)).to(device)).sum().backward()
            optimizer.step()
            yield optimizer

    assert_same(train)


@st.composite
def layouts(draw):
    """A shape, the order of its dimensions in memory, and the step along each."""
    shape = draw(st.lists(st.integers(1, 11), min_size=1, max_size=3))
    steps = [draw(st.integers(1, 2)) for _ in shape]
    return shape, draw(st.permutations(range(len(shape)))), steps


@given(st.lists(layouts(), min_size=1, max_size=4))
def test_any_layout_of_weights_with_contiguous_gradients(described):
    def view(shape, order, steps):
        whole = torch.randn([size * step for size, step in zip(shape, steps, strict=True)])
        return whole[tuple(slice(None, None, step) for step in steps)].permute(order)

    def train(build):
        params = [torch.nn.Parameter(view(*layout)) for layout in described]
        optimizer = build(SGD, params, "cpu", lr=0.1)
        for _ in range(2):
            for param in params:
                param.grad = torch.randn(param.shape)
            optimizer.step()
            yield optimizer

    assert_same(train)


def test_a_large_team_leaves_a_core_to_the_courier(monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "8")
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1 << 20)
    teams, run = set(), executor.launch

    def noted(rows, work, *factors):
        teams.add(launch.workshop().record.threads)
        return run(rows, work, *factors)

    monkeypatch.setattr(executor, "launch", noted)
    param = torch.ones(1 << 20)
    param.grad = torch.ones_like(param)
    SGD([param], lr=0.25, offload=True).step()
    assert param.eq(0.75).all() and min(teams) == 7 and launch.workshop().record.threads == 8
