"""The class that `hoststep.optimizer` makes, what its rule may read, and its authors' mistakes."""

import functools
import gc
import inspect
import math
import random
import re
import weakref
from types import SimpleNamespace

import numpy
import pytest
import torch

import hoststep
from hoststep import State
from tests.optim.catalogue import assert_near, over, refused, weight
from tests.rules.catalogue import Tiger


def path(optimizer, steps):
    """What each step subtracts from the first weight."""
    param, moves = optimizer.param_groups[0]["params"][0], []
    for _ in range(steps):
        before = param.flatten()[0].item()
        optimizer.step()
        moves.append(round(before - param.flatten()[0].item(), 4))
    return moves


class TestTheClass:
    def test_it_has_the_functions_name_docstring_and_options(self):
        assert (Tiger.__name__, Tiger.__module__) == ("Tiger", "tests.rules.catalogue")
        assert Tiger.__doc__ == "A user's rule that is one kernel."
        own = list(inspect.signature(Tiger).parameters)
        assert own[:4] == ["params", "lr", "beta", "weight_decay"]
        assert set(own[4:]) == set(inspect.signature(hoststep.Lion).parameters) - {
            *own[:4],
            "betas",
        }

    def test_state_is_stored_under_the_declared_names_and_shapes(self):
        extents = "element", "row", "column", "tensor"

        @hoststep.optimizer(**{per: State(per=per, init="start") for per in extents})
        def Everything(weight, grad, state, *, start=2):
            return weight - state.element * state.row * state.column * state.tensor

        param = weight(torch.zeros(2, 3, 4), 1)
        optimizer = Everything([param])
        assert path(optimizer, 1) == [16]
        assert {key: tuple(value.shape) for key, value in optimizer.state[param].items()} == {
            "step": (),
            "element": (2, 3, 4),
            "row": (2, 3, 1),
            "column": (2, 1, 4),
            "tensor": (),
        }

    def test_an_option_without_a_default_and_one_that_is_unknown(self):
        @hoststep.optimizer()
        def Plain(weight, grad, state, *, lr):
            return weight - lr * grad

        assert path(Plain([weight([1.0], 1)], lr=0.5), 1) == [0.5]
        with pytest.raises(TypeError, match=r"Plain.*missing.*lr"):
            Plain([weight([1.0])])
        with pytest.raises(TypeError, match=r"Plain.*momentum"):
            Plain([weight([1.0])], lr=0.1, momentum=0.9)

    def test_a_rule_may_refuse_options_and_steps(self):
        @hoststep.optimizer()
        def Picky(weight, grad, state, *, lr=0.1):
            if lr > 1:
                raise ValueError(f"lr={lr:.2f} is too large")
            assert state.step < 3, "worn out"
            return weight - lr * grad

        with pytest.raises(ValueError, match="too large"):
            Picky([weight([1.0], 1)], lr=2).step()
        param = weight([1.0], 1)
        optimizer = Picky([param])
        assert path(optimizer, 2) == [0.1, 0.1]
        with refused(optimizer, "worn out", AssertionError):
            optimizer.step()
        alive = weakref.ref(param)
        del param, optimizer
        gc.collect()
        assert alive() is None

    def test_a_sparse_gradient_is_refused_by_name(self):
        param = weight([1.0])
        param.grad = torch.ones(1).to_sparse()
        with refused(optimizer := Tiger([param]), "Tiger does not support.*sparse"):
            optimizer.step()


class Settings:
    rate = 1.0

    def __call__(self):
        return self.rate

    def read(self):
        return self.rate


RATE = 1.0


