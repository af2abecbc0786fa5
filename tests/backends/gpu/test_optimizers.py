"""The public optimizers on a GPU give the bits that they give on the CPU."""

import math
from itertools import cycle, product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import hoststep
import hoststep.deepspeed
from hoststep._step.stepper import Stepper
from tests.backends.gpu.machines import AUTOGRAD_MACHINES, SYCL_MACHINES, machine_called, simulated
from tests.optim.catalogue import BF16, F16, F32, F64, INT8, PUBLIC, parameters, through_a_file
from tests.ranks import run_to_the_end
from tests.rules.catalogue import Staged, Tiger, ready


@hoststep.optimizer(size=hoststep.State(per="optimizer", init=1.0))
def Curious(weight, grad, state, *, lr=1e-3, power=0.7):
    """Functions that CUDA has no exact instruction for, random numbers, and a total."""
    state.size = 0.5 * state.size + hoststep.total(grad.abs())
    direction = torch.atan2(grad.abs() ** power, torch.tanh(weight)) + torch.randn_like(grad)
    return weight - lr * direction / state.size


RULES = PUBLIC | {kind.__name__: kind for kind in (Tiger, Staged, Curious)}
CALLS_TORCH = {"Muon"}
"""A torch call on a real GPU has bits of its own."""
OPTIONS = {"Adam": {"amsgrad": True}, "SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5}}
WEIGHTS = [(F32, "nearest"), (F64, "nearest")]
WEIGHTS += product((BF16, F16), ("compensated", "stochastic", "nearest"))
STATES = None, BF16, INT8
SHAPES = (9, 31), (20, 16), (3, 1)


def on_host(value):
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(on_host, value))
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


def contents(optimizer):
    return on_host([(param, optimizer.state.get(param, {})) for param in parameters(optimizer)])


def assert_same(actual, expected):
    """Tensors by their bytes. Numbers, keys and dtypes must be equal too."""

    def as_bytes(value):
        if isinstance(value, dict):
            return {key: as_bytes(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(as_bytes, value))
        if not torch.is_tensor(value):
            return value
        return (
            value.dtype,
            value.shape,
            bytes(value.flatten().contiguous().view(torch.uint8).numpy()),
        )

    assert as_bytes(actual) == as_bytes(expected)


class Training:
    """The same weights and gradients on every device."""

    def __init__(self, kind, device, dtype=F32, shapes=SHAPES, **options):
        self._generator = torch.Generator().manual_seed(0)
        devices = cycle(device if isinstance(device, list) else [device])
        self.params = [self._random(shape).to(next(devices), dtype) for shape in shapes]
        self.make = lambda: ready(kind(self.params, **{"lr": 0.02} | options))
        torch.manual_seed(0)
        self.optimizer = self.make()

    def _random(self, shape):
        return torch.randn(shape, generator=self._generator)

    def give_gradients(self):
        for param in self.params:
            param.grad = self._random(param.shape).to(param)

    def steps(self, count=2):
        for _ in range(count):
            self.give_gradients()
            self.optimizer.step()
        return contents(self.optimizer)


def assert_as_on_cpu(machine, run, **options):
    expected = run(torch.device("cpu"))
    with machine(**options) as device:
        actual = run(device)
    assert_same(actual, expected)
    return actual


def _case(name, weights, state, *marks):
    label = f"{name}-{weights[0]}-{weights[1]}-{state}".replace("torch.", "")
    return pytest.param(name, *weights, state, marks=marks, id=label)


def _rules_and_formats():
    """Each rule once; then each with each state format, and AdamW with every pair of formats."""
    weights, states = cycle(WEIGHTS), cycle(STATES)
    sample = [(name, next(weights), next(states)) for name in RULES]
    grid = [(name, next(weights), s) for name, _, first in sample for s in STATES if s != first]
    grid += product(["AdamW"], WEIGHTS, STATES)
    yield from (_case(*case) for case in sample)
    rest = (case for case in dict.fromkeys(grid) if case not in sample)
    yield from (_case(*case, pytest.mark.exhaustive) for case in rest)


@pytest.mark.parametrize(("name", "dtype", "rounding", "state_dtype"), [*_rules_and_formats()])
def test_every_rule_in_every_format(name, dtype, rounding, state_dtype, cuda, request):
    options = OPTIONS.get(name, {}) | {"rounding": rounding, "state_dtype": state_dtype}

    def run(device):
        return Training(RULES[name], device, dtype, **options).steps()

    if name in CALLS_TORCH and torch.backends.cuda.is_built():
        with cuda() as device:
            found = [[weight for weight, _ in run(place)] for place in (device, "cpu")]
        torch.testing.assert_close(*found, rtol=0.02, atol=0.005)
    else:  # No self-check may raise a false alarm.
        assert_as_on_cpu(cuda, run, checking=bool(request.node.get_closest_marker("exhaustive")))


@pytest.mark.parametrize(
    ("name", "dtype", "rounding", "state_dtype"),
    [
        _case("AdamW", weights, state, *[pytest.mark.exhaustive] * (weights[1] != "compensated"))
        for weights, state in zip(WEIGHTS, cycle(STATES))
    ],
)
def test_special_values(name, dtype, rounding, state_dtype, cuda):
    values = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, -1e-39, 6e-8, 65504.0, 65520.0, 3e38]
    pairs = torch.cartesian_prod(*[torch.tensor([*values, 1.0, -1e-20])] * 2).to(dtype)

    def run(device):
        weight = pairs[:, 0].contiguous().to(device)
        torch.manual_seed(0)
        weight.grad = pairs[:, 1].contiguous().to(device)
        optimizer = RULES[name]([weight], lr=0.1, rounding=rounding, state_dtype=state_dtype)
        optimizer.step()
        optimizer.step()
        # Hardware chooses a NaN's bits, and with them the sign of the code for "not finite".
        state = on_host(optimizer.state_dict(portable=True)["state"][0])
        found = on_host(weight), *filter(torch.is_tensor, state.values())
        return [each.where(each.isfinite(), 7.0) for each in found] + [found[0].isnan()]

    assert_as_on_cpu(cuda, run)


