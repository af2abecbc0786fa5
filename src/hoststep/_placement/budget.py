"""Chooses which offloaded weights keep their state on the device after all."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

_RESOLUTION = 1 << 16
"""The exact search counts a budget in at most this many units."""
_MARGIN = 0.1
"""Of the device's memory: "auto" leaves this much free, for fragments and for other users."""
_STEPS_TO_WATCH = 2
"""The first iteration has no state beside it, and the second may still warm up."""


class Need(NamedTuple):
    """One weight's state."""

    key: int
    device: torch.device
    nbytes: int
    may_leave: bool


def fullest(sizes: Sequence[int], room: float) -> set[int]:
    """The places of the sizes whose sum comes nearest to `room` without passing it."""
    if sum(sizes) <= room:
        return set(range(len(sizes)))
    unit = max(math.gcd(*sizes), int(room) // _RESOLUTION, 1)
    units = [-(-size // unit) for size in sizes]
    sums, within = [1], (2 << max(int(room), 0) // unit) - 1
    for size in units:  # Bit n says that some of the sizes so far add up to n units.
        sums.append((sums[-1] | sums[-1] << min(size, within.bit_length())) & within)
    chosen, left = set(), sums[-1].bit_length() - 1
    for place in reversed(range(len(sizes))):
        if not sums[place] >> left & 1:
            chosen.add(place)
            left -= units[place]
    room -= sum(sizes[place] for place in chosen)
    for place in sorted(set(range(len(sizes))) - chosen, key=lambda place: -sizes[place]):
        if sizes[place] <= room:  # Rounding up to units has left some room.
            chosen.add(place)
            room -= sizes[place]
    return chosen


def memory_of(device: torch.device) -> tuple[float, int]:
    """The bytes that torch could have there in all, and the most that tensors have taken."""
    if device.type == "cpu":
        return math.inf, 0
    module: Any = getattr(torch, device.type)
    free, total = module.mem_get_info(device)
    usable = free + module.memory_reserved(device) - _MARGIN * total
    return usable, module.max_memory_allocated(device)


class Budget:
    """Each device has the whole of `device_budget`. State that may not leave counts first."""

    def __init__(self) -> None:
        self.kept: set[int] = set()
        """The ids of the weights whose state stays, though their group is offloaded."""
        self._needs: dict[torch.device, list[Need]] = {}
        self._room: dict[torch.device, float] = {}
        self._peaks: dict[torch.device, tuple[int, int]] = {}
        """The last peak that was seen, and how much of it was not state."""
        self._steps = 0

    def plan(self, limit: int | str | None, needs: Sequence[Need]) -> None:
        self._needs = defaultdict(list)
        for need in {need.key: need for need in needs}.values():
            self._needs[need.device].append(need)
        self.kept = set()
        for device, own in self._needs.items():
            room = self._room.get(device, 0) if isinstance(limit, str) else limit or 0
            movable = [need for need in own if need.may_leave]
            room -= sum(need.nbytes for need in own if not need.may_leave)
            places = fullest([need.nbytes for need in movable], room) if room > 0 else ()
            self.kept.update(movable[place].key for place in places)

    def _taken(self, device: torch.device) -> int:
        return sum(n.nbytes for n in self._needs[device] if n.key in self.kept or not n.may_leave)

    def watch(self) -> None:
        """For "auto", after each step."""
        self._steps += 1
        changed = False
        for device in self._needs:
            (usable, peak), taken = memory_of(device), self._taken(device)
            seen, others = self._peaks.get(device, (-1, 0))
            # torch's peak is the user's too, so it is never reset. Only a new one tells anything.
            others = max(others, peak - taken) if peak != seen else others
            self._peaks[device] = peak, others
            is_new = device not in self._room
            if self._steps >= _STEPS_TO_WATCH and (is_new or usable - others < taken):
                changed |= self._room.get(device) != usable - others
                self._room[device] = usable - others
        if changed:
            self.plan("auto", [need for own in self._needs.values() for need in own])
