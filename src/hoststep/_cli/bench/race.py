"""Times one case's contenders in turn, round after round, in one process."""

import gc
from collections.abc import Mapping
from functools import partial
from itertools import count
from statistics import fmean, median
from time import perf_counter
from typing import Any

from hoststep._cli.bench.bytes_only import BytesOnly, device_copy
from hoststep._cli.bench.cases import Case
from hoststep._cli.bench.traffic import moved, traffic_of
from hoststep._cli.bench.workload import CPU, Prepared, Step, Workload
from hoststep._cli.demo.training import state_bytes
from hoststep._cli.terminal import describe

OURS, BYTES_ONLY, DEVICE_COPY = "hoststep", "bytes-only loop", "device copy"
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
        warm_up = [self._timed(None) for _ in range(warm_up_steps)]
        self.first_seconds = warm_up[0]
        """The first step compiles, and makes the state."""
        self.is_slow = warm_up[-1] >= _SLOW_STEP

    def _timed(self, draw: int | None) -> float:
        self._workload.renew_gradients(draw)
        self._step.prepare()
        if self._workload.device == CPU:
            return _seconds(self._step.run)
        self._workload.synchronize()
        return _seconds(self._run_and_wait)

    def _run_and_wait(self) -> None:
        self._step.run()
        self._workload.synchronize()

    def sample(self, number: int, cache_matters: bool) -> None:
        """In a round, every contender meets the same draws in the same order."""
        draws = count(number * _DRAWS_A_ROUND)
        if cache_matters and not self.is_slow:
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
            if number < _SLOW_ROUNDS or not runner.is_slow:
                runner.sample(number, cache_matters)


def _rows(runners: Mapping[str, Runner], size: int) -> list[dict[str, Any]]:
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
                "first_step_seconds": runner.first_seconds,
                "gb_per_s": size / seconds / 1e9,
                "ratio": median(ratios),
                "ratio_quartiles": [ratios[quarter], ratios[-1 - quarter]],
            }
        )
    return rows


def race(case: Case, rounds: int) -> dict[str, Any]:
    """A ratio is a contender's time over hoststep's in the same round."""
    gc.collect()  # Optimizers are in cycles, and the last race's hold gigabytes.
    new_workload = partial(Workload, case.shapes, case.dtype, case.habits, case.device)
    workload = new_workload()
    optimizer = case.optimizer(workload)
    runners = {OURS: Runner(workload, optimizer.step, "ours", case.warm_up_steps)}
    traffic = traffic_of(optimizer, case.rule)
    if case.memory_bound and case.device == CPU:
        floor = BytesOnly(traffic)
        runners[BYTES_ONLY] = Runner(workload, Prepared(floor.prepare, floor.step), "floor")
    elif case.memory_bound:
        runners[DEVICE_COPY] = Runner(workload, device_copy(traffic), "floor")
    absent = {}
    for rival in case.rivals:
        try:
            theirs = workload if case.shares_weights else new_workload()
            runners[rival.name] = Runner(
                theirs, rival.build(theirs), rival.role, case.warm_up_steps
            )
        except Exception as error:  # Peers import and compile, and fail in every way.
            absent[rival.name] = describe(error)
    take_turns(list(runners.values()), rounds, moved(traffic)[1] < _BEYOND_CACHES)

    elements, size = moved(traffic)
    held = state_bytes(optimizer) + sum(param.nbytes for param in workload.params)
    rows = _rows(runners, size)
    peers = {row["name"]: row["ratio"] for row in rows if row["role"] == "peer"}
    fastest = min(peers, key=peers.__getitem__, default=None)
    return {
        "name": case.name,
        "title": case.title,
        "device": str(case.device),
        "tensors": len(case.shapes),
        "elements": elements,
        "bytes": size,
        "held_bytes_a_weight": held / workload.elements,
        "fastest_peer": fastest,
        "speed_up": peers.get(fastest),
        "share_of_limit": rows[1]["ratio"] if case.memory_bound else None,
        "contenders": rows,
        "absent": absent,
    }
