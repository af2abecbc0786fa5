"""What a step builds, reads and keeps, and that none of it shows in the results."""

import gc
import math
import sys
import weakref
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import hoststep
from hoststep import deepspeed
from hoststep._backends import Work
from hoststep._probe import plain
from hoststep._probe.records import Verdict
from hoststep._probe.table import Table
from hoststep.deepspeed import cpu_adagrad, cpu_adam, cpu_lion, fused_adam
from tests.backends.catalogue import BF16, F32, INT8, assert_same_bits
from tests.optim.catalogue import give_gradients, random_weights
from tests.spies import watch_builds, watch_launches

SHAPES = [(4, 5), (4, 5), (7,), (), (0,)]


def make_weights(dtype=F32, shapes=SHAPES):
    return random_weights(dtype, shapes)


class Pair:
    """Our AdamW and torch's, which must stay together. It has taken two steps."""

    def __init__(self, grouped=False, kind=hoststep.AdamW):
        self.weights, self._others = make_weights(), make_weights()
        self.ours, self.theirs = (
            make(
                [{"params": [w]} for w in weights] if grouped else weights, lr=0.1, weight_decay=0.1
            )
            for make, weights in ((kind, self.weights), (torch.optim.AdamW, self._others))
        )
        self._steps = 0
        self.step()
        self.step()

    def step(self, absent=(), change=lambda weights, optimizer: None):
        self._steps += 1
        for weights, optimizer in (self.weights, self.ours), (self._others, self.theirs):
            give_gradients(weights, self._steps, absent)
            change(weights, optimizer)
            optimizer.step()
        torch.testing.assert_close(self.weights, self._others)


def _transposed(tensor):
    return tensor.detach().T.contiguous().T


def _move_everything(weights, optimizer):
    for weight in weights:
        weight.data = weight.data.clone()
        weight.grad = torch.cat([torch.ones(3), weight.grad.flatten()])[3:].view(weight.shape)
        state = optimizer.state[weight]
        optimizer.state[weight] = state | {"exp_avg": state["exp_avg"].clone()}


def _turn(key, weights, optimizer):
    holders = {"weight": weights[1], "grad": weights[1].grad, **optimizer.state[weights[1]]}
    holders[key].data = _transposed(holders[key])


@pytest.mark.usefixtures("either_probe")
class TestSlots:
    @pytest.mark.parametrize("kind", [hoststep.AdamW, deepspeed.DeepSpeedCPUAdam])
    @pytest.mark.parametrize("grouped", [False, True])
    def test_absent_new_or_moved_tensors_build_nothing(self, grouped, kind, monkeypatch):
        launches, pair = watch_launches(monkeypatch), Pair(grouped, kind)
        built = watch_builds(monkeypatch)
        launches.clear()
        for absent in ((), (0,), (1, 2, 4), range(5), ()):
            pair.step(absent)
        pair.step(change=_move_everything)
        assert built == []
        assert list(map(len, launches)) == [5, 4, 2, 5, 5]

    @pytest.mark.parametrize(
        "change",
        [
            *(partial(_turn, key) for key in ("weight", "grad", "exp_avg_sq")),
            lambda weights, optimizer: optimizer.state.pop(weights[1]),
        ],
        ids=["weight", "grad", "moment", "no state"],
    )
    def test_a_changed_tensor_builds_its_own_slot_alone(self, change, monkeypatch):
        pair = Pair()
        built = watch_builds(monkeypatch)
        pair.step(change=change)
        assert built == ["parameter 1 of group 0"]

    def test_a_new_group_builds_only_its_own_slots(self, monkeypatch):
        pair, new = Pair(), torch.ones(3)
        built, new.grad = watch_builds(monkeypatch), torch.ones(3)
        pair.ours.add_param_group({"params": [new]})
        pair.step()
        assert built == ["parameter 0 of group 1"]
        assert (new < 1).all()

    def test_another_target_builds_every_slot(self, monkeypatch):
        monkeypatch.delenv("HOSTSTEP_TARGET", raising=False)
        pair = Pair()
        built = watch_builds(monkeypatch)
        monkeypatch.setenv("HOSTSTEP_TARGET", "generic")
        pair.step()
        assert len(built) == len(SHAPES)

    def test_a_write_bumps_the_version_and_a_read_does_not(self):
        pair = Pair()
        weight = pair.weights[0]
        tensors = weight, pair.ours.state[weight]["exp_avg"], weight.grad, pair.weights[1]
        before = [tensor._version for tensor in tensors]
        pair.weights[1].grad = None
        pair.ours.step()
        assert [t._version - old for t, old in zip(tensors, before, strict=True)] == [1, 1, 0, 0]

    def test_a_weight_that_has_no_version_is_updated(self):
        with torch.inference_mode():
            weight = torch.ones(3)
            weight.grad = torch.ones(3)
            optimizer = hoststep.SGD([weight], lr=0.25)
            for _ in range(3):
                optimizer.step()
        assert weight.tolist() == [0.25] * 3

    @pytest.mark.parametrize("subset", [[], [2], [3, 0], [4, 1, 2]])
    def test_a_step_on_some_slots_is_a_step_with_only_their_gradients(self, subset, monkeypatch):
        monkeypatch.delenv("HOSTSTEP_TARGET", raising=False)
        pair, whole = Pair(), Pair()
        give_gradients(pair.weights, 9)
        give_gradients(whole.weights, 9, absent=set(range(len(SHAPES))) - set(subset))
        table = Table([pair.ours._stepper._table.slots[index] for index in subset])
        assert table.probe(None, pair.ours.state, None, [], []) == 0
        assert table.launch(Work.STEP) == 0
        whole.ours.step()
        for each in pair, whole:  # The optimizer's own table is none the worse.
            give_gradients(each.weights, 10)
            each.ours.step()
        assert_all_same(everything_in(pair.ours), everything_in(whole.ours))