def test_clipping_the_average_rollback_and_a_checkpoint(machine):
    options = {"state_dtype": INT8, "max_grad_norm": 1.0, "undo": True, "ema_decay": 0.9}

    def run(device):
        shapes = (), (0,), (130,), (70, 131)
        training = Training(hoststep.AdamW, device, BF16, shapes, **options)
        found = [training.steps(), training.optimizer.grad_norm]
        saved, training.optimizer = training.optimizer.state_dict(), training.make()
        training.optimizer.load_state_dict(through_a_file(on_host(saved)))
        found.append(training.steps(1))
        training.optimizer.rollback()
        assert_same(contents(training.optimizer), found[0])
        with training.optimizer.ema_applied():
            return on_host([*found, training.params])

    assert_as_on_cpu(machine, run)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_a_step_with_a_bad_gradient_is_skipped(name, cuda):
    def run(device):
        training = Training(RULES[name], device, skip_nonfinite=True)
        before = training.steps(1)
        training.params[1].grad[3, 3] = math.inf
        training.optimizer.step()
        assert_same(contents(training.optimizer), before)
        return training.steps(1)

    assert_as_on_cpu(cuda, run)


def test_a_torch_call_never_sees_the_gradient_of_a_skipped_step(cuda):
    @hoststep.torch_call
    def finite(grad):  # As an SVD does.
        assert grad.cpu().isfinite().all()
        return grad

    @hoststep.optimizer()
    def Fussy(weight, grad, state, *, lr=0.1):
        return weight - lr * finite(grad)

    with cuda() as device:
        training = Training(Fussy, device, shapes=[(3,)], skip_nonfinite=True)
        before = training.steps(1)
        training.params[0].grad[1] = math.nan
        training.optimizer.step()
        assert training.optimizer.step_skipped
        assert_same(contents(training.optimizer), before)


def test_ctrl_c_between_a_bad_norm_and_the_launch_leaves_the_counts(cuda):
    with cuda() as device:
        training = Training(hoststep.AdamW, device, shapes=[(3,)], skip_nonfinite=True)
        before = training.steps()
        training.params[0].grad[1] = math.nan
        interrupt = mock.patch.object(Stepper, "_launch", side_effect=KeyboardInterrupt)
        with interrupt, pytest.raises(KeyboardInterrupt):
            training.optimizer.step()
        assert_same(contents(training.optimizer), before)


def test_sparse_rows_are_rolled_back_after_their_state_has_left(cuda):
    with cuda() as device:
        table = torch.ones(4, 2, device=device)
        optimizer = hoststep.SparseAdam([table], undo=True)
        for _ in range(2):
            before = contents(optimizer)
            table.grad = torch.eye(4, 2).to_sparse(1).to(device)
            optimizer.step()
        optimizer.param_groups[0]["offload"] = True
        assert optimizer.memory()["host"] and optimizer.state[table]["exp_avg"].is_cpu
        optimizer.rollback()
        assert_same(contents(optimizer), before)


def test_two_gpus_and_the_cpu_under_one_norm(cuda):
    def run(device):
        devices = ["cuda:1", "cpu", device] if device.type == "cuda" else device
        return Training(hoststep.AdamW, devices, max_grad_norm=1.0).steps()

    assert_as_on_cpu(cuda, run, devices=2)


def test_state_split_between_the_gpu_and_the_host(cuda):
    def run(device):
        split = {"offload": True, "device_budget": 2600} if device.type == "cuda" else {}
        training = Training(hoststep.AdamW, device, max_grad_norm=1.0, **split)
        found = training.steps(3)
        assert not split or all(training.optimizer.memory().values())
        return found

    assert_as_on_cpu(cuda, run)


def test_the_state_of_a_weight_with_no_gradient_follows_the_budget(cuda):
    with cuda() as device:
        options = {"shapes": [(4,)] * 2, "offload": True, "device_budget": 64}
        training = Training(hoststep.AdamW, device, **options)
        optimizer, (idle, _) = training.optimizer, training.params
        training.steps(1)
        idle.grad = None
        for limit, where in (0, "cpu"), (64, "cuda"):
            optimizer.param_groups[0]["device_budget"] = limit
            optimizer.step()
            assert optimizer.state[idle]["exp_avg"].device.type == where


