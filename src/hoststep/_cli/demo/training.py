"""Trains the demo's model on Python's own reference manual."""

from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from hoststep._cli.demo.model import CONTEXT, ByteTransformer

_BATCH, _HELD_OUT_PASSAGES = 16, 256
_HELD_OUT_SHARE = 0.1
LR = 3e-5

OptimizerFactory = Callable[..., torch.optim.Optimizer]


class Text(NamedTuple):
    training: Tensor
    held_out: Tensor


def read_text() -> Text:
    # Topics quote one another, and a repeat would put held-out text among the training text.
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    text = torch.tensor(list("\n".join(dict.fromkeys(paragraphs)).encode()))
    split = int(len(text) * _HELD_OUT_SHARE)
    return Text(text[split:], text[:split])


def batches(text: Tensor, count: int, passages: int = _BATCH) -> Iterator[Tensor]:
    """The same at every call."""
    windows, generator = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(0)
    for _ in range(count):
        yield windows[torch.randint(len(windows), (passages,), generator=generator)]


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


class Trainee:
    """One model and its optimizer. Every model starts from the same weights."""

    def __init__(self, create: OptimizerFactory, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self._model = ByteTransformer().to(torch.bfloat16).to(dtype)
        self._params: dict[str, Tensor] = dict(self._model.named_parameters())
        self._optimizer = create(self._params.values(), lr=LR)
        self.weights = sum(param.numel() for param in self._params.values())
        self.step_seconds: list[float] = []

    def _loss(self, passages: Tensor) -> Tensor:
        """Worked out in fp32 whatever the weights are, since most CPUs multiply bf16 slowly."""
        wide = {name: param.float() for name, param in self._params.items()}
        loss: Tensor = functional_call(self._model, wide, passages)
        return loss

    def train(self, passages: Tensor) -> float:
        self._optimizer.zero_grad()
        loss = self._loss(passages)
        loss.backward()
        start = perf_counter()
        self._optimizer.step()
        self.step_seconds.append(perf_counter() - start)
        return loss.item()

    @torch.no_grad()
    def held_out_loss(self, text: Tensor) -> float:
        return self._loss(next(batches(text, 1, _HELD_OUT_PASSAGES))).item()

    def memory_bytes(self) -> int:
        """Of the weights, their gradients and the optimizer's state."""
        return 2 * sum(p.nbytes for p in self._params.values()) + state_bytes(self._optimizer)
