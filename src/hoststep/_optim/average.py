"""The average of the weights that `ema_decay` keeps: reading it, and lending it to the model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from hoststep._kernels import AVERAGE
from hoststep._optim.base import master_weight
from hoststep._optim.checkpoints import Checkpointing
from hoststep._optim.lending import Loan
from hoststep._placement import shards
from hoststep._placement.checks import check_writable
from hoststep._placement.interrupts import Uninterrupted
from hoststep._state import lookup
from hoststep._state.tensors import StateDict


def _average(param: Tensor, state: StateDict) -> Tensor | None:
    average = lookup.find_average(param, state)
    return None if average is None else average.detach()


def _to_lend(param: Tensor, state: StateDict, _: Mapping[str, Any]) -> Tensor | None:
    if (average := _average(param, state)) is None:
        return None
    if not shards.same_sharding(average, param):
        raise ValueError(f"state {AVERAGE!r} must be sharded as the weight is")
    check_writable(shards.local(param))
    return shards.local(average)


class Averaging(Checkpointing):
    def ema_weights(self) -> list[Tensor]:
        """Copies of the averages that `ema_decay` keeps, in parameter order.

        A parameter that has none, as before its first step, gives its master weight.
        """

        def copy(param: Tensor, state: StateDict, options: Mapping[str, Any]) -> Tensor:
            average = _average(param, state)
            return master_weight(param, state, options) if average is None else average.clone()

        self._require_average()
        return self._each(copy)

    def _require_average(self) -> None:
        decays = (group.get("ema_decay") for group in self.param_groups)
        states = (state for state in self.state.values() if isinstance(state, dict))
        if all(decay is None for decay in decays) and not any(AVERAGE in state for state in states):
            raise RuntimeError("there is no average of the weights; pass ema_decay to keep one")

    @contextlib.contextmanager
    def ema_applied(self, model: nn.Module | None = None) -> Iterator[None]:
        """Inside the block the weights hold their averages. After it they have their own bits,
        dtype and device again. With `model`, so have its buffers, such as BatchNorm's statistics.
        """
        if not (model is None or isinstance(model, nn.Module)):
            raise TypeError(f"ema_applied() takes the model itself, not a {type(model).__name__}")

        def restore() -> None:
            with Uninterrupted():
                if self._holds_average:
                    self._holds_average = False
                    loan.end()

        with self._lock, contextlib.ExitStack() as leaving:
            self._require_average()
            self._refuse_under_average("ema_applied()")
            pairs = zip(weights := self._weights(), self._each(_to_lend), strict=True)
            loan = Loan({w: average for w, average in pairs if average is not None}, weights, model)
            leaving.callback(restore)  # In case a signal stops the other before it holds them back.
            try:
                self._holds_average = True
                loan.begin()
                yield
            finally:
                restore()

    @contextlib.contextmanager
    def _with_own_weights(self, action: str) -> Iterator[None]:
        with self._lock:  # Another thread's block ends first.
            if self._holds_average:
                raise RuntimeError(
                    f"{action} inside ema_applied() would take the averages for the weights that "
                    "are being trained; do it after the block"
                )
            yield

    def state_dict(self, *, portable: bool = False) -> dict[str, Any]:
        with self._with_own_weights("saving the optimizer"):
            return super().state_dict(portable=portable)

    def __getstate__(self) -> dict[str, Any]:
        with self._with_own_weights("copying the optimizer"):
            return super().__getstate__()

    def master_weights(self) -> list[Tensor]:
        with self._with_own_weights("master_weights()"):
            return super().master_weights()

    def share_memory(self) -> None:
        with self._with_own_weights("share_memory()"):
            super().share_memory()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._with_own_weights("loading a checkpoint"):
            super().load_state_dict(state_dict)
