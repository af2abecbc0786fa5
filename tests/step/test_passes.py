"""Updates of several passes: what they compute, what they launch, and what a failure leaves."""

import copy
import itertools
import math
import signal
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hoststep
from hoststep import State
from hoststep._step import calls, executor
from tests.optim.catalogue import (
    BF16,
    F64,
    INT8,
    assert_near,
    give_gradients,
    over,
    random_weights,
    refused,
    resume,
    set_grad,
    snapshot,
    train,
    weight,
)
from tests.spies import watch_builds


@hoststep.optimizer()
def Reducing(weight, grad, state, *, lr=0.1, dims="0"):
    along = tuple(map(int, dims))
    centred = grad - grad.mean(along, keepdim=True)
    return weight - lr * centred / (1 + centred.abs().amax(along, keepdim=True))


@over("dims", "0", "2", "01", "02", "12")
def test_reductions_in_every_memory_order(dims):
    for order in itertools.permutations(range(3)):
        values = torch.randn(3, 17, 5).permute(order).contiguous()
        param = torch.nn.Parameter(values.permute([order.index(dim) for dim in range(3)]))
        param.grad = torch.randn(3, 17, 5)
        expected = Reducing.rule(param.detach().double(), param.grad.double(), None, dims=dims)
        Reducing([param], dims=dims).step()
        assert_near(param, expected)


def test_adafactor_has_the_same_bits_on_every_target_and_thread_count(target, monkeypatch):
    def run():
        params = random_weights(shapes=[(600, 70), (3, 9000), (40, 3, 3), (0, 4), (9,)])
        return snapshot(train(hoststep.Adafactor(params), range(2)))

    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "3")
    found = run()
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "1")
    monkeypatch.setenv("HOSTSTEP_TARGET", "generic")
    assert run() == found


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append(operation)
        return operation(*args, **kwargs or {})


@over("kind", hoststep.Adafactor, hoststep.RowwiseAdagrad)
def test_more_tensors_take_no_more_launches_and_torch_does_nothing(kind, monkeypatch):
    launches, launch, counts = [], executor.launch, []
    monkeypatch.setattr(executor, "launch", lambda *given: launches.append(1) or launch(*given))
    built = watch_builds(monkeypatch)
    for tensors in 1, 20:
        optimizer = train(kind(params := random_weights(shapes=[(4, 6), (5,)] * tensors)), [0])
        give_gradients(params, 1)
        launches.clear(), built.clear()
        with Operations() as operations:
            optimizer.step()
        assert operations.seen == built == []
        counts.append(len(launches))
    assert counts[0] == counts[1]


def calling(function, **of_call):
    call = hoststep.torch_call(function, **of_call)

    @hoststep.optimizer(m=State())
    def Calling(weight, grad, state, *, lr=1.0):
        state.m = state.m + grad
        return weight - lr * call(state.m)

    return Calling


def test_a_batched_call_gets_equal_shapes_together():
    shapes = []
    kind = calling(lambda stack: shapes.append(stack.shape) or 2 * stack, batched=True)
    params = [weight(torch.zeros(shape), n) for n, shape in enumerate([(2, 3), (4,), (2, 3)])]
    kind(params).step()
    assert shapes == [(2, 2, 3), (1, 4)]
    assert [param.unique().item() for param in params] == [0, -2, -4]