def everything_in(optimizer):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    states = [value for weight in weights for value in optimizer.state.get(weight, {}).values()]
    return [torch.as_tensor(value).detach() for value in weights + states]


def assert_all_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same_bits(one, other)


@pytest.fixture
def verdicts(monkeypatch):
    """Of each probe that looks at the groups."""
    found, probe = [], Table.probe

    def record(table, groups, *rest):
        verdict = probe(table, groups, *rest)
        found.extend([] if groups is None else [verdict])
        return verdict

    monkeypatch.delenv("HOSTSTEP_TARGET", raising=False)
    monkeypatch.setattr(Table, "probe", record)
    return found


class TestOptions:
    @staticmethod
    def set(pair, index=1, **options):
        for optimizer in pair.ours, pair.theirs:
            optimizer.param_groups[index].update(options)

    @pytest.mark.parametrize("name", ["lr", "eps", "weight_decay"])
    def test_a_float_is_taken_natively(self, name, verdicts):
        pair = Pair(grouped=True)
        first = pair.ours.param_groups[1][name]
        verdicts.clear()
        for value in 0.3, 0.0, first, 0.2:
            self.set(pair, **{name: value})
            pair.step()
        assert verdicts == [0] * 4

    def test_a_float_and_back_to_an_int(self, verdicts):
        pair = Pair(grouped=True)
        verdicts.clear()
        for decay in 1, 0.5, 1, 0.25, 0, 0:
            self.set(pair, weight_decay=decay)
            pair.step()
        assert verdicts == [Verdict.REREAD, 0, 0, 0, Verdict.REREAD, 0]

    def test_a_float_beside_a_change_that_python_must_read(self):
        pair = Pair(grouped=True)
        for lr, betas in (0.3, (0.5, 0.6)), (0.1, (0.7, 0.8)):
            self.set(pair, 0, lr=lr)
            self.set(pair, 1, lr=lr, betas=betas)
            pair.step()
            pair.step()

    @pytest.mark.parametrize(
        ("name", "value"), [("eps", -1.0), ("eps", math.inf), ("lr", math.nan), ("lr", "fast")]
    )
    def test_a_value_out_of_range_is_refused_until_it_is_put_right(self, name, value):
        pair = Pair(grouped=True)
        self.set(pair, 0, lr=0.3)
        group, before = pair.ours.param_groups[1], [t.clone() for t in everything_in(pair.ours)]
        good, group[name] = group[name], value
        for _ in range(2):
            with pytest.raises(ValueError, match=f"{name}=.*group 1"):
                pair.ours.step()
        assert_all_same(everything_in(pair.ours), before)
        group[name] = good
        pair.step()

    def test_a_list_or_a_tensor_may_change_from_within(self):
        pair, betas, lr = Pair(grouped=True), [0.5, 0.6], torch.tensor(0.3)
        self.set(pair, betas=betas, lr=lr)
        for betas[0] in 0.5, 0.1, 0.8:
            pair.step()
            lr.mul_(0.5)
        self.set(pair, lr=0.2)
        pair.step()

    def test_an_option_in_the_place_of_another_key(self):
        pair = Pair(grouped=True)
        group = pair.ours.param_groups[1]
        group["note"] = 1.0
        pair.step()
        del group["note"]
        group["ema_decay"] = 0.5
        pair.step()
        assert "weight_ema" in pair.ours.state[pair.weights[1]]

    def test_a_removed_key_takes_the_optimizers_default(self):
        pair = Pair(grouped=True)
        for _ in range(2):
            self.set(pair, weight_decay=0.9)
            pair.step()
            self.set(pair, weight_decay=0.1)
            del pair.ours.param_groups[1]["weight_decay"]
            pair.step()
            pair.step()

    @pytest.mark.parametrize(
        "change",
        [
            lambda groups: groups.reverse(),
            lambda groups: groups.pop(),
            lambda groups: groups[0]["params"].append(groups[1]["params"].pop()),
            lambda groups: groups[0].update(params=tuple(groups[0]["params"])),
            lambda g: (
                g[0]["params"].insert(0, g[1]["params"].pop())
                or g[1]["params"].append(g[0]["params"].pop())
            ),
        ],
        ids=["reversed", "one fewer", "moved", "a tuple", "exchanged"],
    )
    def test_groups_that_list_other_parameters(self, change, verdicts):
        pair = Pair(grouped=True)
        self.set(pair, lr=0.3)
        pair.step(change=lambda _, optimizer: change(optimizer.param_groups))
        assert verdicts[-1] == Verdict.REGROUP
        pair.step()

    def test_reading_the_groups_leaks_no_reference(self):
        optimizer = Pair().ours
        group = optimizer.param_groups[0]
        group["lr"] = float("0.25")
        objects = [optimizer.param_groups, group, group["params"], group["lr"], *group["params"]]
        before = list(map(sys.getrefcount, objects))
        for _ in range(10):
            optimizer.step()
        assert list(map(sys.getrefcount, objects)) == before


