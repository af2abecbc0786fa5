"""Steps several weights by running a rule's function on plain tensors."""

import copy
from collections import defaultdict
from functools import partial
from types import FunctionType, SimpleNamespace

import torch


def _starting(param, state):
    if state.opaque:
        return None
    lines = {"row": -1, "column": -2}
    shape = param.sum(lines[state.per], keepdim=True).shape if state.per in lines else ()
    return torch.full(
        param.shape if state.per == "element" else shape, state.init, dtype=param.dtype
    )


class Model:
    """`totals` are the global names under which the function calls hoststep.total, once each."""

    def __init__(self, kind, declared, params, totals=()):
        self.function, self.totals = kind.rule, totals
        self.weights = [param.detach().double().clone() for param in params]
        self.states = [
            SimpleNamespace(step=0, **{name: _starting(w, x) for name, x in declared.items()})
            for w in self.weights
        ]
        self.wide = [name for name, state in declared.items() if state.per == "optimizer"]

    def step(self, grads, options):
        """`grads` and `options` have one entry for each weight."""
        known = defaultdict(float)

        def total(name, values):
            sums[name] += float(torch.as_tensor(values).sum())
            return torch.tensor(known[name], dtype=torch.float64)

        scope = self.function.__globals__ | {name: partial(total, name) for name in self.totals}
        rule = FunctionType(self.function.__code__, scope, closure=self.function.__closure__)
        rule.__kwdefaults__ = self.function.__kwdefaults__
        for _ in range(len(self.totals) + 1):  # Each round settles at least one more total.
            sums, weights, states = defaultdict(float), *copy.deepcopy((self.weights, self.states))
            stepped = [place for place, grad in enumerate(grads) if grad is not None]
            for place in stepped:
                states[place].step += 1
                given = weights[place], grads[place].double().clone(), states[place]
                weights[place] = rule(*given, **options[place]).clone()
            if sums == known:
                break
            known = sums
        for state in states:
            vars(state).update({n: getattr(states[stepped[0]], n).clone() for n in self.wide})
        self.weights, self.states = weights, states
