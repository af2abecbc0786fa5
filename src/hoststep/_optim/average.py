"""The average of the weights that `ema_decay` keeps: reading it, and lending it to the model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from hoststep._kernels import AVERAGE
from hoststep._optim.base import BaseOptimizer, master_weight
from hoststep._placement import shards
from hoststep._placement.checks import check_writable
from hoststep._placement.interrupts import Uninterrupted
from hoststep._state import stored
from hoststep._state.tensors import StateDict


def _average(param: Tensor, state: StateDict, _: Mapping[str, Any]) -> Tensor | None:
    fits = getattr(state.get(AVERAGE), "shape", None) == param.shape
    return stored.find_shaped(state, AVERAGE, tuple(param.shape)).detach() if fits else None


class Averaging(BaseOptimizer):
    def ema_weights(self) -> list[Tensor]:
        """Copies of the averages that `ema_decay` keeps, in parameter order.

        A parameter that has none, as before its first step, gives its master weight.
        """
        self._require_average()
        return self._each(
            lambda *found: master_weight(*found) if (a := _average(*found)) is None else a.clone()
        )

    def _require_average(self) -> None:
        decays = (group.get("ema_decay") for group in self.param_groups)
        states = (state for state in self.state.values() if isinstance(state, dict))
        if all(decay is None for decay in decays) and not any(AVERAGE in state for state in states):
            raise RuntimeError("there is no average of the weights; pass ema_decay to keep one")

    @contextlib.contextmanager
    def ema_applied(self) -> Iterator[None]:
        """Inside the block the model holds the averages. After it, the model has its own bits."""

        def prepare(param: Tensor, state: StateDict, options: Mapping[str, Any]) -> Any:
            if (average := _average(param, state, options)) is None:
                return None
            check_writable(shards.local(param))
            return param.detach(), average, param.detach().to(average.device, copy=True)

        def restore() -> None:
            with Uninterrupted():
                for weight, _, own in swaps if self._holds_average else ():
                    check_writable(shards.local(weight))
                    weight.copy_(own)
                self._holds_average = False

        with self._lock, contextlib.ExitStack() as leaving:
            self._require_average()
            self._refuse_under_average("ema_applied()")
            swaps = list(filter(None, self._each(prepare)))
            leaving.callback(restore)  # In case a signal stops the other before it holds them back.
            try:
                self._holds_average = True
                for weight, average, _ in swaps:
                    weight.copy_(average.to(weight.dtype))
                yield
            finally:
                restore()
