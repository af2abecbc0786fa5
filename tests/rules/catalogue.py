"""Every optimizer, and rules of a user's own, as one table for the shared contracts."""

import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

import hoststep
from hoststep import State
from tests.optim.catalogue import F32, random_weights


@hoststep.optimizer(exp_avg=State())
def Tiger(weight, grad, state, *, lr=1e-3, beta=0.965, weight_decay=0.0):
    """A user's rule that is one kernel."""
    state.exp_avg = torch.lerp(grad, state.exp_avg, beta)
    return weight - lr * (state.exp_avg.sign() + weight_decay * weight)


@hoststep.optimizer(
    velocity=State(),
    size=State(per="tensor", init=1.0),
    peaks=State(per="column", nonnegative=True),
)
def Staged(weight, grad, state, *, lr=1e-3, beta=0.9):
    """A user's rule with a reduction that needs another, and with state of every extent."""
    state.size = beta * state.size + (1 - beta) * (grad - grad.mean()).square().mean()
    state.velocity = beta * state.velocity + grad / state.size**0.5
    state.peaks = torch.maximum(beta * state.peaks, grad.abs().amax(-2, keepdim=True))
    return weight - lr * state.velocity / (state.peaks + 1)


def ready(optimizer):
    """A schedule-free one steps only in train mode."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


@dataclass(frozen=True, repr=False)
class Entry:
    kind: type
    options: dict = field(default_factory=dict)
    """They switch on all of its state."""

    def __repr__(self):
        return self.kind.__name__

    def __call__(self, params, **options):
        return ready(self.kind(params, **{"lr": 0.02} | self.options | options))


_OPTIONS = {
    "Adam": {"amsgrad": True},
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.5, "alpha": 0.9},
    "RAdam": {"betas": (0.9, 0.95)},
    "ASGD": {"t0": 1},
    "Prodigy": {"d0": 0.3},
}
BUILT_IN = """Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Lamb Lion Muon NAdam RAdam RMSprop
RowwiseAdagrad Rprop SGD SparseAdam AdamWScheduleFree CAME Prodigy"""
TABLE = [Entry(getattr(hoststep, name), _OPTIONS.get(name, {})) for name in BUILT_IN.split()]
TABLE += [Entry(Tiger), Entry(Staged)]
BY_NAME = {repr(entry): entry for entry in TABLE}


def matrices(dtype=F32, shapes=((9, 31), (20, 7))):
    """Every rule takes these. The second is transposed."""
    *params, last = random_weights(dtype, shapes)
    return [*params, torch.nn.Parameter(last.detach().T)]


def dealt(choices, seed):
    """Pairs each optimizer with one choice. Every choice is used, if there are few enough."""
    hand = [choices[place % len(choices)] for place in range(len(TABLE))]
    random.Random(seed).shuffle(hand)
    return list(zip(TABLE, hand, strict=True))


class Eager:
    """Runs a rule's function on real tensors, as its author would to debug it."""

    def __init__(self, kind, weight, state, **options):
        self.rule, self.options = kind.rule, options
        self.weight, self.state = weight.detach().clone(), SimpleNamespace(step=0, **state)

    def step(self, grad):
        self.state.step += 1
        self.weight = self.rule(self.weight.clone(), grad.clone(), self.state, **self.options)
        return self.weight
