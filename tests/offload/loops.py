"""A small model and the loops that train it, on the CPU, the stand-in or a GPU."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.offload import strict
from tests.offload.support import assert_same_runs, plain


class Model(nn.Module):
    """It has a tied, a frozen and a sometimes unused weight."""

    def __init__(self, place, dtype=torch.float32):
        super().__init__()
        self.place = place
        self.embed, self.head = nn.Embedding(40, 16), nn.Linear(16, 40)
        self.body = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 16), nn.LayerNorm(16))
        self.body[2].bias.requires_grad_(False)
        self.extra = nn.Linear(16, 16)
        self.head.weight = self.embed.weight
        self.to(place, dtype)

    def forward(self, extra=True, reentrant=None, passes=2):
        tokens = torch.randperm(40)[:8].to(self.place)
        hidden = self.embed(tokens)
        for _ in range(passes):
            if reentrant is None:
                hidden = self.body(hidden)
            else:
                hidden = checkpoint(self.body, hidden, use_reentrant=reentrant)
        logits = self.head(self.extra(hidden) if extra else hidden)
        return nn.functional.cross_entropy(logits.float(), tokens.roll(1))


def assert_as_plain(train, build, place):
    """`train` takes a way to build an optimizer and a place, and yields it after each step."""
    assert_same_runs(train(plain, "cpu" if place == strict.PLACE else place), train(build, place))


def ones(place, *sizes, dtype=None):
    return [torch.ones(size, device=place, dtype=dtype, requires_grad=True) for size in sizes]


def push(params, values):
    sum((param * value).sum() for param, value in zip(params, values, strict=True)).backward()


def moments(optimizer, params):
    return [optimizer.state[param]["exp_avg"].mean().item() for param in params]
