"""A step worked out for one set of parameters. Later steps check that it still fits."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from operator import is_, itemgetter
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from hoststep._kernels import noise_scalars
from hoststep._launch import Launch, Task, sharding
from hoststep._launch.norm import NormPass
from hoststep._optim import planning, undo
from hoststep._optim.batch import Batch
from hoststep._optim.counters import Counters
from hoststep._optim.entry import Entry, raw_gradient
from hoststep._optim.settings import Settings
from hoststep._optim.storage import BLOCK_LAYOUT_KEY, ORDINAL_KEY, State, States, raw
from hoststep._optim.undo import Undo
from hoststep._placement.offload.pipeline import Offload

_STEP = itemgetter("step")


def _getter(keys: Sequence[str]) -> Callable[[Any], Sequence[Tensor]]:
    return itemgetter(*keys) if len(keys) > 1 else lambda state: [state[key] for key in keys]


def _bytes_in(states: Sequence[State]) -> int:
    return sum(v.nbytes for state in states for v in state.values() if isinstance(v, Tensor))


def _layout_stamps(states: Sequence[State]) -> list[tuple[int, int]]:
    """torch.distributed.checkpoint loads in place, and may bring another sharding's blocks."""
    return [(id(s[BLOCK_LAYOUT_KEY]), s[BLOCK_LAYOUT_KEY]._version) for s in states]


