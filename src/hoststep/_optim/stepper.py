"""Takes steps for an optimizer, and remembers what one step leaves for the next."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hoststep._launch import Uninterrupted
from hoststep._optim.batch import Batch
from hoststep._optim.flat_shards import check_flat_shards
from hoststep._optim.plan import Plan
from hoststep._optim.settings import Settings, SettingsReader
from hoststep._optim.storage import States
from hoststep._optim.undo import Undo
from hoststep._placement.offload.pipeline import Offload

_CLIP_EPSILON = 1e-6  # clip_grad_norm_'s.


def _factors(loss_scale: float, norm: float | None, limit: float | None) -> tuple[float, float]:
    """What gradients are multiplied by: first to unscale them, then to clip them."""
    if norm is None or limit is None or norm + _CLIP_EPSILON <= limit:
        return 1 / loss_scale, 1.0
    clip = limit / (norm + _CLIP_EPSILON)
    # Too small a factor would lose its bits in fp32, so the other takes a power of two from it.
    shared = 2.0**-60 if clip < 2.0**-100 else 1.0
    return shared / loss_scale, clip / shared


class Stepper:
    """None of this is saved: a copy or a loaded optimizer starts with a new one."""

    def __init__(self, reader: SettingsReader) -> None:
        self.reader = reader
        self.skipped = False
        self._norm: tuple[float, bool] | None = None
        self._plan: Plan | None = None
        self._plan_before: Plan | None = None
        self._undo: Undo | None = None
        self._can_roll_back = False
        self._offload: Offload | None = None

    @property
    def grad_norm(self) -> Tensor | None:
        if self._norm is None:
            return None
        norm, wide = self._norm
        wide = wide or torch.finfo(torch.float32).max < norm < math.inf
        return torch.tensor(norm, dtype=torch.float64 if wide else torch.float32, device="cpu")

    def _plan_for(self, batch: Batch, settings: list[Settings], state: States) -> Plan:
        if self._plan is None or not self._plan.rebind(batch, settings, state):
            self._plan = None
            check_flat_shards(settings, batch.params)
            self._offload = (self._offload or Offload()) if settings[0].options["offload"] else None
            if self._offload:
                self._offload.retain(chain(state, batch.everyone))
            self._plan = Plan(batch, settings, state, self._offload, self._undo)
        return self._plan

    def step(
        self,
        groups: Sequence[Mapping[str, Any]],
        state: States,
        loss_scale: float,
        overflowed: bool,
    ) -> None:
        """`overflowed` is GradScaler's verdict."""
        settings = self.reader.read(groups)
        if not settings:
            return
        options = settings[0].options
        plan = self._plan_for(Batch(groups), settings, state)
        try:
            norm, limit = None, options["max_grad_norm"]
            if plan.norm:
                if self._offload:
                    self._offload.fetch_all()
                norm = plan.norm.measure() / loss_scale
                overflowed = overflowed or (options["skip_nonfinite"] and not math.isfinite(norm))
            with Uninterrupted():
                if not overflowed:
                    self._undo = plan.run(settings, state, *_factors(loss_scale, norm, limit))
                    # State that trades memory with its backups is back in place every other step.
                    next_plan = self._plan_before if plan.traders else plan
                    self._plan, self._plan_before = next_plan, plan if plan.traders else None
                self.skipped, self._can_roll_back = overflowed, options["undo"]
                self._norm = (
                    None if norm is None else (norm, bool(plan.norm and plan.norm.has_float64))
                )
        finally:
            plan.release()
            if self._offload:
                self._offload.end_step()

    def roll_back(self, state: States) -> None:
        if not self._can_roll_back:
            raise RuntimeError(
                "there is no step to roll back: rollback() needs undo=True, and goes back one "
                "step, taken since the last rollback or load"
            )
        with Uninterrupted():
            if self._undo and not self.skipped:
                self._undo.apply(state)
            self._can_roll_back = False
