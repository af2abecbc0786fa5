"""Against DeepSpeed's own ops and classes. On a new machine each of four ops compiles first."""

import copy
import importlib
import inspect
import os
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import hoststep.deepspeed as ours
from tests.deepspeed import formulas
from tests.deepspeed.formulas import DTYPE_PAIRS, F16, F32, clones, sample
from tests.tools import needs_compiler

pytestmark = [pytest.mark.usefixtures("ids"), pytest.mark.exhaustive]

# fp32 holds these exactly, so that DeepSpeed's rounding of its arguments plays no part.
ADAM = (0.125, 0.875, 0.96875, 2.0**-10, 0.25)
LENGTH = 70_000 + 77
CLEAR = torch.zeros(1, dtype=torch.int32)
STOCK_ID = 1000


@pytest.fixture(scope="module")
def stock():
    needs_compiler()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # For ninja.
        ops = pytest.importorskip("deepspeed").ops
        builders = importlib.import_module("deepspeed.ops.op_builder")
        # It takes a second, for each op and optimizer built, and decides the compiler's flags.
        patch.setattr(
            "cpuinfo.get_cpu_info", cache(importlib.import_module("cpuinfo").get_cpu_info)
        )
        loaded = SimpleNamespace(
            adam=builders.CPUAdamBuilder().load(),
            lion=builders.CPULionBuilder().load(),
            adagrad=builders.CPUAdagradBuilder().load(),
            fused_adam=builders.FusedAdamBuilder().load(),
        )
        assert all(op.__file__.endswith(".so") for op in vars(loaded).values())
        for decoupled in (0, 1):
            loaded.adam.create_adam(STOCK_ID + decoupled, *ADAM, bool(decoupled), False)
        loaded.lion.create_lion(STOCK_ID, *ADAM[:3], 0, False)
        loaded.adagrad.create_adagrad(STOCK_ID, 0.1, 0, 0, False)

        def multi_tensor_lion(_, __, lists, lr, beta1, beta2, step, decay):
            for g, p, m in zip(*lists, strict=True):
                loaded.lion.lion_update(STOCK_ID, step, lr, beta1, beta2, decay, p, g, m)

        # These two classes are DeepSpeed's, but their ops are for CUDA.
        loaded.fused_lion = SimpleNamespace(multi_tensor_lion=multi_tensor_lion)
        for module, name, op in [
            (ops.lion.fused_lion, "FusedLionBuilder", loaded.fused_lion),
            (ops.lamb.fused_lamb, "FusedLambBuilder", formulas.LambOp),
        ]:
            patch.setattr(module, name, lambda op=op: SimpleNamespace(load=lambda: op))
        loaded.classes = {}
        for package in (ops.adam, ops.lion, ops.adagrad, ops.lamb):
            loaded.classes |= vars(package)
        yield loaded


def assert_agree(mine, theirs):
    formulas.assert_rounds_to(mine, theirs, ulps=1)


@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids=str)
@pytest.mark.parametrize("decoupled", [0, 1])
@pytest.mark.parametrize("corrected", [False, True])
def test_adam_ops(stock, dtypes, decoupled, corrected):
    start = sample(LENGTH, *dtypes)
    for name, extra in [("adam_update", ()), ("adam_update_scaled", (0.375,))]:
        mine, theirs = clones(start), clones(start)
        getattr(ours.cpu_adam, name)(decoupled, 3, *ADAM, corrected, *mine, *extra)
        getattr(stock.adam, name)(STOCK_ID + decoupled, 3, *ADAM, corrected, *theirs, *extra)
        assert_agree(mine, theirs)
    mine, theirs = clones(start), clones(start)
    for op, (p, g, m, v) in [(ours.fused_adam, mine), (stock.fused_adam, theirs)]:
        lists = [[g], [p], [m], [v]]
        op.multi_tensor_adam(2048, CLEAR, lists, *ADAM[:4], 3, decoupled, int(corrected), ADAM[4])
    assert_agree(mine, theirs)


def test_adam_copy_and_rollback(stock):
    mine = sample(LENGTH)
    theirs, outs = clones(mine), torch.empty(2, LENGTH, dtype=torch.bfloat16)
    ours.cpu_adam.adam_update_scaled_copy(1, 3, *ADAM, True, *mine, 1.0, outs[0])
    if stock.adam.adam_copy_supported():
        stock.adam.adam_update_scaled_copy(STOCK_ID + 1, 3, *ADAM, True, *theirs, 1.0, outs[1])
    else:  # Its AVX2 build.
        stock.adam.adam_update(STOCK_ID + 1, 3, *ADAM, True, *theirs)
        outs[1] = theirs[0]
    assert_agree([*mine, outs[0]], [*theirs, outs[1]])
    assert ours.cpu_adam.adam_rollback(1, 3, *ADAM, True, *mine) == 0
    assert stock.adam.adam_rollback(STOCK_ID + 1, 3, *ADAM, True, *theirs) == 0
    assert_agree(mine, theirs)


