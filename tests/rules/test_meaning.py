"""A rule computes what its function does on plain tensors, or raises."""

import copy
import enum
import functools
import math
import numbers
from types import SimpleNamespace

import numpy
import pytest
import torch

import hoststep
from hoststep import State
from tests.optim.catalogue import assert_near, over, through_a_file, weight
from tests.rules.catalogue import Eager
from tests.rules.test_decorator import path

STATES = {"a": State(init=1.0), "b": State(init=2.0), "cell": State(per="tensor", init=3.0)}


def helper(x):
    return x * max(2, 1)


class Asking:
    def is_tensor(self, x):
        return isinstance(x, torch.Tensor) and type(x) is torch.Tensor


def made(body, states=STATES):
    scope = {"torch": torch, "math": math, "numbers": numbers, "copy": copy, "helper": helper}
    scope |= {"kept": SimpleNamespace(f=helper, root=math.sqrt, asking=Asking(), kind=float)}
    scope |= {"same": hoststep.torch_call(lambda x, *_: x.clone())}
    scope |= {"itself": hoststep.torch_call(lambda x, *_: x)}
    scope |= {"twice": hoststep.torch_call(lambda x: (x + 1,) * 2, results=2)}
    scope |= {"narrow": hoststep.torch_call(torch.Tensor.bfloat16)}
    scope |= {"bytes_of": hoststep.torch_call(lambda x: torch.ones(x.shape) * x.itemsize)}
    scope |= {"numpy": numpy, "by_type": functools.singledispatch(helper)}
    lines = body.replace("\n", "\n    ")
    options = "lr=0.5, n=3, f=helper, root=math.sqrt, pair=(1, 2.0), no=None"
    exec(f"def Rule(w, g, s, *, {options}):\n    {lines}", scope)
    return hoststep.optimizer(**states)(scope["Rule"])


SAME = [
    # What things are.
    "return g * isinstance(n, (int, float)) + 2 * isinstance(lr, numbers.Real)",
    "return g * isinstance(lr, torch.Tensor) + 2 * isinstance(pair, tuple | list)",
    "return g * isinstance(s.cell, torch.Tensor) + 2 * torch.is_tensor(s.cell)",
    "return g * isinstance(g.sum().item(), torch.Tensor) + 2 * torch.is_tensor(s.cell.item())",
    "return g * isinstance(lr > 0, bool) + 2 * isinstance(lr, bool) + 4 * isinstance(int, type)",
    "return g * (type(g) is torch.Tensor) + 2 * (type(2) is int) + 4 * (type(2.0) == float)",
    "return g * kept.asking.is_tensor(g) + 2 * kept.asking.is_tensor(lr)",
    "return g * hasattr(lr, 'item') + 2 * hasattr(g, 'item') + 4 * hasattr(g, 'of_mine')",
    "return g * (f is helper) + 2 * (kept.f is helper) + 4 * (no is None) + 8 * (lr is None)",
    "return g * (root == math.sqrt) + 2 * {kept.root: 1}[math.sqrt] + 4 * (kept.kind == float)",
    "late = s.step > 1\nreturn g * (late is True) + 2 * (math.isnan(lr) is False)",
    "match s.step > 1:\n    case True: return g\nreturn -g",
    # Whole numbers.
    "return g * numpy.array([1.7]).astype(int)[0] + issubclass(bool, int)",
    "return g * (-s.step // 2) + (-s.step % n) + round(s.step / 2) + int(-lr * s.step)",
    "return g * (s.step / 2) + 2 ** -s.step + ((s.step > 1) + (lr > 0)) + math.trunc(lr * n)",
    "return g * max([lr, s.step - 1, 0]) + min(x * lr for x in pair) + max(lr, -n, key=abs)",
    "return g + max(1.0, g.sum() * math.nan) + min(g.sum(), s.cell)",
    # Masks.
    "m = g > 0\nreturn 1.0 * (m * (lr > 0) + m) + 2.0 * (m + True)",
    "m = torch.where(w > 0, g > 0, g < 0)\nreturn 1.0 * (m + m) + 2.0 * (m.maximum(w > 0) + m)",
    "m = g > 0\nreturn 1.0 * (m.amax() + m) + 2.0 * (m.min() + m) + 4.0 * (m.to(g.device) + m)",
    # Names for one tensor.
    "m = k = g > 0\nm &= w > 0\nreturn 1.0 * k",
    "m = k = g > 0\nm |= w > 0\nm ^= g > 1\nreturn 1.0 * k",
    "x = y = s.step\nx %= 2\nx += 1\nreturn g * x + y",
    "x = s.cell\ns.cell += 1\ns.cell *= 2\nreturn g * x",
    "s.cell = x = g.norm()\nx *= 2\nreturn g * s.cell",
    "s.cell = x = g.norm()\ns.cell.mul_(2)\nreturn g * x",
    "x = g.sum()\ny = x.expand_as(g)\nx += 1\nreturn y.clone()",
    "x, y = copy.copy(g), copy.deepcopy(g)\ng *= 2\nreturn x + 10 * y",
    "s.a = w\nw -= g\nreturn s.a + s.b",
    "s.a, s.b = s.b, s.a\ns.a += g\nreturn s.b.clone()",
    "s.a = s.b = s.a + g\nreturn s.a * s.b",
    # State that is given a smaller shape.
    "s.a = g.sum()\nreturn g * s.a.numel() + s.a.sum()",
    "old, s.a = s.a, g.mean()\nreturn old * g + (old * g).sum()",
    "s.a = x = g.sum()\nx *= 2\nreturn g * s.a",
    # Calls.
    "x = same(g)\nx *= 2\nreturn x + g",
    "x = itself(g, w)\nx *= 2\nreturn x + w",
    "x = same(g)\nreturn w if x is None else x",
    "x = same(g)\nreturn x / x.numel() + torch.ones_like(x) * x.shape[0]",
    "return bytes_of(narrow(g).float()) + 10 * bytes_of(narrow(g)) + 100 * bytes_of(g > 0)",
    "x = g\nfor turn in range(4):\n    x = same(x + 1) if s.step > turn else x * 2\nreturn x",
]


