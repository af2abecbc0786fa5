"""Which tensors a step reads and writes, pass by pass."""

from typing import Any

import torch
from torch import Tensor

_EARLIER_READS: dict[str, list[tuple[str, ...]]] = {
    "Adafactor": [("grad", "weight"), ("grad", "variance")],
    "CAME": [("grad",), ("grad", "exp_avg_sq"), ("grad", "exp_avg")],
    "Prodigy": [("grad", "weight", "s", "p0")],
}
"""What each pass reads for its sums, before the one that writes. A weight may lack some of it."""


class Traffic:
    """For one weight. State that has no value for each element or block is left out."""

    def __init__(
        self, rule: str, param: Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> None:
        self.param = param
        self.written = {"weight": param.detach()} | {
            key: value
            for key, value in state.items()
            if isinstance(value, Tensor) and (value.shape == param.shape or "_scales" in key)
        }
        norm = [("grad",)] if group.get("max_grad_norm") is not None else []
        self.earlier_reads = [
            [name for name in names if name == "grad" or name in self.written]
            for names in (*norm, *_EARLIER_READS.get(rule, ()))
        ]
        self.backs_up: bool = group.get("undo", False)
        self.sweeps_twice = rule == "Lamb"
        """Whether one kernel reads the tensor, and then finds it in the cache to write it."""

    @property
    def bytes(self) -> int:
        """With a dense gradient."""
        sizes = {name: tensor.nbytes for name, tensor in self.written.items()}
        written = sum(sizes.values())
        sizes["grad"] = self.param.nbytes
        earlier = sum(sizes[name] for names in self.earlier_reads for name in names)
        last = (written + sizes["grad"]) * (1 + self.sweeps_twice)
        return earlier + last + written * (1 + self.backs_up)


def traffic_of(optimizer: torch.optim.Optimizer, rule: str) -> list[Traffic]:
    return [
        Traffic(rule, param, optimizer.state[param], group)
        for group in optimizer.param_groups
        for param in group["params"]
    ]


def moved(traffic: list[Traffic]) -> tuple[int, int]:
    """The elements that today's gradients cover, and the bytes that a step moves for them."""
    elements = size = 0
    for each in traffic:
        if (grad := each.param.grad) is not None:
            covered = (grad._values() if grad.is_sparse else grad).numel()
            elements, size = elements + covered, size + each.bytes * covered // each.param.numel()
    return elements, size
