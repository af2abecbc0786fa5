"""Writes random rules as source text. Their values stay near 1, so errors do not grow."""

import enum
import functools
import math
import random
from types import SimpleNamespace

import torch

import hoststep

_NUMBERS = [
    "lr",
    "beta",
    "betas[1]",
    "0.75",
    "2",
    "(1 - beta**state.step)",
    "math.sqrt(1 / state.step)",
    "math.cos(state.step * beta)",
    "min(beta, 1 / state.step)",
    "max(betas[0], lr)",
    "(state.step % 3)",
    "(state.step // 2 / 4)",
    "(1 / weight.shape[-1])",
    "(weight.numel() ** -0.5)",
    "(beta if state.step > 2 else -lr)",
    "settings.rate",
    "Settings.shared",
    "settings.decayed(state.step)",
    "HELPERS['nested'][0](beta)",
    "halved(settings)",
    "round(state.step / 2) / 4",
    "(0.5 if isinstance(beta, (int, float)) else -1)",
]
_CONDITIONS = [
    "flag",
    "beta > 0.5",
    "decay != 0",
    "decay",
    "state.step == 1",
    "state.step % 2 == 0",
    "state.step > 2 and not beta > 0.5",
    "weight.dim() > 2",
    "mode == 'a'",
    "kind is Kind.A",
    "(state.step > 3) is True",
    "isinstance(grad, torch.Tensor) and type(betas) is tuple",
    "settings.on",
    "bend is torch.tanh",
]
# {a} has the extent that is wanted, {b} and {c} have that or a smaller one, and {n} is a number.
_FORMS = [
    "({a} + {b})",
    "({b} - {a})",
    "({a} * {b})",
    "({n} * {a})",
    "({n} - {a})",
    "({a} / (1 + {n} ** 2))",
    "({b} / (1 + {a}.abs()))",
    "(-{a})",
    "({a} ** 2)",
    "({a}.abs() + 0.5).sqrt()",
    "torch.rsqrt(torch.square({a}) + 1)",
    "(abs({a}) + 1) ** -0.75",
    "({a} - 0.371).sign()",
    "torch.copysign({a}, {b} + 0.173)",
    "torch.where({a} > 0.313, {b}, {c})",
    "{a}.where(({b} < 0.217) | ~({c} >= -0.419), {n})",
    "({a} * (({a} > 0.113) * ({b} <= 0.613)))",
    "{a}.masked_fill({a} < -0.251, 0.5)",
    "torch.lerp({a}, {a} * {b}, {n})",
    "torch.maximum({a}, {b})",
    "{b}.minimum({a})",
    "{a}.clamp(-0.5, beta)",
    "torch.clamp({a}, min=-beta, max=0.5)",
    "torch.add({a}, {b}, alpha={n})",
    "torch.addcmul({a}, {b}, {c}, value={n})",
    "{a}.clone().addcdiv_({b}, {c}.abs() + 1, value=-{n})",
    "{a}.clone().mul_({n}).sub_({b}, alpha=0.5)",
    "torch.full_like({a}, {n})",
    "torch.exp(-{a}.abs())",
    "torch.log({a}.square() + 1)",
    "torch.sigmoid({a} * {n})",
    "bend({a})",
    "({a}.abs() + 0.5) ** beta",
    "beta ** {a}.tanh()",
    "({a}.sigmoid() + 0.5) ** {b}.atan()",
    "torch.atan2({a}, {b}.abs() + 0.5)",
    "aliased({a}, {n})",
    "relaxed({a}, {b})",
]
_TO_TENSOR = ["{a}.mean()", "({a}.sum() / 9)", "({a}.norm() / 5)", "{a}.amax()", "{a}.min()"]
_TO_TENSOR += ["({a} > 0.119).to(weight.dtype).mean()", "{a}.var(correction=0)"]
_TO_LINE = [
    "{a}.mean({dim}, keepdim=True)",
    "(torch.sum({a}, dim={dim}, keepdim=True) / 4)",
    "({a}.norm(p=1, dim={dim}, keepdim=True) / 4)",
    "torch.linalg.vector_norm({a}, dim={dim}, keepdim=True)",
    "{a}.amin({dim}, True)",
    "({a} > 0.811).any({dim}, keepdim=True).to(weight.dtype)",
]
_WITHIN = {
    "element": ["element", "element", "row", "column", "tensor"],
    "row": ["row", "tensor"],
    "column": ["column", "tensor"],
    "tensor": ["tensor"],
}


@hoststep.torch_call
def rolled(values, scale, *, by):
    return values.roll(by, -1).sin() * scale


@hoststep.torch_call(results=2)
def remembered(values, memory):
    """Its memory has another shape than the weight."""
    memory = values.new_zeros(2) if memory is None else memory
    return values + memory.sum(), (memory + torch.stack([values.mean(), values.amax()])).tanh()


noise = hoststep.torch_call(torch.rand_like)


def differ(one, other):
    """1 for two draws, and 0 for one draw twice."""
    return (one != other).any().to(one.dtype)


def aliased(values, number):
    one = other = values.clone()
    mask = same_mask = one > 0.127
    one *= number
    mask &= other < 0.519
    return other + same_mask


def relaxed(values, target):
    for _ in range(12):
        values = values + 0.05 * (target - values)
    return values


class Kind(enum.Enum):
    A, B = "a", "b"