@over("body", *SAME)
def test_it_gives_what_the_function_does(body):
    kind, param = made(body), weight([1.0, -2.0, 0.5, -1.0], [3.0, 4.0, -5.0, -1.0])
    state = {"a": torch.ones(4), "b": torch.full((4,), 2.0), "cell": torch.tensor(3.0)}
    optimizer, eager = kind([param]), Eager(kind, param, state)
    for _ in range(3):
        optimizer.step()
        assert_near(param, eager.step(param.grad))


REFUSED = [
    ("return g * isinstance(n, int)", "cannot tell an int from a float"),
    ("return g * isinstance(pair[1], numbers.Integral)", "cannot tell an int from a float"),
    ("return g * (type(lr) is float)", "cannot tell an int from a float"),
    ("match n:\n    case int(): return g\nreturn w", "cannot tell an int from a float"),
    ("return g * (kept.root is math.sqrt)", "cannot tell sqrt.*write =="),
    ("return g * (float is kept.kind)", "cannot tell float.*write =="),
    ("match g:\n    case torch.Tensor(): return g\nreturn w", "`case`.*write isinstance"),
    ("return by_type(g)", "singledispatch.*write isinstance"),
    ("return g * ~(lr > 0)", "write `not`"),
    ("try: return g.erfinv()\nexcept Exception: return g", "erfinv is not supported"),
    ("s.a.mul_(2)\ns.b = s.a\nreturn g", r"give one of them a clone\(\)"),
    ("return g if s.q is None else same(w, s.q)", "whether opaque state is None"),
    ("q = s.q\nreturn same(g, q) * (q != None)", "whether opaque state is None"),
    ("return same(g, s.q) * isinstance(s.q, torch.Tensor)", "whether opaque state is None"),
    ("return w if same(g) is None else g", "whether a call's result is None"),
    ("x = same(g)\nif x is not None: s.q = x\nreturn g", "whether a call's result is None"),
    ("return g * (g.__class__ is torch.Tensor)", r"write type\(x\)"),
    ("x, s.a = s.a.sum(), g.mean()\nreturn g * x", "state.a is given a smaller shape"),
    ("x, s.a = (s.a + 1).numel(), g.mean()\nreturn g * x", "state.a is given a smaller shape"),
    ("x = same(g)\nreturn same(x) * x.shape[0]", "cannot ask for that shape"),
    ("return same(g, {1, 2})", "a torch_call takes tensors"),
]


@pytest.mark.parametrize(("body", "advice"), REFUSED)
def test_or_it_raises(body, advice):
    states = STATES | {"q": State(opaque=True)} if "s.q" in body else STATES
    with pytest.raises(TypeError, match=advice):
        made(body, states)([weight([1.0])])


