"""Times one case's contenders in turn, round after round, in one process."""

import gc
from collections.abc import Mapping
from itertools import count
from statistics import fmean, median
from time import perf_counter
from typing import Any

from hoststep._cli.bench.bytes_only import BytesOnly
from hoststep._cli.bench.cases import Case
from hoststep._cli.bench.workload import Prepared, Step, Workload
from hoststep._cli.terminal import describe

OURS, BYTES_ONLY = "hoststep", "bytes-only loop"
_BEYOND_CACHES = 1 << 29
"""A step that moves this many bytes gains nothing from what the step before left in the cache."""
_SHORTEST_SAMPLE = 0.02
"""In seconds, with what is done off the clock."""
_DRAWS_A_ROUND = 1 << 20
_SLOW_STEP, _SLOW_ROUNDS = 1.0, 3


def _seconds(step: Step) -> float:
    start = perf_counter()
    step()
    return perf_counter() - start


class Runner:
    """Gives a contender new gradients before each step, off the clock."""

    def __init__(self, workload: Workload, step: Step, role: str, warm_up_steps: int = 2) -> None:
        self._workload, self.role = workload, role
        self._step = step if isinstance(step, Prepared) else Prepared(lambda: None, step)
        self.samples: list[float] = []
        # The first step compiles, and makes the state.
        self.warm_up_seconds = [self._timed(None) for _ in range(warm_up_steps)][-1]

    def _timed(self, draw: int | None) -> float:
        self._workload.renew_gradients(draw)
        self._step.prepare()
        return _seconds(self._step.run)

    def sample(self, number: int, cache_matters: bool) -> None:
        """In a round, every contender meets the same draws in the same order."""
        draws = count(number * _DRAWS_A_ROUND)
        if cache_matters:
            self._timed(next(draws))  # So that it finds the cache as it left it, not a rival.
        end = perf_counter() + _SHORTEST_SAMPLE
        times = [self._timed(next(draws))]
        while perf_counter() < end:
            times.append(self._timed(next(draws)))
        self.samples.append(fmean(times))


def take_turns(runners: list[Runner], rounds: int, cache_matters: bool) -> None:
    for number in range(rounds):
        first = number % len(runners)
        order = runners[first:] + runners[:first]
        # Rotation alone would give each contender the same predecessor every time.
        for runner in order[:: -1 if number // len(runners) % 2 else 1]:
            if number < _SLOW_ROUNDS or runner.warm_up_seconds < _SLOW_STEP:
                runner.sample(number, cache_matters)


def _rows(runners: Mapping[str, Runner], moved: int) -> list[dict[str, Any]]:
    rows = []
    for name, runner in runners.items():
        pairs = zip(runner.samples, runners[OURS].samples, strict=False)
        ratios = sorted(theirs / ours for theirs, ours in pairs)
        seconds, quarter = median(runner.samples), len(ratios) // 4
        rows.append(
            {
                "name": name,
                "role": runner.role,
                "rounds": len(ratios),
                "seconds": seconds,
                "gb_per_s": moved / seconds / 1e9,
                "ratio": median(ratios),
                "ratio_quartiles": [ratios[quarter], ratios[-1 - quarter]],
            }
        )
    return rows


def race(case: Case, rounds: int) -> dict[str, Any]:
    """A ratio is a contender's time over hoststep's in the same round."""
    gc.collect()  # Optimizers are in cycles, and the last race's hold gigabytes.
    workload = Workload(case.shapes, case.dtype, case.habits)
    optimizer = case.optimizer(workload)
    runners = {OURS: Runner(workload, optimizer.step, "ours", case.warm_up_steps)}
    floor = BytesOnly(optimizer, two_passes=case.rule in ("Lamb", "Adafactor"))
    runners[BYTES_ONLY] = Runner(workload, Prepared(floor.prepare, floor.step), "floor")
    absent = {}
    for rival in case.rivals:
        try:
            step = rival.build(workload)
            runners[rival.name] = Runner(workload, step, rival.role, case.warm_up_steps)
        except Exception as error:  # Peers import and compile, and fail in every way.
            absent[rival.name] = describe(error)
    take_turns(list(runners.values()), rounds, floor.bytes < _BEYOND_CACHES)

    rows = _rows(runners, floor.bytes)
    peers = {row["name"]: row["ratio"] for row in rows if row["role"] == "peer"}
    fastest = min(peers, key=peers.__getitem__, default=None)
    return {
        "name": case.name,
        "title": case.title,
        "tensors": len(case.shapes),
        "elements": floor.elements,
        "bytes": floor.bytes,
        "fastest_peer": fastest,
        "speed_up": peers.get(fastest),
        "share_of_limit": rows[1]["ratio"],
        "contenders": rows,
        "absent": absent,
    }