class TestNothingIsFrozen:
    def test_options_of_every_kind(self):
        @hoststep.optimizer()
        def Moody(weight, grad, state, *, lr=1, mode="up", limit=None, pair=(1, 1), flip=False):
            size = lr * pair[1] if limit in (None, "none") else min(lr, limit)
            return weight - (-size if flip != (mode == "down") else size) * grad

        optimizer = Moody([weight([0.0], 1)])
        changes = [{}, {"lr": 2}, {"pair": [1, 3]}, {"mode": "down"}, {"limit": 1}, {"flip": True}]
        moves = []
        for change in [*changes, {"limit": torch.tensor(0.5)}]:
            optimizer.param_groups[0].update(change)
            moves += path(optimizer, 1)
        optimizer.param_groups[0]["limit"].fill_(0.25)
        assert moves + path(optimizer, 1) == [1, 2, 6, -6, -1, 1, 0.5, 0.25]

    def test_branches_on_the_step_and_on_a_number_in_the_state(self):
        @hoststep.optimizer(total=State(per="tensor"))
        def Phases(weight, grad, state):
            state.total += state.step
            if state.total > 9:
                return weight - state.total * grad
            return weight - grad if state.step in (1, 3) else weight

        assert path(Phases([weight([0.0], 1)]), 5) == [1, 0, 1, 10, 15]

    @over("way", "global", "attribute", "method", "call", "partial", "dict", "tensor", "array")
    def test_a_value_from_outside(self, way, monkeypatch):
        settings, table, tensor, array = Settings(), {"a": [1.0]}, torch.ones(()), numpy.ones(2)
        read = {
            "global": lambda: RATE,
            "attribute": lambda: settings.rate,
            "method": settings.read,
            "call": settings,
            "partial": functools.partial(lambda found: found.rate, settings),
            "dict": lambda: table["a"][0],
            "tensor": lambda: tensor,
            "array": lambda: array[1],
        }[way]

        @hoststep.optimizer()
        def Reading(weight, grad, state):
            return weight - read() * grad

        @hoststep.optimizer()
        def Given(weight, grad, state, *, schedule):
            return weight - schedule() * grad

        optimizers = Reading([weight([0.0], 1)]), Given([weight([0.0], 1)], schedule=read)
        assert [path(optimizer, 2) for optimizer in optimizers] == [[1, 1]] * 2
        monkeypatch.setitem(globals(), "RATE", 3.0)
        settings.rate = table["a"][0] = array[1] = tensor.fill_(3.0).item()
        for optimizer in optimizers:
            with pytest.warns(RuntimeWarning, match="make that value an option"):
                assert path(optimizer, 2) == [3, 3]

    @pytest.mark.filterwarnings("error")
    def test_values_that_only_share_a_name_or_a_dict_with_its_own(self, monkeypatch):
        config = {"rate": 2.0}

        @hoststep.optimizer()
        def Counting(weight, grad, state):
            return weight - config["rate"] * state.step * grad

        optimizer = Counting([weight([0.0], 1)])
        for step in range(1, 4):
            monkeypatch.setitem(globals(), "step", step)
            config["step"] = step
            assert path(optimizer, 1) == [2 * step]


class TestTorchCall:
    def test_it_runs_only_in_the_branch_that_is_taken(self):
        seen = []

        @hoststep.torch_call
        def costly(values, step, label):
            seen.append((step, label))
            return 10 * values

        @hoststep.optimizer(kept=State())
        def Sometimes(weight, grad, state, *, every=3):
            if state.step % every == 1:
                state.kept = costly(grad * state.step, state.step, "x")
            return weight - state.kept

        assert path(Sometimes([weight([0.0], 1)]), 5) == [10, 10, 10, 40, 40]
        assert seen == [(1, "x"), (4, "x")]

    @pytest.mark.parametrize(
        ("function", "advice"),
        [
            (torch.sum, "weight's shape"),
            (torch.Tensor.tolist, "weight's shape"),
            (torch.Tensor.neg_, r"x\.clone\(\)"),
        ],
    )
    def test_a_call_that_breaks_its_terms_changes_nothing(self, function, advice):
        stage = hoststep.torch_call(function)

        @hoststep.optimizer(kept=State())
        def Broken(weight, grad, state):
            state.kept += grad
            return weight - stage(state.kept)

        with refused(optimizer := Broken([weight([1.0, 2.0], 1)]), advice):
            optimizer.step()


def test_sign_keeps_a_nan_and_nan_to_num_drops_it():
    @hoststep.optimizer()
    def Signs(weight, grad, state, *, clean=False):
        return torch.nan_to_num(grad, posinf=5.0) if clean else grad.sign()

    param = weight(torch.ones(3), [math.nan, math.inf, -math.inf])
    Signs([param]).step()
    assert param[0].isnan() and param[1:].tolist() == [1, -1]
    Signs([param], clean=True).step()
    assert_near(param, [0, 5, torch.finfo().min])