@over(
    "body",
    "x = itself(g)\nx *= 2\nreturn x + g",
    "x = itself(g)\ng *= 2\nreturn x + g",
    "x = itself(itself(s.a))\nx += g\nreturn x",
    "x, y = twice(g)\nx *= 2\nreturn x + y",
    "s.a += g\ns.b = itself(s.a)\nreturn s.b.clone()",
)
def test_a_write_that_a_call_would_make_reach_two_tensors_is_refused(body):
    optimizer = made(body)([param := weight([1.0], [3.0])])
    with pytest.raises(ValueError, match="returned its own argument, or one tensor twice"):
        optimizer.step()
    assert param.item() == 1


@over("other", "0", "s.b")
def test_state_that_comes_into_use_starts_at_its_init(other):
    kind = made(f"return w + {other} * 0 + 10 * (s.step == 1) + (0 if no is None else s.a + 1)")
    optimizer = kind([param := weight([0.0], [1.0])])
    optimizer.step()
    optimizer.param_groups[0]["no"] = "now"
    optimizer.step()
    assert (param.item(), optimizer.state[param]["step"]) == (12, 2)


class Plain(enum.Enum):
    UP, DOWN = (1,), (2,)


class Whole(enum.IntEnum):
    UP, DOWN = 1, 2


class Text(str, enum.Enum):
    UP, DOWN = "up", "down"


class Bits(enum.Flag):
    UP, DOWN = 1, 2


@over("Mode", Plain, Whole, Text, Bits)
class TestEnums:
    def test_an_option_whose_default_is_a_member(self, Mode):
        @hoststep.optimizer()
        def Moody(weight, grad, state, *, mode=Mode.UP):
            return weight - (grad if mode is Mode.UP else -2 * grad if mode is Mode.DOWN else 0)

        optimizer, resumed = Moody([weight([0.0], 1)]), Moody([weight([0.0], 1)])
        assert path(optimizer, 1) == [1]
        optimizer.param_groups[0]["mode"] = Mode.DOWN
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        assert path(optimizer, 1) == path(resumed, 1) == [-2]
        assert path(Moody([weight([0.0], 1)], mode="DOWN"), 1) == [-2]
        with pytest.raises(ValueError, match="one of 'UP', 'DOWN'"):
            Moody([weight([0.0], 1)], mode="sideways")

    def test_any_other_option(self, Mode):
        @hoststep.optimizer()
        def Moody(weight, grad, state, *, mode=None, modes=()):
            return weight - grad * (mode is Mode.UP) - 2 * sum(x is Mode.DOWN for x in modes)

        optimizer = Moody([weight([0.0], 1)], mode=Mode.UP, modes=[Mode.DOWN])
        (resumed := Moody([weight([0.0], 1)])).load_state_dict(optimizer.state_dict())
        assert path(optimizer, 1) == path(resumed, 1) == [3]


def test_two_random_calls_are_two_draws():
    coin = hoststep.torch_call(lambda like: torch.randint_like(like, 2))

    @hoststep.optimizer()
    def Coins(weight, grad, state):
        return weight + coin(grad) * coin(grad)

    Coins([param := weight(torch.zeros(40_000), 1)]).step()
    assert param.mean().item() == pytest.approx(0.25, abs=0.01)


LOOPS = {
    "tensors": "for _ in range(600): g = g * 0.999 + w * 0.001\nreturn g",
    "shared values": "for _ in range(300): g = (g + g) * 0.5 - g * g * 1e-3\nreturn g",
    "numbers": "for _ in range(600): lr = lr * 0.999 + 1e-3 * s.step\nreturn g * lr",
    "two lengths": "for _ in range(600 if s.step > 1 else 550): g = g - g * g * 1e-4\nreturn g",
    "a proof": "for _ in range(600): s.v = lr * s.v + g * g\nreturn s.v.clone()",
    "sums": "for _ in range(250): g = g / g.norm()\nreturn g",
    "calls": "for _ in range(300): g = same(g)\nreturn g",
}


@over(
    "body",
    "x = g.amax()\nfor _ in range(600): x = x * 0.999 + 0.001\nreturn g * x",
    *(pytest.param(body, id=name, marks=pytest.mark.exhaustive) for name, body in LOOPS.items()),
)
def test_a_long_loop(body):
    kind = made(body, {"v": State(nonnegative=True)})
    param = weight([1.0, -2.0], [3.0, 4.0])
    optimizer, eager = kind([param]), Eager(kind, param, {"v": torch.zeros(2)})
    for _ in range(2):
        optimizer.step()
        assert_near(param, eager.step(param.grad), 1e-4)