CASES = {
    "AdamW": (hoststep.AdamW, F32),
    "narrow": (partial(hoststep.AdamW, state_dtype=INT8, max_grad_norm=1.0), BF16),
    "undo": (partial(hoststep.AdamW, undo=True), F32),
    "complex": (hoststep.Adam, torch.complex64),
    "Lamb": (hoststep.Lamb, F32),
    "NAdam": (hoststep.NAdam, F32),
    "Adafactor": (hoststep.Adafactor, F32),
    "DeepSpeedCPUAdam": (deepspeed.DeepSpeedCPUAdam, BF16),
    "FusedLamb": (deepspeed.FusedLamb, F32),
}


def trained(case, steps=4):
    kind, dtype = CASES[case]
    weights = make_weights(dtype, [(4, 5), (300, 220), (7,), ()])
    weights.append(weights[0].detach()[1:3].requires_grad_())
    optimizer = kind([{"params": weights[:2]}, {"params": weights[2:]}], lr=0.01)
    for step in range(steps):
        give_gradients(weights, step, absent=[(2,), (), (4,), (4, 1)][step])
        optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.step()
    return optimizer


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def _memory_of(tensors):
    return [StorageWeakRef(t.untyped_storage()) for t in tensors if torch.is_tensor(t)]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize("case", CASES)
def test_what_is_dropped_is_freed_at_once(case, steps):
    trained(case, 1)  # torch's first optimizer is held by the frames of an import.
    optimizer = trained(case, steps)
    first, second = optimizer.param_groups[0]["params"]
    memory = _memory_of([first.grad, second.grad])
    optimizer.zero_grad()
    assert all(ref.expired() for ref in memory)
    memory = _memory_of(optimizer.state.pop(first).values())
    assert all(ref.expired() for ref in memory)
    memory, alive = (
        _memory_of([first, second, *optimizer.state[second].values()]),
        weakref.ref(optimizer),
    )
    del optimizer, first, second
    assert alive() is None
    assert all(ref.expired() for ref in memory)


def _by_ops():
    tensors = [[w.detach().abs() for w in make_weights(shapes=[(n,)] * 4)] for n in (1000, 9)]
    cpu_adam.create_adam(0)
    cpu_lion.create_lion(0)
    cpu_adagrad.create_adagrad(0)
    try:
        for step in 1, 2:
            for p, g, m, v in tensors:
                cpu_adam.adam_update(0, step, 0.1, 0.9, 0.99, 1e-8, 0.1, True, p, g, m, v)
                cpu_lion.lion_update(0, step, 0.1, 0.9, 0.99, 0.1, p, g, m)
                cpu_adagrad.adagrad_update(0, step, 0.1, 1e-8, 0.1, p, g, v)
            p, g, m, v = map(list, zip(*tensors, strict=True))
            clear = torch.zeros(1, dtype=torch.int32)
            fused_adam.multi_tensor_adam(
                1, clear, [g, p, m, v], 0.1, 0.9, 0.99, 1e-8, step, 1, 1, 0
            )
    finally:
        cpu_adam.destroy_adam(0)
        cpu_lion.destroy_lion(0)
        cpu_adagrad.destroy_adagrad(0)
    return [tensor for own in tensors for tensor in own]


@pytest.mark.parametrize("case", [*CASES, "ops"])
def test_the_plain_probe_gives_the_same_bits(case, without_native_probe, monkeypatch):
    run = _by_ops if case == "ops" else lambda: everything_in(trained(case))
    calls, probe = [], plain.probe
    monkeypatch.setattr(plain, "probe", lambda *arguments: calls.append(1) or probe(*arguments))
    expected = run()
    assert not calls
    without_native_probe()
    assert_all_same(run(), expected)
    assert calls
