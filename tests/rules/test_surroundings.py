"""A rule follows whatever it reads from outside, or raises, and keeps none of it alive."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import math
import os
import random
import sys
import threading
import time
import weakref
from collections import deque
from types import ModuleType, SimpleNamespace

import numpy
import pytest
import torch

import hoststep
from hoststep._kernels.tracing import tracer
from tests.optim.catalogue import over, weight
from tests.rules.test_decorator import path

# Each has code that defines `rate()`, which gives 1, and a change after which it gives 3.
WAYS = {
    "a redefined helper": ("rate = lambda: 1", "rate = lambda: 3"),
    "a library's function": (
        "f = math.floor\nrate = lambda: f(1.5) ** 2 - 0",
        "f = lambda x: 3**0.5",
    ),
    "one builtin for another": ("f = min\nrate = lambda: f(1, 3)", "f = max"),
    "new code": ("def rate(): return 1", "rate.__code__ = (lambda: 3).__code__"),
    "a default": ("def rate(x=1): return x", "rate.__defaults__ = (3,)"),
    "a keyword's default": ("def rate(*, x=1): return x", "rate.__kwdefaults__['x'] = 3"),
    "a function's attribute": ("def rate(): return rate.x\nrate.x = 1", "rate.x = 3"),
    "a shadowed builtin": ("rate = lambda: abs(-1)", "abs = lambda x: 3"),
    "a function in a list": ("fs = [lambda: 1]\nrate = lambda: fs[-1]()", "fs.append(lambda: 3)"),
    "a function in a dict": (
        "fs = {'a': lambda: 1}\nrate = lambda: sum(f() for f in fs.values())",
        "fs['a'] = lambda: 3",
    ),
    "a dict's keys": ("d = {'a': 0}\nrate = lambda: len(next(iter(d)))", "d.clear(); d['abc'] = 0"),
    "a key that appears": ("d = {}\nrate = lambda: d.get('a', 1)", "d['a'] = 3"),
    "a set": ("s = {0}\nrate = lambda: 3 if 5 in s else 1", "s.add(5)"),
    "a deque": ("q = deque([1], 1)\nrate = lambda: sum(q)", "q.append(3)"),
    "the same values, regrouped": (
        "a, b = [1], [1, 1]\nrate = lambda: len(a) + 0 * len(b)",
        "a, b = [1, 1, 1], []",
    ),
    "the sign of zero": ("z = 0.0\nrate = lambda: 2 - math.copysign(1, z)", "z = -0.0"),
    "1 for True": ("z = True\nrate = lambda: 1 if z is True else 3", "z = 1"),
    "a dtype": ("t = torch.int8\nrate = lambda: 2 * t.itemsize - 1", "t = torch.int16"),
    "a class attribute": ("class C: x = 1\nrate = lambda: C.x", "C.x = 3"),
    "a new instance": ("class C: x = 1\nrate = lambda: C().x", "C.x = 3"),
    "a shadowed class attribute": ("class C: x = 1\nc = C()\nrate = lambda: (c or 0).x", "c.x = 3"),
    "an attribute that appears": ("c = NS()\nrate = lambda: getattr(c, 'x', 1)", "c.x = 3"),
    "a computed name": ("c = NS(x1=1)\nrate = lambda n=1: getattr(c, f'x{n}')", "c.x1 = 3"),
    "vars": ("c = NS(x=1)\nrate = lambda: sum(vars(c).values())", "c.x = 3"),
    "slots": ("class C: __slots__ = 'x',\nc = C(); c.x = 1\nrate = lambda o=c: o.x", "c.x = 3"),
    "a replaced object": ("c = NS(x=1)\nrate = lambda: c.x", "c = NS(x=3)"),
    "either of two objects": ("a = b = NS(x=1)\nrate = lambda: (a if a else b).x", "a.x = 3"),
    "a property": (
        "class C:\n y = 1\n x = property(lambda self: self.y)\nc = C()\nrate = lambda: c.x",
        "c.y = 3",
    ),
    "a replaced method": (
        "class C:\n def f(self): return 1\nc = C()\nrate = lambda: c.f()",
        "C.f = lambda self: 3",
    ),
    "a method of a list's object": (
        "class C:\n def f(self): return x\nx, cs = 1, [C()]\nrate = lambda: sum(c.f() for c in cs)",
        "x = 3",
    ),
    "a class method": (
        "class C:\n x = 1\n f = classmethod(lambda cls: cls.x)\nrate = C.f",
        "C.x = 3",
    ),
    "super": (
        "class A:\n def f(self): return self.x\n"
        "class B(A):\n def f(self): return super().f()\nb = B(); b.x = 1\nrate = b.f",
        "b.x = 3",
    ),
    "__getattr__": (
        "class C:\n def __getattr__(self, name): return self.d[name]\n"
        "c = C(); c.d = {'x': 1}\nrate = lambda o=c: o.x",
        "c.d['x'] = 3",
    ),
    "views made anew": (
        "class C:\n def __init__(self, d): self.d = d\n"
        " def __getattr__(self, name): return C(self.d[name])\n"
        "c = C({'a': {'b': 1}})\nrate = lambda: c.a.b.d",
        "c.d['a'] = {'b': 3}",
    ),
    "a long chain of attributes": (
        "c = last = NS(x=1)\nfor _ in range(30): c = NS(x=c)\n"
        "def rate(o=c):\n while o != 1 and o != 3: o = o.x\n return o",
        "last.x = 3",
    ),
    "a long chain of helpers": (
        "x = 1\nrate = lambda: x\nfor _ in range(30): rate = (lambda f: lambda: f())(rate)",
        "x = 3",
    ),
    "a closure": (
        "def make(x=1):\n def put(y):\n  nonlocal x\n  x = y\n return put, lambda: x\n"
        "put, rate = make()",
        "put(3)",
    ),
    "a partial's keyword": ("rate = partial(lambda x: x, x=1)", "rate.keywords['x'] = 3"),
    "a decorated helper": ("x = 1\nrate = torch.no_grad()(lambda: x)", "x = 3"),
    "an import": (
        "def rate():\n from rule_settings import x\n return x",
        "import rule_settings; rule_settings.x = 3",
    ),
    "the environment": (
        "rate = lambda: float(os.environ.get('RULE_RATE', 1))",
        "os.environ['RULE_RATE'] = '3'",
    ),
    "a tensor's data": ("t = torch.ones(2)\nrate = lambda: t[1]", "t.data[1] = 3"),
    "a large tensor": ("t = torch.ones(5000)\nrate = lambda: t.mean()", "t.fill_(3)"),
    "a large array": ("t = numpy.ones(5000)\nrate = lambda: t.mean()", "t.fill(3)"),
    "a module's buffer": (
        "m = torch.nn.Module(); m.register_buffer('x', torch.ones(()))\nrate = lambda o=m: o.x",
        "m.x = torch.tensor(3.0)",
    ),
    "a scheduler": (
        "o = torch.optim.SGD([torch.ones(1)], lr=1)\n"
        "s = torch.optim.lr_scheduler.StepLR(o, 1, 3)\nrate = lambda: s.get_last_lr()[0]",
        "o.step(); s.step()",
    ),
}


def scope_of(source):
    scope = {"__name__": "rules_of_a_user", "NS": SimpleNamespace, "partial": functools.partial}
    modules = math, torch, numpy, os, random, time, itertools, logging
    scope |= {"deque": deque} | {module.__name__: module for module in modules}
    exec(source, scope)
    exec("def Reading(weight, grad, state): return weight - rate() * grad", scope)
    return scope


@pytest.fixture
def runs(monkeypatch):
    """The name of the rule, for each time that one is traced."""
    names, trace = [], tracer.trace
    monkeypatch.setattr(
        tracer, "trace", lambda f, *rest: names.append(f.__name__) or trace(f, *rest)
    )
    return names


@over("way", *WAYS)
def test_a_change_is_followed_and_nothing_else_costs_a_trace(way, monkeypatch, runs):
    monkeypatch.setitem(sys.modules, "rule_settings", settings := ModuleType("rule_settings"))
    monkeypatch.setenv("RULE_RATE", "1")
    settings.x, (source, change) = 1, WAYS[way]
    scope = scope_of(source)
    optimizer = hoststep.optimizer()(scope["Reading"])([weight([0.0], 1)])
    runs.clear()
    assert path(optimizer, 2) == [1, 1] and not runs
    exec(change, scope)
    with pytest.warns(RuntimeWarning, match="make that value an option"):
        assert path(optimizer, 1) == [3]
    runs.clear()
    assert path(optimizer, 1) == [3] and not runs


@pytest.mark.filterwarnings("error")
def test_a_new_optimizer_gets_the_redefined_helper():
    @hoststep.optimizer()
    def Directed(weight, grad, state):
        return weight - direction(grad)

    for function, expected in (torch.abs, [-2, -3]), (torch.sign, [1, -1]):
        direction = function
        Directed([param := weight([0.0, 0.0], [-2.0, 3.0])]).step()
        assert param.tolist() == expected


class Trainer:
    def __init__(self, kind):
        self.step, self.settings = 0, {"warmup": 4, "loss": 0.0}
        self.optimizer = kind([weight([0.0], 1)], schedule=self.schedule)

    def schedule(self, step):
        return min(1.0, math.sqrt(step / self.settings["warmup"]))


@hoststep.torch_call
def scheduled(values, schedule, step):
    return values * schedule(step)


@hoststep.optimizer()
def Scheduled(weight, grad, state, *, schedule):
    return weight - schedule(state.step) * grad


@hoststep.optimizer()
def ScheduledInACall(weight, grad, state, *, schedule):
    return weight - scheduled(grad, schedule, state.step)


def test_changes_beside_what_it_reads_cost_no_trace(runs):
    trainer = Trainer(Scheduled)
    assert path(trainer.optimizer, 1) == [0.5]
    runs.clear()
    for step in range(1, 4):
        trainer.step, trainer.settings["loss"] = step, 1 / step
        trainer.settings["warmup"] = int("4")
        trainer.optimizer.step()
    assert not runs


def test_needless_traces_are_not_silent():
    scope = scope_of("log = [0]\nrate = lambda: 1 if log else 2")
    optimizer = hoststep.optimizer()(scope["Reading"])([weight([0.0], 1)])
    with pytest.warns(RuntimeWarning, match="keeps changing"):
        for step in range(25):
            scope["log"].append(step)
            assert path(optimizer, 1) == [1]


@over("kind", Scheduled, ScheduledInACall)
def test_a_bound_method_does_not_keep_its_owner_alive(kind):
    kept, trainer = Trainer(kind), Trainer(kind)
    assert path(trainer.optimizer, 1) == path(kept.optimizer, 1) == [0.5]
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None
    kept.settings["warmup"] = 32
    with pytest.warns(RuntimeWarning) if kind is Scheduled else contextlib.nullcontext():
        assert path(kept.optimizer, 1) == [0.25]


UNREPEATABLE = [
    ("rate = lambda: random.random() < 2", "draws a random number"),
    ("def rate():\n import random\n return random.randrange(1)", "draws a random number"),
    ("r = random.Random(0)\nrate = lambda: r.uniform(0, 1) < 2", "draws a random number"),
    ("rate = lambda: numpy.random.rand() < 2", "draws a random number"),
    ("r = numpy.random.default_rng(0)\nrate = lambda: r.random() < 2", "draws a random number"),
    ("rate = lambda: bool(torch.rand(()) < 2)", "draws a random number"),
    ("rate = lambda: bool(torch.empty(()).uniform_() < 2)", "draws a random number"),
    ("g = torch.Generator()\nrate = lambda: bool(torch.rand((), generator=g) < 2)", "draws a"),
    ("rate = lambda: time.time() > 0", r"time\(\) would be called once"),
    ("c = itertools.cycle([1] * 9 + [2])\nrate = lambda: next(c)", "takes from an iterator"),
    ("n = 0\ndef rate():\n global n\n n += 1\n return min(1, n > 99)", "changes a variable"),
    ("seen = []\ndef rate():\n seen.append(0)\n return len(seen) > 99", "changes a variable"),
]


@pytest.mark.parametrize(("source", "advice"), UNREPEATABLE)
def test_what_a_kernel_could_not_repeat_is_refused_even_if_two_runs_agree(source, advice):
    with pytest.raises(TypeError, match=advice):
        hoststep.optimizer()(scope_of(source)["Reading"])([weight([0.0], 1)])


@over(
    "source",
    "jitter = False\nrate = lambda: random.random() if jitter else 1",
    "told = False\ndef rate():\n global told\n told = True\n return 1",
    "memo = {}\nrate = lambda: memo.setdefault('a', 1)",
    "log = logging.getLogger('rule')\nrate = lambda: log.warning('traced') or 1",
)
def test_harmless_effects_are_accepted(source):
    optimizer = hoststep.optimizer()(scope_of(source)["Reading"])([weight([0.0], 1)])
    assert path(optimizer, 2) == [1, 1]


@dataclasses.dataclass
class Shape:
    power: float = 2.0

    def __call__(self, step):
        return math.pow(step, self.power)

    @staticmethod
    def terms(step):
        yield float(step)
        yield math.sqrt(step * step)


def test_helpers_that_use_math_work_wherever_they_are_kept():
    shape, helpers = Shape(), SimpleNamespace(table={"root": lambda x: math.sqrt(x)})
    code = Shape.__call__.__code__

    @hoststep.optimizer()
    def Helped(weight, grad, state):
        from math import floor

        rate = helpers.table["root"](shape(state.step)) + sum(Shape.terms(floor(state.step)))
        return weight - rate * grad

    assert path(Helped([weight([0.0], 1)]), 2) == [3, 6]
    assert Shape.__call__.__code__ is code


def test_another_thread_runs_a_helper_as_it_is_during_a_trace():
    found, start, end = [], threading.Event(), threading.Event()

    def kinds():
        return float, math

    def other():
        start.wait()
        found.append(kinds())
        end.set()

    hidden = functools.cache(lambda: (start.set(), end.wait(60)))
    del hidden.__wrapped__

    @hoststep.optimizer()
    def Waiting(weight, grad, state):
        hidden()
        return weight - kinds()[1].sqrt(state.step)

    (thread := threading.Thread(target=other)).start()
    assert path(Waiting([weight([0.0], 1)]), 1) == [1]
    thread.join()
    assert found[0][0] is float and found[0][1] is math