REAL = torch.ones(2, 3)
MISTAKES = [
    (lambda w, g, s, lr: w if g.norm() > 1 else g, r"torch\.where\(condition, a, b\)"),
    (lambda w, g, s, lr: w * ((g > 0) and (w > 0)), r"with & and \|.*"),
    (lambda w, g, s, lr: w * (1 if g.norm().item() > 1 else 2), r"torch\.where"),
    (lambda w, g, s, lr: torch.sin(g), "sin of a tensor.*hoststep.torch_call"),
    (lambda w, g, s, lr: torch.lgamma(g), "torch.lgamma is not.*hoststep.torch_call"),
    (lambda w, g, s, lr: g.view(-1), "Tensor.view is not.*hoststep.torch_call"),
    (lambda w, g, s, lr: torch.randn_like(s.row), "the weight's shape, or one with no dimensions"),
    (lambda w, g, s, lr: numpy.cbrt(lr) * g, "numpy.cbrt is not"),
    (lambda w, g, s, lr: g @ w, r"write row \* column"),
    (lambda w, g, s, lr: g[g > 0], r"torch\.where\(mask, a, b\)"),
    (lambda w, g, s, lr: g.round(decimals=1), "only to whole numbers"),
    (lambda w, g, s, lr: w - g.sum(-1), "write keepdim=True"),
    (lambda w, g, s, lr: w - g.sum(2, True), r"if weight\.dim\(\) > 1"),
    (lambda w, g, s, lr: w - g.sum(lr, True), "write a literal"),
    (lambda w, g, s, lr: w - g.max(dim=1), "write amax"),
    (lambda w, g, s, lr: w / g.norm(3), "order of 1, 2 or math.inf"),
    (lambda w, g, s, lr: w / torch.linalg.norm(g, 2), "write torch.linalg.vector_norm"),
    (lambda w, g, s, lr: g.to(torch.bfloat16), r"write \.to\(weight\.dtype\)"),
    (lambda w, g, s, lr: torch.where(g, w, 0.0), "write a comparison"),
    (lambda w, g, s, lr: w - REAL, "declare the tensor as a hoststep.State"),
    (lambda w, g, s, lr: REAL * w, "declare the tensor as a hoststep.State"),
    (lambda w, g, s, lr: REAL.add_(g), "declare the tensor as a hoststep.State"),
    (lambda w, g, s, lr: w - s.exp_avg, r"optimizer\(exp_avg=hoststep\.State\(\)\)"),
    (lambda w, g, s, lr: w - s["row"], r"write state\.row"),
    (lambda w, g, s, lr: setattr(s, "step", 1), "leave this line out"),
    (lambda w, g, s, lr: setattr(s, "row", g), "reduce it first"),
    (lambda w, g, s, lr: s.row.add_(g), "reduce it first"),
    (lambda w, g, s, lr: w * len(range(s.step)), r"give range\(\) a literal"),
    (lambda w, g, s, lr: w * (s.step in {1, 2}), "if state.step <= 2"),
    (lambda w, g, s, lr: w * (0.1, 0.2)[2 * w.dim()], "IndexError"),
    (lambda w, g, s, lr: w.lerp(g), "missing.*weight"),
    (lambda w, g, s, lr: None, "return new_weight"),
    (lambda w, g, s, lr: g.norm(), "return new_weight"),
    (lambda w, g, s, lr: w * random.random(), "make what changes an option"),
    (lambda w, g, s, lr: hoststep.torch_call(lambda x: x)(g), "define a torch_call outside"),
    (lambda w, g, s, lr: w * sum(1 if lr > n else 0 for n in range(999)), "write torch.where"),
]


def place_of(function, lines_down=0):
    return re.escape(f'File "{__file__}", line {function.__code__.co_firstlineno + lines_down}')


@pytest.mark.parametrize(("function", "advice"), MISTAKES)
def test_a_mistake_is_found_at_construction_with_its_line_and_advice(function, advice):
    kind = hoststep.optimizer(row=State(per="row"))(function)
    with pytest.raises(TypeError, match=rf"{advice}.*\n  {place_of(function)}\b"):
        kind([weight(REAL)], lr=0.1)


