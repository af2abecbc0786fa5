"""Runs the passes of many weights side by side: one launch a Map, one collective a Combine."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from hoststep._backends import Work, launch
from hoststep._kernels.around import sum_kernel
from hoststep._kernels.passes import Turn
from hoststep._placement import collectives
from hoststep._placement.binding import bind, run_once
from hoststep._step import calls
from hoststep._step.job import Cursor


def read_numbers(tensors: Sequence[Tensor]) -> list[float]:
    """Of scratch tensors with one value each. It waits for their devices just once."""
    numbers: list[float] = _joined(tensors).tolist() if tensors else []
    return numbers


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.view(1).to(tensors[0].device) for tensor in tensors])


class Executor:
    """For one step. `finish` gets the cursors whose last pass has just been launched.

    `pause` is called between torch calls, where no weight is half updated. It may raise.
    """

    def __init__(
        self, finish: Callable[[list[Cursor]], None], pause: Callable[[], None] = lambda: None
    ) -> None:
        self._finish, self._pause = finish, pause
        self._totals: set[Hashable] = set()
        self.shared: dict[tuple[Any, str], float] = {}
        """New values of state that weights share, by its rule or its group, and its name."""

    def run(self, cursors: Sequence[Cursor]) -> None:
        """They are in the same order on every rank."""
        while cursors := [cursor for cursor in cursors if cursor.at < cursor.stop]:
            # A Combine over all weights can refuse the step, so no other weight goes ahead of it.
            ready = [c for c in cursors if c.at < c.job.schedule.alone_from] or cursors
            turns = [cursor.job.schedule.turns[cursor.at] for cursor in ready]
            turn = min(turns)
            taken = [cursor for cursor, own in zip(ready, turns, strict=True) if own is turn]
            if turn is Turn.CALL:
                calls.run(taken := calls.next_batch(taken), self._pause)
            elif turn is Turn.RANKS:
                _combine_ranks(taken)
            elif turn is Turn.WEIGHTS:
                self._add_totals(taken)
                self._check(taken)
            else:
                launch([row for c in taken for row in c.job.rows[c.at]], Work.KERNELS)
            self.advance(taken)

    def advance(self, cursors: Sequence[Cursor]) -> None:
        for cursor in cursors:
            cursor.at += 1
        if done := [cursor for cursor in cursors if cursor.at == len(cursor.job.rows)]:
            launch([cursor.job.row for cursor in done], Work.CELLS)
            self._finish(done)
            for cursor in done:
                cursor.transients, cursor.results = [], {}

    def share(self, slot: Any, state: str, number: float) -> None:
        """Notes one weight's word on the new value of a state that it shares with others."""
        per = slot.group.rule.states[state].per
        owner = slot.group if per == "group" else slot.group.rule
        if (first := self.shared.setdefault((owner, state), number)).hex() != number.hex():
            raise ValueError(
                f"{slot.name}: state.{state} is one number for the whole {per}, but would become "
                f"{number} here, and {first} for an earlier weight"
            )

    def _add_totals(self, cursors: Sequence[Cursor]) -> None:
        members: dict[Hashable, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for cursor in cursors:
            scratch = cursor.job.scratch
            for key, term, name in _combine_of(cursor).totals:
                members[cursor.slot.group.rule, key].append((scratch[term], scratch[name]))
        if self._totals & members.keys():
            raise ValueError("a total() must depend on the same other totals for every weight")
        self._totals.update(members)
        for pairs in members.values():
            terms, targets = zip(*pairs, strict=True)
            total = (joined := _joined(terms)).new_empty(1)
            run_once(bind(sum_kernel(), [joined, total]), {})
            torch._foreach_copy_(targets, [total.view(target.shape) for target in targets])

    def _check(self, cursors: Sequence[Cursor]) -> None:
        """Reads what the host must know before any weight is written."""
        wanted: list[tuple[Cursor, str, str, bool]] = []
        for cursor in cursors:
            wanted += [(cursor, state, name, False) for state, name in _combine_of(cursor).deficits]
            wanted += [(cursor, state, name, True) for state, name in _combine_of(cursor).shared]
        numbers = read_numbers([cursor.job.scratch[name] for cursor, _, name, _ in wanted])
        for (cursor, state, _, is_shared), number in zip(wanted, numbers, strict=True):
            if is_shared:
                self.share(cursor.slot, state, number)
            elif number > 0:
                raise ValueError(
                    f"{cursor.slot.name}: state.{state} is declared nonnegative, but would become "
                    f"{-number:.3g}; leave out nonnegative=True"
                )


def _combine_of(cursor: Cursor) -> Any:
    return cursor.job.schedule.passes[cursor.at]


def _combine_ranks(cursors: Sequence[Cursor]) -> None:
    parts: list[collectives.Part] = []
    counted: dict[Any, list[Cursor]] = defaultdict(list)
    for cursor in cursors:
        combine, (mesh, mesh_dims) = _combine_of(cursor), cursor.slot.split
        placements = cursor.slot.weight.placements
        for name, is_maximum, reduced in combine.partials:
            across = tuple(dim for dim in mesh_dims if placements[dim].dim in reduced)
            parts.append(collectives.Part(cursor.job.scratch[name], mesh, across, is_maximum))
        if combine.counts_gradients:
            counted[cursor.slot.split].append(cursor)
    counts = []
    for (mesh, mesh_dims), members in counted.items():
        counts.append(torch.ones(len(members), dtype=torch.float64, device=members[0].job.device))
        if ghosts := [place for place, cursor in enumerate(members) if cursor.is_ghost]:
            counts[-1][ghosts] = 0
        parts.append(collectives.Part(counts[-1], mesh, mesh_dims))
    collectives.combine(parts)
    for members, found in zip(counted.values(), counts, strict=True):
        if any(cursor.is_ghost for cursor in members):
            for cursor, count in zip(members, found.tolist(), strict=True):
                if not count:  # No rank has a gradient, so it skips the rest and is not finished.
                    cursor.at = len(cursor.job.rows)