@pytest.fixture
def ctrl_c_raises():
    """A shell's background job starts with it ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def _interrupt():
    signal.raise_signal(signal.SIGINT)


def _raise():
    raise ArithmeticError("no")


@over("options", {}, {"offload": True}, {"offload": True, "undo": True})
@pytest.mark.parametrize("failure", [_raise, _interrupt])
@pytest.mark.usefixtures("ctrl_c_raises")
def test_a_failure_in_a_call_leaves_each_tensor_whole(failure, options, monkeypatch):
    monkeypatch.setattr(calls, "BATCH_ELEMENTS", 1)
    made = []

    def second_fails(m):
        made.append(1)
        if len(made) == 2:
            failure()
        return m.clone()

    params = [weight([0.0] * 3, 1) for _ in range(4)]
    optimizer = calling(second_fails)(params, **options)
    with pytest.raises((ArithmeticError, KeyboardInterrupt)) as caught:
        optimizer.step()
    stepped = [float(-param.detach()[0]) for param in params]
    assert stepped == [float(optimizer.state.get(p, {"m": [0]})["m"][0]) for p in params]
    assert len(made) == 2 and sum(stepped) == (1 if failure is _raise else 2)
    said = [str(caught.value), *getattr(caught.value, "__notes__", ())]
    assert f"{sum(stepped):.0f} of 4 tensors" in "".join(said)
    if options.get("undo"):
        optimizer.rollback()
        assert not any(param.any() for param in params) and not optimizer.state


@hoststep.optimizer(calls=State(per="optimizer"))
def Normalised(weight, grad, state, *, lr=0.1, count=1.0):
    state.calls = state.calls + count
    return weight - lr * grad / hoststep.total(grad.square()).sqrt()


def test_weights_that_disagree_on_a_shared_number_hold_back_every_group():
    groups = [
        {"params": [weight([1.0], 1)], "rule": "SGD"},
        {"params": [weight([1.0], 3)]},
        {"params": [weight([1.0], 4)], "count": 2.0},
    ]
    optimizer = Normalised(groups)
    with refused(optimizer, "state.calls is one number for the whole optimizer"):
        optimizer.step()
    groups[2]["count"] = 1.0
    optimizer.step()
    assert_near(
        torch.cat([group["params"][0] for group in groups]), torch.tensor([0.9, 0.94, 0.92])
    )
    assert [group.get("calls") for group in groups] == [None, 1.0, 1.0]


def test_a_total_needs_offload_to_step_in_backward():
    param = weight([1.0])
    with pytest.raises(ValueError, match="offload=True"), Normalised([param]).step_in_backward():
        pass
    with Normalised([param], offload=True).step_in_backward():
        (3 * param).sum().backward()
    assert_near(param, 0.9)


@over("options", {}, {"undo": True}, {"max_grad_norm": 1e9}, {"offload": True})
def test_the_count_goes_on_past_what_fp32_holds(options):
    param = weight(torch.ones(4096), 1, BF16)
    optimizer = hoststep.SGD([param], lr=2.0**-12, rounding="stochastic", **options)
    optimizer.step()
    optimizer.state[param]["step"].fill_(2**24 - 2)
    for _ in range(200):
        optimizer.step()
    assert optimizer.state[param]["step"].item() == 2**24 + 198
    assert (param < 1).all()  # With the same noise at every step, most would never move.
    resumed = resume(optimizer, hoststep.SGD, rounding="stochastic")
    assert [state["step"].item() for state in resumed.state.values()] == [2**24 + 198]


@over("kind", hoststep.SparseAdam, hoststep.Adagrad, hoststep.RowwiseAdagrad, hoststep.SGD)
@over("formats", {"state_dtype": INT8}, {"state_dtype": BF16, "rounding": "stochastic"})
def test_sparse_gradients_give_the_same_bits_under_offload(kind, formats):
    def run(offload):
        params = random_weights(BF16, [(50, 24), (7,)])
        optimizer = kind(params, lr=0.1, max_grad_norm=1.0, offload=offload, **formats)
        for step in range(3):
            give_gradients(params, step)
            rows = torch.tensor([[40 - step, 3, 40 - step, 11]])
            params[0].grad = torch.sparse_coo_tensor(
                rows, params[0].grad[:4], (50, 24), check_invariants=True
            )
            optimizer.step()
        return snapshot(optimizer)

    assert run(True) == run(False)


@over("options", {}, {"offload": True, "release_grads": True, "device_budget": 0})
def test_lazy_modules(options):
    layer = torch.nn.LazyLinear(1, bias=False)
    optimizer = hoststep.SGD(layer.parameters(), lr=0.1, **options)
    optimizer.step()
    layer(torch.ones(1))
    torch.nn.init.ones_(layer.weight)
    layer(torch.ones(1)).sum().backward()
    optimizer.step()
    assert_near(layer.weight, 0.9)


@hoststep.optimizer(m=State(nonnegative=True))
def Drifting(weight, grad, state, *, lr=1.0):
    state.m = state.m + grad
    return weight - lr * state.m


def test_a_negative_value_is_refused_before_any_tensor_is_written():
    params = [weight([1.0, 1.0], 1), weight([1.0, 1.0], 1)]
    optimizer = Drifting(params, state_dtype=INT8)
    optimizer.step()
    set_grad(params[1], [0, -3])
    with refused(optimizer, "parameter 1 of group 0: state.m is declared nonnegative.*-2"):
        optimizer.step()


def test_a_weight_that_is_listed_twice_takes_all_passes_twice():
    param = weight(torch.randn(4, 5, dtype=F64), torch.randn(4, 5), F64)
    twin = copy.deepcopy(param)
    twin.grad = param.grad
    with pytest.warns(UserWarning, match="duplicate"):
        hoststep.RowwiseAdagrad([param, param]).step()
    state = SimpleNamespace(sum=torch.zeros(4, 1))
    expected = twin.detach()
    for _ in range(2):
        expected = hoststep.RowwiseAdagrad.rule(expected, twin.grad, state)
    assert_near(param, expected, 1e-12)


def test_a_maximum_keeps_a_nan():
    param = weight(torch.ones(2, 3), [[1, math.nan, 1], [1, 2, 3]])
    Reducing([param], dims="1").step()
    assert param.isnan().tolist() == [[True] * 3, [False] * 3]


@hoststep.torch_call(results=2)
def _with_a_kibibyte(grad, _):
    return grad, torch.ones(256)


@hoststep.optimizer(kept=State(opaque=True))
def Hoarding(weight, grad, state):
    grad, state.kept = _with_a_kibibyte(grad, state.kept)
    return weight - grad


def test_a_budget_holds_for_state_that_it_could_not_foresee():
    budget = {"offload": True, "device_budget": 1024}
    hoarding = train(Hoarding(random_weights(shapes=[(2,)] * 3), **budget), range(2))
    assert hoarding.memory() == {"device": 1024, "host": 2048}

    frozen, other = torch.ones(64), weight([1.0] * 128, 1)
    adam = hoststep.Adam([{"params": [frozen], "offload": False}, {"params": [other]}], **budget)
    adam.step()
    assert adam.memory() == {"device": 1024, "host": 0}
    frozen.requires_grad_()
    assert train(adam, [1]).memory() == {"device": 512, "host": 1024}
    frozen.data, frozen.grad = frozen.data.double(), None
    other.data, other.grad = other.data.double(), None
    assert train(adam, [2]).memory() == {"device": 1024, "host": 2048}


def test_a_groups_rule_checks_its_weights_as_its_own_class_would():
    optimizer = hoststep.SGD([weight([1.0])])
    group = {"params": weight([1.0]), "rule": hoststep.Prodigy, "fsdp_in_use": True}
    with pytest.raises(ValueError, match="only for DTensors"):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1