def test_transposed_weights_and_unaligned_gradients(cuda):
    def run(device):
        weights = [
            torch.arange(240.0).to(device).view(12, 20).T,
            torch.ones(33, device=device)[::2],
        ]
        flat = torch.linspace(-1, 1, 258).to(device)
        weights[0].grad, weights[1].grad = flat[1:241].view(20, 12), flat[241:]
        (optimizer := hoststep.Lamb(weights, max_grad_norm=1.0)).step()
        return contents(optimizer)

    assert_as_on_cpu(cuda, run)


@pytest.mark.parametrize(
    ("name", "dtype", "state_dtype"),
    [("SparseAdam", BF16, None), ("Adagrad", F32, INT8), ("RowwiseAdagrad", F32, None)],
    ids=str,
)
def test_sparse_rows(name, dtype, state_dtype, machine):
    def run(device):
        training = Training(RULES[name], device, dtype, [(30, 12)], state_dtype=state_dtype)
        for rows in [7, 2, 29], [2, 11, 2, 0]:
            values = torch.linspace(-1, 1, 12 * len(rows)).view(-1, 12).to(device, dtype)
            indices = torch.tensor([rows]).to(device)
            training.params[0].grad = torch.sparse_coo_tensor(
                indices, values, (30, 12), check_invariants=False
            )
            training.optimizer.step()
        return contents(training.optimizer)

    assert_as_on_cpu(machine, run)


@pytest.mark.parametrize("place", SYCL_MACHINES)
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (hoststep.Adafactor, F32, {"ema_decay": 0.5}),
        (hoststep.Lion, F16, {"rounding": "stochastic", "skip_nonfinite": True}),
        (hoststep.deepspeed.FusedAdam, BF16, {}),
        (hoststep.deepspeed.FusedLamb, F32, {"max_grad_norm": 1.0}),
        pytest.param(Staged, F32, {}, marks=pytest.mark.exhaustive),
        pytest.param(Curious, F64, {}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_rules_and_deepspeeds_classes_on_sycl(kind, dtype, options, place):
    def run(device):
        return Training(kind, device, dtype, **options).steps()

    assert_as_on_cpu(machine_called(place), run)


@pytest.mark.parametrize("name", AUTOGRAD_MACHINES)
def test_the_step_inside_backward(name):
    def run(device):
        training = Training(hoststep.AdamW, device, BF16, state_dtype=INT8)
        for _ in range(2):
            with training.optimizer.step_in_backward():
                sum((param.requires_grad_() * param).sum() for param in training.params).backward()
        return contents(training.optimizer)

    assert_as_on_cpu(machine_called(name), run)


def _train_shards(rank, size, name):
    def run(device):
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
        generator, found = torch.Generator().manual_seed(rank), []

        def shard():
            local = torch.randn(5 - rank, 6, generator=generator).to(device)
            return DTensor.from_local(local, mesh, [Shard(0)], shape=(9, 6), stride=(6, 1))

        for kind in hoststep.Adafactor, hoststep.Lamb:
            weight = shard()
            optimizer = kind([weight], lr=0.1, max_grad_norm=1.0)
            for _ in range(2):
                weight.grad = shard()
                optimizer.step()
            found.append(on_host(weight.to_local()))
        return found

    assert_as_on_cpu(machine_called(name), run)


def _as_a_rank(rank, size, store, name):
    dist.init_process_group("gloo", rank=rank, world_size=size, init_method=store)
    _train_shards(rank, size, name)
    dist.destroy_process_group()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", AUTOGRAD_MACHINES)
def test_shards_on_two_ranks(name, tmp_path):
    machine_called(name)
    run_to_the_end(2, _as_a_rank, (tmp_path / "store").as_uri(), name)


@pytest.mark.parametrize(
    ("name", "options", "launched"),
    [
        ("AdamW", {}, {"store": 1}),
        ("AdamW", {"max_grad_norm": 1.0}, {"reduce": 2, "store": 2}),
        ("AdamW", {"skip_nonfinite": True}, {"reduce": 2, "store": 2}),
        ("Lamb", {}, {"reduce": 1, "store": 1}),
    ],
)
def test_a_step_takes_few_launches_and_bytes_and_never_waits(name, options, launched):
    with simulated() as driver:
        training = Training(RULES[name], "cuda", shapes=[(4, 8)] * 40, **options)
        training.steps()
        driver.reset_counts()
        training.optimizer.step()
        assert driver.counts.launched == launched
        assert 0 < driver.counts.bytes_to_device <= 128
        assert driver.counts.waits == 0
        assert driver.counts.bytes_to_host == (8 if "skip_nonfinite" in options else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor"])
def test_a_step_returns_while_a_real_gpu_is_busy(name):
    with machine_called("cuda")() as device:
        training = Training(RULES[name], device, max_grad_norm=1.0)
        training.steps()
        torch.cuda._sleep(2 * 10**9)  # In clock cycles.
        busy = torch.cuda.current_stream().record_event()
        training.optimizer.step()
        assert not busy.query()