@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids=str)
def test_lion_ops(stock, dtypes):
    theirs = sample(LENGTH, *dtypes)[:3]
    # Where the sign's argument is zero, only DeepSpeed moves the weight.
    theirs[1][(7 * theirs[2].float() + theirs[1]).abs() < 1e-4] += 1
    mine, (p, g, m) = clones(theirs), clones(theirs)
    stock.lion.lion_update(STOCK_ID, 1, *ADAM[:3], 0.25, *theirs)
    ours.cpu_lion.lion_update(0, 1, *ADAM[:3], 0.25, *mine)
    ours.fused_lion.multi_tensor_lion(2048, CLEAR, [[g], [p], [m]], *ADAM[:3], 1, 0.25)
    assert_agree(mine, theirs)
    assert_agree([p, g, m], theirs)


@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids=str)
@pytest.mark.parametrize("decay", [0, 0.25])
def test_adagrad_op(stock, dtypes, decay):
    p, g, _, v = sample(LENGTH, *dtypes)
    theirs = clones([p, g, v])
    ours.cpu_adagrad.adagrad_update(0, 1, 0.125, 2.0**-10, decay, p, g, v)
    stock.adagrad.adagrad_update(STOCK_ID, 1, 0.125, 2.0**-10, decay, *theirs)
    assert_agree([p, v], theirs[::2])  # DeepSpeed overwrites the end of the gradient.


def test_deepspeed_rounds_beta2_to_fp32_before_subtracting_it_from_one(stock):
    squares = []
    for op, optimizer_id in [(ours.cpu_adam, 1), (stock.adam, STOCK_ID + 1)]:
        tensors = [torch.ones(1), torch.ones(1), torch.zeros(1), torch.zeros(1)]
        op.adam_update(optimizer_id, 1, 0.1, 0.9, 0.999, 1e-8, 0, True, *tensors)
        squares.append(tensors[3].item())
    assert squares == pytest.approx([0.001, 0.001 * (1 - 1.3e-5)], rel=1e-6)


NAMES = [name for name in ours.__all__ if name[0].isupper()]


def build(kind, weights, **options):
    first, *rest = weights = [weight.requires_grad_() for weight in clones(weights)]
    groups = [{"params": [first], "lr": 0.03}, {"params": rest}]
    return kind(groups, **options), weights


def train(optimizer, weights, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for weight in weights:
            weight.grad = torch.randn(weight.shape, generator=generator)
        optimizer.step()


@pytest.mark.parametrize("name", NAMES)
def test_signatures_and_groups_are_deepspeeds(stock, name):
    def arguments(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    mine, theirs = getattr(ours, name), stock.classes[name]
    for method, function in vars(theirs).items():
        public = method == "__init__" or not method.startswith("_")
        if public and callable(function) and method != "zero_grad":
            assert arguments(getattr(mine, method)) == arguments(function), method
    assert mine([torch.ones(1)]).defaults == theirs([torch.ones(1)]).defaults


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("order", [1, -1], ids=["to DeepSpeed", "from DeepSpeed"])
def test_checkpoints_load_both_ways(stock, name, order):
    saving, loading = [getattr(ours, name), stock.classes[name]][::order]
    first, weights = build(saving, torch.randn(4, 130), lr=0.1, weight_decay=0.1)
    train(first, weights, range(3))
    second, resumed = build(loading, weights)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(first, weights, range(3, 6))
    train(second, resumed, range(3, 6))
    torch.testing.assert_close(resumed, weights)


def test_a_subgroup_resumes_from_deepspeeds_checkpoint(stock):
    weights = [torch.ones(9, requires_grad=True) for _ in range(2)]
    theirs = stock.classes["DeepSpeedCPUAdam"](weights[:1], lr=0.1)
    mine = ours.DeepSpeedCPUAdam(weights[1:])
    weights[0].grad = torch.randn(9)
    theirs.step_subgroup(0)
    mine.load_state_dict(theirs.state_dict())
    weights[1].data.copy_(weights[0])
    weights[0].grad = weights[1].grad = torch.randn(9)
    theirs.step_subgroup(0)
    mine.step_subgroup(0)
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias_correction": False, "weight_decay": 0.5},
        {"eps_inside_sqrt": True, "eps": 0.01},
        {"min_coeff": 0.2, "max_coeff": 0.25},
        {"max_grad_norm": 0.5},
    ],
    ids=str,
)
def test_fused_lamb_takes_deepspeeds_step_arguments(stock, options):
    start = [torch.randn(130) * size for size in (1, 1e-3, 100, 0)]
    grads = torch.randn(4, 130).mul(8).to(F16)
    results = []
    for kind in (ours.FusedLamb, stock.classes["FusedLamb"]):
        optimizer, weights = build(kind, start, lr=0.1, **options)
        copies = torch.zeros_like(grads)
        for _ in range(3):
            optimizer.step(
                grads=[[grads[0]], list(grads[1:])],
                output_params=[[copies[0]], list(copies[1:])],
                scale=8.0,
                grad_norms=[80.0, [2.0, 30.0, 90.0]],
            )
        assert torch.equal(copies, torch.stack(weights).to(F16))
        coefficients = torch.tensor(optimizer.get_lamb_coeffs(), dtype=F32)
        results.append([weights, coefficients, optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
