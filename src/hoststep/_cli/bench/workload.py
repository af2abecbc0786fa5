"""The tensors of a race. All contenders step the same weights, each step with new gradients."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
Step = Callable[[], object]

HYPERPARAMETERS: dict[str, dict[str, Any]] = {
    "AdamW": {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01},
    "Adagrad": {"lr": 1e-4, "eps": 1e-10, "weight_decay": 0.0},
    "Lion": {"lr": 1e-5, "betas": (0.9, 0.99), "weight_decay": 0.01},
    "Lamb": {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01},
    "CAME": {"lr": 1e-5},
    "Prodigy": {"growth_rate": 1.0},  # Or the same gradient at every step would blow `d` up.
    "SGD": {"lr": 1e-4, "momentum": 0.9},
}
"""Any other rule runs with its defaults, which are its peers'."""
MAX_GRAD_NORM = 1.0
_RANDOM_BLOCK = 1 << 16
_WEIGHT_SEED, _GRAD_SEED = 0, 1
CPU = torch.device("cpu")
LORA_SHAPES: list[Shape] = [(8, 768)] * 448


def gpt2_shapes() -> list[Shape]:
    """GPT-2 small: 148 tensors, 124 million elements."""
    width = 768
    layer: list[Shape] = [(width,)] * 4
    for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1)):
        layer += [(inputs * width, outputs * width), (outputs * width,)]
    return [(50257, width), (1024, width), *layer * 12, (width,), (width,)]


class _RandomTensors:
    """Repeats one block of random values. Drawing every element would take longer than the race."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        block = (0.02 * torch.randn(_RANDOM_BLOCK, generator=generator)).to(device, dtype)
        self._block = block
        self._start = cache(lambda shape: block[: math.prod(shape)].view(shape))

    def new(self, shape: Shape) -> Tensor:
        if math.prod(shape) <= _RANDOM_BLOCK:
            return self._start(shape).clone()
        tensor = self._block.new_empty(shape)
        flat = tensor.view(-1)
        whole = len(flat) - len(flat) % _RANDOM_BLOCK
        flat[:whole].view(-1, _RANDOM_BLOCK).copy_(self._block)
        flat[whole:] = self._block[: len(flat) - whole]
        return tensor


def gradients(params: Sequence[Tensor]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


def training(optimizer: Any) -> Any:
    """A schedule-free optimizer steps only after `train()`."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


class Habits(NamedTuple):
    """How a training loop differs from one with a single group, and every gradient dense."""

    half: bool = False
    """Only a random half of the tensors have a gradient."""
    own_groups: bool = False
    """Each tensor has a group, and an lr, of its own."""
    sparse_rows: int = 0
    """Gradients name this many random rows, uncoalesced, as those of `nn.Embedding` do."""


@dataclass
class Workload:
    shapes: Sequence[Shape]
    dtype: torch.dtype
    habits: Habits = field(default_factory=Habits)
    device: torch.device = CPU
    _rows: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @cached_property
    def params(self) -> list[Tensor]:
        params = list(map(_RandomTensors(self.dtype, self.device, _WEIGHT_SEED).new, self.shapes))
        for param, shape in zip(params, self.shapes, strict=True):
            param.requires_grad_().grad = self._gradient(shape)
        return params

    def groups(self) -> list[dict[str, Any]]:
        if not self.habits.own_groups:
            return [{"params": self.params}]
        rates = torch.linspace(1e-4, 2e-4, len(self.params)).tolist()
        return [{"params": [p], "lr": lr} for p, lr in zip(self.params, rates, strict=True)]

    @cached_property
    def _gradients(self) -> _RandomTensors:
        return _RandomTensors(self.dtype, self.device, _GRAD_SEED)

    def _gradient(self, shape: Shape) -> Tensor:
        if not (count := self.habits.sparse_rows):
            return self._gradients.new(shape)
        # No two steps name the same rows, or a rival would have brought them into the cache.
        rows = torch.randint(shape[0], (1, count), generator=self._rows).to(self.device)
        values = self._gradients.new((count, *shape[1:]))
        return torch.sparse_coo_tensor(rows, values, shape, check_invariants=False)

    def renew_gradients(self, draw: int | None = None) -> None:
        """Each is made before the last is freed, so it has another address too.

        `draw` seeds the choice of a half. Without it, every tensor gets a gradient.
        """
        count, absent = len(self.shapes), set()
        if self.habits.half and draw is not None:
            absent = set(random.Random(draw).sample(range(count), count // 2))
        for index, (param, shape) in enumerate(zip(self.params, self.shapes, strict=True)):
            param.grad = None if index in absent else self._gradient(shape)

    @cached_property
    def masters(self) -> list[Tensor]:
        """The fp32 weights and gradients that peers keep beside 16-bit ones."""
        return Workload(self.shapes, torch.float32, device=self.device).params

    def synchronize(self) -> None:
        if self.device != CPU:
            torch.get_device_module(self.device).synchronize(self.device)


@dataclass(frozen=True)
class Prepared:
    """A step that is allowed to look up its gradients off the clock."""

    prepare: Step
    run: Step

    def __call__(self) -> None:
        self.prepare()
        self.run()


class Contender(NamedTuple):
    name: str
    build: Callable[[Workload], Step]
    role: Literal["peer", "reference"] = "peer"
    """A peer does the job that hoststep does. A reference does another, and is there for scale."""

    def as_reference(self, name: str = "") -> "Contender":
        return Contender(name or self.name, self.build, "reference")