def test_a_mistake_in_a_helper_and_in_a_branch_for_later_is_found_at_once():
    def helper(values):
        doubled = 2 * values
        return doubled.erfinv()

    @hoststep.optimizer()
    def Later(weight, grad, state):
        return weight - (helper(grad) if state.step > 1000 else grad)

    with pytest.raises(TypeError, match=rf"Later: .*\n  {place_of(helper, 2)}\n.*erfinv\(\)$"):
        Later([weight([1.0])])


@pytest.mark.parametrize(
    ("states", "function", "advice"),
    [
        ({}, lambda w, g: w, r"\(weight, grad, state, \*, lr=1e-3\)"),
        ({}, lambda w, g, s, **options: w, "each option by name"),
        ({}, lambda w, g, s, max_grad_norm=1: w, "has max_grad_norm already"),
        ({"m": 0.0}, lambda w, g, s: w, r"write m=hoststep\.State\(\)"),
        ({"step": State()}, lambda w, g, s: w, "give this state another"),
        ({"m_codes": State()}, lambda w, g, s: w, "give this state another"),
        ({"m": State(init="lr")}, lambda w, g, s: w, "does not take"),
    ],
)
def test_a_mistake_in_the_declaration(states, function, advice):
    with pytest.raises(TypeError, match=rf"{advice}.*\n  {place_of(function)}\b"):
        hoststep.optimizer(**states)(function)


def test_other_misuses():
    with pytest.raises(TypeError, match=r"write @hoststep\.optimizer\(\)"):
        hoststep.optimizer(Tiger.rule)
    with pytest.raises(TypeError, match="write it with def"):
        hoststep.optimizer()(SimpleNamespace)
    with pytest.raises(ValueError, match="one of 'element'"):
        State(per="rows")
    with pytest.raises(ValueError, match="cannot start at -1"):
        State(nonnegative=True, init=-1)


@over("name", "grad_factor", "clip_factor", "step", "seed_low")
def test_an_option_can_have_a_name_that_a_step_uses_for_itself(name):
    source = {}
    exec(f"def Named(weight, grad, state, *, {name}=0.25): return weight - {name} * grad", source)
    param = weight([0.0, 0.0], [6.0, 8.0])
    optimizer = hoststep.optimizer()(source["Named"])([param], max_grad_norm=2.5)
    optimizer.step(loss_scale=2.0)
    assert_near(param, [-0.375, -0.5])


def test_a_mask_can_wait_for_a_norm():
    @hoststep.optimizer(mean=State())
    def Masked(weight, grad, state):
        state.mean = state.mean + grad
        return weight - torch.where(state.mean > 0, grad / grad.norm(), 0.0)

    param = weight([0.0, 0.0], [3.0, -4.0])
    Masked([param]).step()
    assert_near(param, [-0.6, 0])


SOURCES = {
    "to": lambda x, cell: x.to(x.dtype),
    "to, copying": lambda x, cell: x.to(x.dtype, copy=True),
    "to, copying by position": lambda x, cell: x.to(x.dtype, False, True),
    "to, not blocking": lambda x, cell: x.to(x.dtype, True),
    "plus": lambda x, cell: +x,
    "clone": lambda x, cell: x.clone(),
    "as_tensor": lambda x, cell: torch.as_tensor(x),
    "norm": lambda x, cell: x.norm(),
    "item": lambda x, cell: x.norm().item(),
    "float": lambda x, cell: float(x.norm()),
    "from an item": lambda x, cell: (x.norm().item() + 1) ** 2,
    "an item as a tensor": lambda x, cell: torch.tensor(x.norm().item()),
    "from a cell": lambda x, cell: cell + 1,
    "a cell's root": lambda x, cell: math.sqrt(cell),
    "a cell's whole part": lambda x, cell: int(cell),
    "a cell's item": lambda x, cell: cell.item(),
}


@over("source", *SOURCES)
def test_writing_in_place_reaches_the_names_that_it_does_in_torch(source):
    make = SOURCES[source]

    @hoststep.optimizer(cell=State(per="tensor", init=7.0))
    def Doubling(weight, grad, state):
        original = grad.clone()
        made = alias = make(original, state.cell)
        alias *= 2
        return original + 10 * made + 100 * alias + 1000 * state.cell

    param = weight([0.0, 0.0], [3.0, 4.0])
    expected = Doubling.rule(param, param.grad, SimpleNamespace(cell=torch.tensor(7.0)))
    Doubling([param]).step()
    assert_near(param, expected)
