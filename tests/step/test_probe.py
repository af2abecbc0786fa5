"""The native probe against the plain one, and both against what a change must mean."""

import ctypes
import sys
from array import array
from functools import partial
from itertools import permutations, product
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch import Tensor

from hoststep._probe import native
from hoststep._probe.records import Role, Verdict
from hoststep._probe.slot import Slot
from hoststep._probe.table import Table
from hoststep._probe.watches import Form, Watch
from hoststep.deepspeed import _updates, cpu_adam
from tests.placement.strategies import distinct_strides, offsets
from tests.step.slots import idle_row

ROLES = {
    "weight": Role.WRITTEN,
    "grad": Role.READ,
    "moment": Role.WRITTEN,
    "step": Role.COUNTED,
    "layout": Role.READ,
}
STATE_KEYS = list(ROLES)[2:]
PLACES = dict(zip(ROLES, (1, 0, 4, 2, 3), strict=True))
SLOTS = 3
SAME_SIZE = {
    torch.float32: torch.int32,
    torch.bfloat16: torch.float16,
    torch.complex64: torch.float64,
    torch.int64: torch.float64,
}


class Weight(Tensor):
    """torch would refuse most of the gradients that these tests set."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    grad = None


class Subclass(Weight):
    pass


class Wrapper(Weight):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("a probe has run an operation on a wrapper")


class Found(NamedTuple):
    verdict: int
    active: list
    differing: list
    addresses: dict
    """Of each slot that fits: its row's, and its norm row's."""
    written: list
    """The ids of the tensors whose versions will change."""


class Model:
    """Weights with gradients and state, and a table on them for each way to probe."""

    def __init__(self, shape=(2, 3), strides=(3, 1), dtype=torch.float32, special=()):
        self.weights, self.states, self._replaced, self._special = [], {}, [], special
        for _ in range(SLOTS):
            weight, grad, moment = (torch.empty_strided(shape, strides, dtype=dtype) for _ in "wgm")
            weight.__class__, weight.grad = Weight, grad
            self.weights.append(weight)
            layout = torch.tensor([[1, 0], [1, 1]])
            self.states[weight] = {"moment": moment, "step": torch.ones(()), "layout": layout}
        self._table = self._make_table()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(native, "find", lambda: "none")
            self._plain_table = self._make_table()

    def _make_table(self):
        slots = [Slot("", weight) for weight in self.weights]
        for index, slot in enumerate(slots):
            watches = [
                Watch(
                    key,
                    PLACES[key],
                    role,
                    Form.of(self[index, key]),
                    (1, 0, 1, 1) * (key == "layout"),
                )
                for key, role in ROLES.items()
            ]
            slot.norm_row = idle_row(1)
            links = [(PLACES["grad"], slot.norm_row, 0)]
            slot.fill(watches, idle_row(len(ROLES)), links, len(STATE_KEYS), index in self._special)
        return Table(slots)

    def __getitem__(self, where):
        weight, key = self.weights[where[0]], where[1]
        return {"weight": weight, "grad": weight.grad, **self.states[weight]}[key]

    def __setitem__(self, where, new):
        weight, key, old = self.weights[where[0]], where[1], self[where]
        self._replaced += old, new
        if key == "grad":
            weight.grad = new
        elif key != "weight":
            self.states[weight][key] = new
        elif new is not old:
            torch._C._swap_tensor_impl(weight, new)

    def slots(self, index):
        return self._table.slots[index], self._plain_table.slots[index]

    def given(self):
        return [tuple(self[index, key] for key in ROLES) for index in range(SLOTS)]

    def _probe(self, table, probe, states, given):
        for row in (row for slot in table.slots for row in (slot.row, slot.norm_row)):
            row.addresses[:] = array("Q", [1] * len(row.addresses))
        held, written = [], []
        verdict = probe(None, states, given, held, written)
        addresses = {
            index: (slot.row.addresses.tolist(), slot.norm_row.addresses[0])
            for index, slot in enumerate(table.slots)
            if index in table.active() and index not in table.differing()
        }
        kept = set(map(id, held + written))
        assert all(id(self[where]) in kept for where in product(addresses, ROLES))
        ids = [] if verdict & Verdict.DIFFERS else list(map(id, written))
        return Found(verdict, table.active(), table.differing(), addresses, ids)

    def probe_natively(self, states, given=None):
        assert self._table._native, native.find()
        return self._probe(self._table, self._table.probe, states, given)

    def probe(self, states, given=None, only_keys_tell=False):
        """What every probe finds. Without the native one, dispatch keys are not looked at."""
        found = self.probe_natively(states, given)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self._table, "_native", None)
            assert self._probe(self._table, self._table.probe, states, given) == found
        if not only_keys_tell:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(native, "find", lambda: "none")
                table = self._plain_table
                assert self._probe(table, table.probe, states, given) == found
        return found

    def expected(self, verdict=0, differing=(), absent=()):
        active = [index for index in range(SLOTS) if index not in absent]
        addresses = {}
        for index in (index for index in active if index not in differing):
            of = {
                key: self[index, key].data_ptr() * bool(self[index, key].numel()) for key in ROLES
            }
            addresses[index] = [of[key] for key in sorted(ROLES, key=PLACES.get)], of["grad"]
        if differing:
            return Found(Verdict.DIFFERS, active, list(differing), addresses, [])
        written = [id(self[where]) for where in product(active, ("weight", "moment"))]
        return Found(verdict, active, [], addresses, written)


def _extent(tensor):
    return (max(offsets(tensor.shape, tensor.stride()), default=-1) + 1) * tensor.itemsize


def _moved(tensor, offset=0, spare=0):
    memory = torch.ones(offset + _extent(tensor) // tensor.itemsize + spare, dtype=tensor.dtype)
    return memory.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor).detach()


def _shortened(tensor, size=None):
    assume(tensor.numel())
    storage = tensor.untyped_storage()
    storage.resize_(storage.nbytes() - 1 if size is None else size)
    return tensor


def _in_place_of(tensor, address, size):
    memory = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    if not hasattr(memory.untyped_storage(), "_swap_data_ptr_"):
        pytest.skip("this torch cannot put a storage at a chosen address")
    new = _shortened(_moved(tensor), 0)
    new.untyped_storage()._swap_data_ptr_(memory.untyped_storage())
    assert new.data_ptr() == address
    return new


def _at_the_same_address(tensor, missing):
    assume(tensor.numel())
    return _in_place_of(tensor, tensor.data_ptr(), _extent(tensor) - missing)


def _without_memory(tensor, offset):
    assume(tensor.numel())
    size = _extent(tensor) + offset * tensor.itemsize
    storage = torch._C._construct_storage_from_data_pointer(0, tensor.device, size)
    return tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())


def _with_last(field, amount, tensor):
    assume(tensor.dim() and tensor.shape[-1] + amount >= 0)
    form = {"size": list(tensor.shape), "stride": list(tensor.stride())}
    form[field][-1] += amount
    return _moved(tensor, spare=1000).as_strided(**form)


def _with_class(kind, tensor):
    tensor.__class__ = kind
    return tensor


def _lazily(setter, tensor):
    assume(setter is torch._C._set_neg or tensor.is_complex())
    setter(tensor, True)
    return tensor


def _for_inference(tensor):
    with torch.inference_mode():
        return _moved(tensor)


def _form(tensor):
    return {"size": tensor.shape, "dtype": tensor.dtype}


HARMLESS = {
    "nothing": lambda t: t,
    "moved": _moved,
    "at an offset": partial(_moved, offset=3),
    "in a larger storage": partial(_moved, spare=3),
    "in another storage at the same address": partial(_at_the_same_address, missing=0),
    "in shared memory": Tensor.share_memory_,
}
DIFFERENT = {
    "another dtype": lambda t: t.to(torch.int8),
    "another dtype of its size": lambda t: t.view(SAME_SIZE[t.dtype]).detach(),
    "longer": partial(_with_last, "size", 1),
    "shorter": partial(_with_last, "size", -1),
    "other strides": partial(_with_last, "stride", 1),
    "another dimension": lambda t: t.unsqueeze(-1).detach(),
    "a dimension fewer": lambda t: assume(t.dim() and t.numel()) and t.select(-1, 0).detach(),
    "a subclass": partial(_with_class, Subclass),
    "negated": partial(_lazily, torch._C._set_neg),
    "conjugated": partial(_lazily, torch._C._set_conj),
    "a ZeroTensor": lambda t: torch._efficientzerotensor(**_form(t)),
    "sparse": lambda t: torch.zeros(**_form(t)).to_sparse(),
    "compressed": lambda t: assume(t.dim() == 2) and torch.zeros(**_form(t)).to_sparse_csr(),
    "nested": lambda t: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "meta": lambda t: torch.empty_strided(**_form(t), stride=t.stride(), device="meta"),
    "for inference": _for_inference,
    "freed": partial(_shortened, size=0),
    "freed, at an offset": lambda t: _shortened(_moved(t, offset=3), 0),
    "a size and no memory": partial(_without_memory, offset=0),
    "a size and no memory, at an offset": partial(_without_memory, offset=3),
    "a byte short": _shortened,
    "a byte short, at an offset": lambda t: _shortened(_moved(t, offset=3)),
    "shrunk at the same address": partial(_at_the_same_address, missing=1),
}
NO_PLAIN_TENSOR = {
    "a wrapper": lambda t: Tensor._make_wrapper_subclass(
        Wrapper, t.shape, t.stride(), dtype=t.dtype
    ),
    "a number": lambda _: 1.0,
    "a list": lambda t: t.tolist(),
    "a bare object": lambda _: object(),
}
CHANGES = HARMLESS | DIFFERENT | NO_PLAIN_TENSOR


@st.composite
def models(draw):
    shape = tuple(draw(st.lists(st.sampled_from([3, 2, 4, 1, 0]), max_size=3)))
    dtype = draw(st.sampled_from([torch.complex64, torch.float32, torch.bfloat16]))
    return Model(shape, draw(distinct_strides(shape)), dtype)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(models(), st.integers(0, SLOTS - 1), st.sampled_from(list(ROLES)))
def test_one_change_to_one_tensor(change, model, index, key):
    assume(key != "weight" or change not in NO_PLAIN_TENSOR)
    assert model.probe_natively(model.states) == model.expected()
    model[index, key] = CHANGES[change](model[index, key])
    expected = model.expected(differing=[] if change in HARMLESS else [index])
    only_keys_tell = change == "for inference"
    assert model.probe(model.states, only_keys_tell=only_keys_tell) == expected
    assert model.probe(None, model.given(), only_keys_tell) == expected


def _op_after(change, place):
    """What comes of an op that has just run on sound tensors: its error, and what it wrote."""
    tensors = [torch.full((2, 3), 0.5 + number) for number in range(4)]
    update = partial(cpu_adam.adam_update, 0, 1, 0.1, 0.9, 0.99, 1e-8, 0.1, True)
    for _ in range(2):
        update(*tensors)
    others, changed = [t for t in tensors if t is not tensors[place]], list(tensors)
    changed[place] = CHANGES[change](tensors[place])
    try:
        update(*changed)
    except (TypeError, ValueError) as error:
        return str(error), [(t.tolist(), t._version) for t in others]
    return changed[place].clone().tolist(), [(t.tolist(), t._version) for t in others]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("change", [change for change in CHANGES if change != "conjugated"])
@settings(max_examples=4, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 3))
def test_an_op_that_is_one_native_call_sees_the_same_changes(change, place):
    with pytest.MonkeyPatch.context() as patch:
        cpu_adam.create_adam(0)
        try:
            found = _op_after(change, place)
            patch.setattr(native, "find", lambda: "none")
            patch.setattr(_updates, "_kept", _updates._Kept())
            assert found == _op_after(change, place)
        finally:
            cpu_adam.destroy_adam(0)


STATE_CHANGES = {
    "a key missing": lambda states, weight: states[weight].pop("moment"),
    "a key added": lambda states, weight: states[weight].update(other=torch.ones(2, 3)),
    "a key renamed": lambda states, w: states[w].update(other=states[w].pop("step")),
    "None for a tensor": lambda states, weight: states[weight].update(moment=None),
    "emptied": lambda states, weight: states[weight].clear(),
    "absent": lambda states, weight: states.pop(weight),
    "no dict": lambda states, weight: states.update({weight: [1, 2, 3]}),
    "another first value": lambda states, weight: states[weight]["layout"][0, 0].zero_(),
    "another last value": lambda states, weight: states[weight]["layout"][1, 1].zero_(),
}


@pytest.mark.parametrize("index", range(SLOTS))
@pytest.mark.parametrize("change", STATE_CHANGES)
def test_one_change_to_a_state_dict(change, index):
    model = Model()
    STATE_CHANGES[change](model.states, model.weights[index])
    assert model.probe(model.states) == model.expected(differing=[index])


def test_a_state_dict_may_be_a_copy_with_equal_keys_in_another_order():
    model = Model()
    for weight, state in model.states.items():
        model.states[weight] = {key.upper().lower(): state[key] for key in reversed(state)}
    assert model.probe(model.states) == model.expected()


def test_every_tensor_in_the_memory_of_every_other():
    places = list(product(range(SLOTS - 1), ROLES))
    for one, other in permutations(places, 2):
        model = Model((2,), (1,))
        model[other] = _moved(model[other], spare=8)
        borrowed = model[one].new_empty(0).set_(model[other].untyped_storage(), 0, model[one].shape)
        if one[1] == "layout":
            borrowed.copy_(model[one])
        model[one] = borrowed
        only_read = ROLES[one[1]] == ROLES[other[1]] == Role.READ
        assert model.probe(model.states) == model.expected(0 if only_read else Verdict.TANGLED)


@given(*[st.sets(st.integers(0, SLOTS - 1))] * 3)
def test_slots_that_are_absent_special_or_forgotten(absent, special, forgotten):
    model = Model(special=special)
    given = [None if index in absent else own for index, own in enumerate(model.given())]
    for slot in (slot for index in forgotten for slot in model.slots(index)):
        slot.forget()
    verdict = Verdict.SPECIAL if special - absent else 0
    expected = model.expected(verdict, sorted(forgotten - absent), absent)
    assert model.probe(None, given) == expected
    for index in absent:
        model[index, "grad"] = None
        _shortened(model[index, "moment"], 0)  # What sits out is not looked at.
    assert model.probe(model.states) == expected
    assert model.probe(model.states, [given[0], None, None]) == expected


@pytest.mark.parametrize("length", [0, len(ROLES) - 1, len(ROLES) + 1])
def test_another_number_of_given_tensors(length):
    model = Model()
    given = model.given()
    given[1] = (given[1] * 2)[:length]
    assert model.probe(None, given) == model.expected(differing=[1])


def test_an_error_in_reading_a_gradient_is_raised():
    class Broken(Weight):
        grad = property(lambda _: 1 / 0)

    model = Model()
    model.weights[1].__class__ = Broken
    with pytest.raises(ZeroDivisionError):
        model.probe_natively(model.states)


def test_the_native_probe_leaks_no_reference_and_drops_none():
    model, calls = Model(), 1000
    tensors, table = model.given(), model._table
    objects = [*sum(tensors, ()), *tensors, *model.states.values(), model.states, *ROLES, None]
    model[0, "grad"] = None
    model.states[model.weights[1]]["other"] = 0
    before = list(map(sys.getrefcount, objects))
    for _ in range(calls):
        assert table.probe(None, model.states, None, [], []) == Verdict.DIFFERS
        assert table.probe(None, None, tensors, [], []) == 0
    after = list(map(sys.getrefcount, objects))
    assert after[:-1] == before[:-1]
    assert after[-1] == pytest.approx(before[-1], abs=calls // 2)  # All of Python holds None.


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (native, "_MOST_HANDLE_WORDS", 1, "dispatch keys"),
        (native, "_LIBRARIES", {sys.platform: "libabsent.so"}, "libabsent.so"),
        (native.objects, "TORCH_FUNCTIONS", ["aoti_torch_absent"], "aoti_torch_absent"),
        (Tensor, "__hash__", lambda _: 1, "hash"),
    ],
)
def test_a_torch_that_it_cannot_read_gives_a_reason(owner, name, value, reason, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        found = native.find.__wrapped__()
    assert reason in found
