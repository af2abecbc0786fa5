"""`train()` and `eval()` of a schedule-free optimizer, which trains at y and is evaluated at x.

x follows from y and z, but rounding keeps y from following from x and z. So in eval mode the
state keeps y's own bits.
"""

import contextlib
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hoststep._optim.base import master_weight
from hoststep._optim.optimizer import HostOptimizer
from hoststep._placement import shards
from hoststep._placement.checks import check_writable
from hoststep._placement.copies import drop_copies
from hoststep._placement.interrupts import Uninterrupted
from hoststep._placement.uncompiled import uncompiled
from hoststep._state import lookup
from hoststep._state.tensors import StateDict, state_device
from hoststep._step import engines

_MODE, _Y = "train_mode", "y"


@dataclass
class _Points:
    """Works out x and y for one weight. They are this rank's shards, where the state lives."""

    param: Tensor
    state: StateDict
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        self.device = state_device(self.param, self.options)
        self.beta1: float = self.options["betas"][0]

    @property
    def has_stepped(self) -> bool:
        return "z" in self.state and float(self.state.get("step", 1)) > 0

    def _stored(self, key: str) -> Tensor:
        found = lookup.find_shaped(self.state, key, tuple(self.param.shape))
        return shards.local(found).to(self.device)

    def _toward_z(self, start: Tensor, fraction: float) -> Tensor:
        return start + fraction * (self._stored("z") - start)  # lerp() rounds as the device likes.

    def copy(self) -> Tensor:
        return self.param.detach().to(self.device, copy=True)

    def x(self) -> Tensor:
        """At full precision."""
        y = master_weight(self.state[_Y], self.state, self.options)
        return self._toward_z(shards.local(y), 1 - 1 / self.beta1)

    def y(self) -> Tensor:
        """Where something else has changed the weight in eval mode, that value counts as x."""
        now = shards.local(self.copy())
        derived = self._toward_z(now, 1 - self.beta1).to(now.dtype)
        if _Y not in self.state:
            return derived
        kept = self._stored(_Y).to(now.dtype)
        return torch.where((now == self.x().to(now.dtype)) | (now == kept), kept, derived)

    def write(self, values: Tensor) -> None:
        shards.local(self.param).detach().copy_(values.to(self.param.dtype))
        torch.autograd.graph.increment_version(self.param)


def _is_saved_by_torch_distributed() -> bool:
    modules = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith("torch.distributed.checkpoint") for name in modules)


class TrainsAndEvaluates(HostOptimizer):
    _needs_own_class = True
    _engine_is_checked = False

    @property
    def _trains(self) -> bool:
        return bool(self.param_groups[0].get(_MODE))

    def _set_mode(self, trains: bool) -> None:
        for group in self.param_groups:
            group[_MODE] = trains

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        trains = bool(self.param_groups) and self._trains
        super().add_param_group(param_group)
        self._set_mode(trains)

    def _points(self) -> dict[Tensor, _Points]:
        """Of the weights that have a z. Other groups may follow other rules."""
        groups = (g for g in self.param_groups if self._class_of(g)._rule is self._rule)
        own = {param for group in groups for param in group["params"]}
        return {p.param: p for p in self._each(_Points) if p.param in own and "z" in p.state}

    @contextlib.contextmanager
    def _switching(self, action: str) -> Iterator[list[_Points]]:
        self._refuse_under_average(action)
        with torch.inference_mode(False), torch.no_grad():
            stepped = [points for points in self._points().values() if points.has_stepped]
            for points in stepped:
                check_writable(shards.local(points.param))
            with Uninterrupted():
                drop_copies(points.param for points in stepped)
                yield stepped

    @uncompiled
    def eval(self) -> None:
        """Puts the average, x, in the model: for evaluation, and for the model that you ship."""
        with self._lock:
            if not self._trains:
                return
            with self._switching("eval()") as stepped:
                for points, y in zip(stepped, [points.copy() for points in stepped], strict=True):
                    points.state[_Y] = y
                self._set_mode(False)
                try:
                    for points in stepped:
                        points.write(points.x())
                except BaseException:  # Memory ran out, and only some weights hold x.
                    self.train()
                    raise

    @uncompiled
    def train(self) -> None:
        """Puts y back in the model, bit for bit, so that steps can go on."""
        with self._lock:
            if self._trains:
                return
            with self._switching("train()") as stepped:
                for points in stepped:
                    points.write(points.y())
                self._set_mode(True)
                self._forget_y()

    def _forget_y(self) -> None:
        for points in self._points().values():
            points.state.pop(_Y, None)

    def _require_train_mode(self, action: str) -> None:
        if not self._trains:
            raise RuntimeError(
                f"{action} needs train mode. Call optimizer.train() before training, and "
                "optimizer.eval() before you evaluate or export the model"
            )

    def _take_step(self, loss_scale: float | Tensor) -> None:
        with self._lock:
            if not self._engine_is_checked:
                engines.refuse_modes(self._rule.name, self._weights())
                self._engine_is_checked = self._trains
            if not (self._trains or engines.is_only_making_state()):
                self._require_train_mode("step()")
            super()._take_step(loss_scale)

    @contextlib.contextmanager
    def step_in_backward(self, **options: Any) -> Iterator[None]:
        self._require_train_mode("step_in_backward()")
        with super().step_in_backward(**options):
            yield

    def rollback(self) -> None:
        with self._lock:
            self._require_train_mode("rollback()")
            super().rollback()

    def master_weights(self) -> list[Tensor]:
        """Copies of the weights at full precision, in parameter order. In eval mode, they are x."""
        with self._lock, torch.no_grad():
            masters, params = super().master_weights(), self._weights()
            evaluated = {} if self._trains else self._points()
            for param, master in zip(params, masters, strict=True):
                if (points := evaluated.get(param)) and points.has_stepped and _Y in points.state:
                    x, now = points.x(), shards.local(points.copy())
                    shards.local(master).copy_(torch.where(now == x.to(now.dtype), x, now))
            return masters

    def state_dict(self, **options: Any) -> dict[str, Any]:
        with self._lock, torch.no_grad(), contextlib.ExitStack() as leaving:
            # torch.distributed.checkpoint loads only the keys that it finds here. So that it can
            # load either mode's checkpoint into either mode, it is always shown a y.
            asked = _is_saved_by_torch_distributed()
            for param, points in self._points().items():
                if (asked or shards.is_sharded(param)) and _Y not in points.state:
                    y = points.copy()
                    if points.has_stepped and not self._trains:
                        shards.local(y).copy_(points.y())
                    points.state[_Y] = y
                    leaving.callback(points.state.pop, _Y)
            saved = super().state_dict(**options)
            for key, state in saved[
                "state"
            ].items():  # It holds the live dicts, which lose their y.
                saved["state"][key] = dict(state) if isinstance(state, dict) else state
            return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._lock:
            super().load_state_dict(state_dict)
            if self._trains:
                self._forget_y()
