"""Writes random rules as source text. Their values stay near 1, so errors do not grow."""

import math
import random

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


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        every = [["element"], ["element", "tensor"], list(_WITHIN), list(_WITHIN)]
        self.extents = self.pick(every)
        self.calls = self.random.random() < 0.25
        self.states = {f"s{place}": self.pick(self.extents) for place in range(3)}

    def tensor(self, extent, depth):
        names = [f"state.{name}" for name, per in self.states.items() if per == extent]
        names += ["weight", "grad", "grad"] * (extent == "element")
        if depth <= 0 and names:
            return self.pick(names)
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
            f"torch.maximum({name} * 0.9, {change}, out={name})",
        ]
        return self.pick(forms)

    def source(self):
        options = "lr=0.1, beta=0.6, betas=(0.3, 0.8), decay=0.0, flag=True, mode='a'"
        lines = []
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
    """Its source, its class, and the extent of each state. Every state starts at 0.25."""
    writer = _Writer(seed)
    source, scope = writer.source(), {"torch": torch, "math": math}
    scope |= {"__name__": __name__, "squash": squash, "rolled": rolled}
    exec(source, scope)
    states = {name: hoststep.State(per=per, init=0.25) for name, per in writer.states.items()}
    return source, hoststep.optimizer(**states)(scope["Random"]), writer.states