class Plan:
    """Making one checks everything and changes nothing. `run` then cannot fail on bad input."""

    def __init__(
        self,
        batch: Batch,
        settings: list[Settings],
        all_state: States,
        offload: Offload | None,
        last_step: Undo | None,
    ) -> None:
        options = settings[0].options
        self._identity = batch.identity, [group.shape for group in settings]
        self._offload, self._undo = offload, options["undo"]
        self.entries, self._changes = entries, changes = planning.make_entries(
            batch, settings, all_state
        )
        self._names = names = [entry.name for entry in entries]
        self._states = [entry.state for entry in entries]
        self._reusable = not any(grad.is_sparse for grad in batch.grads)
        coming = [state | changes.get(id(state), {}) for state in self._states]

        weights = batch.params
        grads = list(planning.dense_gradients(entries, batch.grads, offload is not None))
        if offload:
            weights, grads = offload.mirror(names, weights, grads, True, _bytes_in(coming))
        given = weights + (grads if offload else batch.grads)
        grads = list(map(raw_gradient, weights, grads))
        self._plain = all(map(is_, [*map(raw, weights), *grads], given))
        if self._undo and not offload:
            undo.choose_traders(entries, coming)
        self.traders = [entry for entry in entries if entry.trades]

        self._gathered: list[tuple[Entry, list[Tensor]]] = []
        cohorts: dict[tuple[Any, ...], int] = {}
        tasks: list[Task] = []
        for entry, weight, grad, state in zip(entries, weights, grads, coming, strict=True):
            written = entry.written(weight, state)
            if entry.rows is not None:
                written = [tensor.detach()[entry.rows] for tensor in written]
                self._gathered.append((entry, written))
            ordinal, group = state.get(ORDINAL_KEY, 0), settings[entry.group]
            task = planning.make_task(entry, written, grad, ordinal, group, last_step)
            if offload:
                task = task._replace(stages=offload.stages(entry.param, not task.kernel.sums))
            key = entry.group, task.kernel, state["step"].item(), entry.repeat
            tasks.append(task._replace(cohort=cohorts.setdefault(key, len(cohorts))))
        self._launch = Launch(tasks)

        splits = [sharding.split_of(param) for param in batch.params]
        measured = options["max_grad_norm"] is not None or options["skip_nonfinite"]
        self.norm = NormPass(names, grads, splits) if measured else None
        self._sums = any(task.kernel.sums for task in tasks)
        across_ranks = self._sums and any(splits)
        self._combine = partial(sharding.add_across_ranks, splits) if across_ranks else None
        self._cohorts = [(group, "seed_low" in kernel.scalars) for group, kernel, _, _ in cohorts]
        self._counters = Counters(
            list(map(_STEP, coming)), [t.cohort for t in tasks], [e.repeat for e in entries]
        )
        self._getters = [_getter([b.name for b in entry.storage.buffers]) for entry in entries]
        # Alike entries, the usual case, are gathered a column at a time, with no Python loop.
        storages = {entry.storage for entry in entries}
        alike = len(storages) == 1 and not self._undo
        self._columns = [itemgetter(b.name) for b in storages.pop().buffers] if alike else None
        self._backups = [entry.backups for entry in entries]
        blocked = [entry.storage.has_blocks for entry in entries]
        self._blocked = list(compress(self._states, blocked))
        self._layout_stamps = _layout_stamps(list(compress(coming, blocked)))

    def rebind(self, batch: Batch, settings: list[Settings], all_state: States) -> bool:
        """Points the plan at this step's tensors. False if it no longer fits them."""
        identity = batch.identity, [group.shape for group in settings]
        if not self._reusable or self._changes or identity != self._identity:
            return False
        # Hashing a tensor runs Python code, so try the order in which state was made first.
        in_order = len(all_state) == len(self._states) and all(map(is_, all_state, batch.params))
        states = all_state.values() if in_order else map(all_state.get, batch.params)
        if not all(map(is_, states, self._states)):
            return False
        try:
            grads, tensors = self._tensors(batch)
            steps = list(map(_STEP, self._states))
            if self._blocked and _layout_stamps(self._blocked) != self._layout_stamps:
                return False
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            return False  # Planning again names the cause.
        return (
            self._launch.rebind(tensors)
            and (self.norm is None or self.norm.launch.rebind(grads))
            and self._counters.rebind(steps)
        )

    def _tensors(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """The raw gradients, and all of the launch's tensors."""
        weights, grads = batch.params, batch.grads
        if self._offload:
            weights, grads = self._offload.mirror(self._names, weights, grads, rearrange=False)
        if self._plain and self._columns is not None:
            width = 2 + len(self._columns)
            tensors = weights * width
            tensors[0::width], tensors[1::width] = weights, grads
            for column, pick in enumerate(self._columns, 2):
                tensors[column::width] = map(pick, self._states)
            return grads, tensors
        tensors = []
        if self._plain:
            for weight, grad, get, state, backups in zip(
                weights, grads, self._getters, self._states, self._backups, strict=True
            ):
                tensors += (weight, grad, *get(state), *backups)
            return grads, tensors
        grads = list(map(raw_gradient, weights, grads))
        for entry, weight, grad in zip(self.entries, weights, grads, strict=True):
            weight, *rest = entry.written(weight, entry.state)
            tensors += (weight, grad, *rest, *entry.backups)
        return grads, tensors

    def run(
        self, settings: list[Settings], all_state: States, grad_factor: float, clip_factor: float
    ) -> Undo | None:
        """Takes the step. Returns what takes it back, if `undo` is on."""
        upcoming = self._counters.upcoming()
        scalars: list[Mapping[str, float]] = []
        for (group, noisy), step in zip(self._cohorts, upcoming, strict=True):
            options, rule, _ = settings[group]
            numbers = rule.scalars(options, step)
            numbers["grad_factor"] = -grad_factor if options["maximize"] else grad_factor
            numbers["clip_factor"] = clip_factor
            scalars.append(numbers | noise_scalars(options["seed"], step) if noisy else numbers)
        if self._offload:
            self._offload.update(
                lambda stage: self._launch.run(scalars, stage=stage), not self._sums
            )
        else:
            self._launch.run(scalars, combine=self._combine)
        self._counters.advance(upcoming)

        replaced: dict[int, State] = {}
        if self._changes:
            for entry in self.entries:
                if changes := self._changes.pop(id(entry.state), None):
                    replaced[id(entry.state)] = dict(entry.state)
                    entry.state.update(changes)
                    all_state[entry.param] = entry.state
        if self.traders:
            undo.trade(self.traders)
        for entry, rows in self._gathered:
            entry.put(entry.param, rows)
        if self._offload or not self._plain:
            increment_version([entry.param for entry in self.entries])
        return Undo(self.entries, self._counters.counts, replaced) if self._undo else None

    def release(self) -> None:
        self._launch.release()
        self._gathered = []
        if self.norm:
            self.norm.launch.release()