def surroundings():
    """What the rules read from outside, and changes to it."""

    class Settings:
        shared, rate, on = 0.5, 0.25, True

        def decayed(self, step):
            return math.exp(-self.rate * step)

    settings, helpers = Settings(), {"nested": [lambda x: math.sqrt(x)]}
    scope = {"Settings": Settings, "settings": settings, "HELPERS": helpers, "bend": torch.tanh}
    scope["halved"] = functools.partial(lambda by, found: found.rate / by, 2)
    changes = [
        lambda scope: setattr(settings, "rate", 0.75),
        lambda scope: setattr(settings, "on", False),
        lambda scope: setattr(Settings, "shared", -0.5),
        lambda scope: setattr(Settings, "decayed", lambda self, step: 1 / float(step)),
        lambda scope: helpers["nested"].insert(0, lambda x: max(x, 0.5)),
        lambda scope: scope.update(bend=torch.atan),
    ]
    return scope, changes


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        every = [["element"], ["element", "tensor"], list(_WITHIN), list(_WITHIN)]
        self.extents = self.pick(every)
        self.calls = self.random.random() < 0.25
        self.states = {f"s{place}": self.pick(self.extents) for place in range(3)}
        self.wide = "tensor" in self.extents and self.random.random() < 0.6
        self.totals = []

    def total(self, depth):
        """Each call has a name of its own, by which the model tells it from the others."""
        self.totals.append(name := f"total{len(self.totals)}")
        return f"squash({name}({self.tensor(self.pick(self.extents), depth)}) / 9)"

    def tensor(self, extent, depth):
        names = [f"state.{name}" for name, per in self.states.items() if per == extent]
        names += ["weight", "grad", "grad"] * (extent == "element")
        if depth <= 0 and names:
            return self.pick(names)
        if self.wide and extent == "tensor" and self.random.random() < 0.3:
            return self.pick([lambda: "state.all", lambda: self.total(depth - 1)])()
        if extent == "tensor" and self.random.random() < 0.05:
            draw = self.pick(["torch.rand_like", "torch.randn_like", *["noise"] * self.calls])
            return f"differ({draw}(grad), {draw}(grad))"
        if extent != "element" and (depth <= 0 or self.random.random() < 0.6):
            source = self.pick(["element", *self.extents]) if extent == "tensor" else "element"
            source = "element" if depth <= 0 else source
            form = self.pick(_TO_TENSOR if extent == "tensor" else _TO_LINE)
            return form.format(a=self.tensor(source, depth - 1), dim=-1 - (extent == "column"))
        if self.calls and extent == "element" and self.random.random() < 0.2:
            return f"rolled({self.tensor(extent, depth - 1)}, {self.pick(_NUMBERS)}, by=1)"
        smaller = [per for per in _WITHIN[extent] if per in self.extents]
        b, c = (self.tensor(self.pick(smaller), self.pick([0, depth - 1])) for _ in range(2))
        form, a = self.pick(_FORMS), self.tensor(extent, depth - 1)
        return "(" + form.format(a=a, b=b, c=c, n=self.pick(_NUMBERS)) + ")"

    def statement(self):
        targets = [(f"state.{name}", per) for name, per in self.states.items()]
        name, extent = self.pick([*targets, *targets, ("grad", "element")])
        change = f"squash({self.tensor(extent, 2)})"
        forms = [
            f"{name} = 0.5 * {name} + {change}",
            f"{name}.add_({change}, alpha=beta).mul_(0.5)",
            f"{name} -= {change}",
            f"alias = {name}; alias *= 0.5; alias += {change}",
            f"torch.maximum({name} * 0.9, {change}, out={name})",
        ]
        if self.calls and self.random.random() < 0.3:
            return f"grad, state.memory = remembered({self.tensor('element', 1)}, state.memory)"
        return self.pick(forms)

    def source(self):
        options = "lr=0.1, beta=0.6, betas=(0.3, 0.8), decay=0.0, flag=True, mode='a', kind=Kind.A"
        lines = [f"state.all = beta * state.all + {self.total(1)}"] if self.wide else []
        for _ in range(4):
            if self.random.random() < 0.5:
                lines += [self.statement()]
            else:
                lines += [f"if {self.pick(_CONDITIONS)}:", f"    {self.statement()}"]
                lines += ["else:", f"    {self.statement()}"] * self.pick([0, 1])
        if self.random.random() < 0.3:
            lines += [f"if {self.pick(_CONDITIONS)}:", "    return weight.sub_(grad, alpha=lr)"]
        lines += [f"return weight - lr * squash({self.tensor('element', 2)})"]
        return f"def Random(weight, grad, state, *, {options}):\n    " + "\n    ".join(lines)


def squash(values):
    return values / (1 + values.abs())


def random_rule(seed):
    """Every state starts at 0.25. `scope` is the function's globals."""
    writer, (scope, changes) = _Writer(seed), surroundings()
    source = writer.source()
    helpers = squash, rolled, remembered, differ, aliased, relaxed, Kind, torch, math
    scope |= {"__name__": __name__, "noise": noise} | {x.__name__: x for x in helpers}
    scope |= dict.fromkeys(writer.totals, hoststep.total)
    exec(source, scope)
    states = {name: hoststep.State(per=per, init=0.25) for name, per in writer.states.items()}
    if writer.wide:
        states["all"] = hoststep.State(per="optimizer", init=0.25)
    if "state.memory" in source:
        states["memory"] = hoststep.State(opaque=True)
    kind = hoststep.optimizer(**states)(scope["Random"])
    return SimpleNamespace(
        source=source, kind=kind, states=states, scope=scope, changes=changes, totals=writer.totals
    )
