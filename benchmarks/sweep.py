"""Races every peer over sizes from 2^10 to 2^28 elements, and over 1 to 10,000 tensors.

Each run adds its points to the JSON file, then prints everything that the file holds:

    python benchmarks/sweep.py sweep.json --part small --rule AdamW --threads 2
    python benchmarks/sweep.py quick.json --quick
"""

import argparse
import functools
import importlib.util
import json
import math
import os
import tracemalloc
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path

import torch

from hoststep._cli import machine, terminal
from hoststep._cli.bench import compiled, peers
from hoststep._cli.bench.cases import Case, our_optimizer
from hoststep._cli.bench.race import race
from hoststep._cli.bench.workload import Workload
from hoststep._cli.demo.training import state_bytes

# Each point is a number of tensors, and the elements in each.
PARTS = {
    "small": [(1, 2**power) for power in range(10, 20, 2)],
    "large": [(1, 2**power) for power in range(20, 30, 2)],
    "counts": [(10**power, 4096) for power in range(5)],
}
QUICK = {"rule": ["AdamW"], "part": ["small", "large"], "most_elements": 2**26, "no_compile": True}
ROOM_FOR_ALL_PEERS = 2**26
LINEAR = 1.15
"""The greatest exponent that counts as linear growth."""


def skip_repeated_cpu_probes():
    """DeepSpeed spends a second on this in each optimizer's constructor."""
    if importlib.util.find_spec("cpuinfo"):
        import cpuinfo

        cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)


def race_within_memory(case, rounds):
    """On the largest tensors, the peers meet hoststep one at a time."""
    if sum(map(math.prod, case.shapes)) <= ROOM_FOR_ALL_PEERS or not case.rivals:
        return race(case, rounds)
    heats = [race(replace(case, rivals=[rival]), rounds) for rival in case.rivals]
    closest = min(heats, key=lambda heat: heat["speed_up"] or math.inf)
    for heat in heats:
        if heat is not closest:
            closest["contenders"] += [row for row in heat["contenders"] if row["role"] == "peer"]
            closest["absent"] |= heat["absent"]
    return closest


def optimizer_memory(case):
    """The state's tensors, and the peak of Python's heap from construction to the second step."""
    workload = Workload(case.shapes, case.dtype)
    assert workload.params  # Made before the count starts.
    tracemalloc.start()
    optimizer = our_optimizer(case.rule, workload)
    optimizer.step()
    optimizer.step()
    heap = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return state_bytes(optimizer) + heap


def measure(rule, threads, part, tensors, size, arguments):
    os.environ["HOSTSTEP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    case = Case(part, f"{tensors} x {size}", rule, [(size,)] * tensors, peers.plain(rule))
    case = case if arguments.no_compile else case.with_compiled_peer()
    with terminal.chatter_to_stderr():
        result = race_within_memory(case, arguments.rounds)
    series = "counts" if part == "counts" else "sizes"
    labels = {"series": series, "rule": rule, "threads": threads}
    return labels | result | {"memory_bytes": optimizer_memory(case)}


def place(point):
    return point["series"], point["rule"], point["threads"], point["elements"]


def our_seconds(point):
    return point["contenders"][0]["seconds"]


def growth(points, quantity):
    """The exponent between the two largest points, where fixed costs and caches matter least."""
    small, large = points[-2:]
    exponent = math.log(quantity(large) / quantity(small), large["elements"] / small["elements"])
    return f"n^{exponent:.2f} ({'at most' if exponent <= LINEAR else 'WORSE THAN'} linear)"


def show(points):
    console = terminal.console()
    for (series, rule, threads), members in groupby(points, lambda point: place(point)[:3]):
        members = list(members)
        console.print(f"\n{rule}, {series}, threads: {threads}", style="bold")
        numbers = ["speed-up", "ms", "GB/s", "of bytes-only", "memory / element"]
        table = terminal.table(["tensors x size", "fastest peer"], numbers)
        for point in members:
            table.add_row(
                point["title"],
                point["fastest_peer"] or "none",
                f"{point['speed_up']:.2f}" if point["speed_up"] else "",
                f"{our_seconds(point) * 1e3:.3f}",
                f"{point['contenders'][0]['gb_per_s']:.1f}",
                f"{point['share_of_limit']:.0%}",
                f"{point['memory_bytes'] / point['elements']:.2f}",
            )
        console.print(table)
        if len(members) > 1:
            time, memory = (
                growth(members, our_seconds),
                growth(members, lambda p: p["memory_bytes"]),
            )
            console.print(f" Time grows as {time}, memory as {memory}.")
        for name, reason in {k: v for p in members for k, v in p["absent"].items()}.items():
            console.print(f" {name} did not run: {reason}")
    show_losses(console, points)


def show_losses(console, points):
    rows = [(p, row) for p in points for row in p["contenders"] if row["role"] == "peer"]
    losses = [(point, row) for point, row in rows if row["ratio"] < 1]
    console.print(f"\nA peer is faster in {len(losses)} of {len(rows)} pairings.", style="bold")
    for point, row in losses:
        low, high = row["ratio_quartiles"]
        console.print(
            f" {point['rule']}, {point['title']}, threads: {point['threads']}: {row['name']} takes "
            f"{row['ratio']:.2f} of our time (quartiles {low:.2f}-{high:.2f})"
        )


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", type=Path, help="JSON to create or add to")
    add("--part", nargs="*", choices=PARTS, default=list(PARTS), help="none: only print the file")
    add("--rule", nargs="+", choices=compiled.RULES, default=list(compiled.RULES))
    add("--threads", nargs="+", type=terminal.positive, default=[1, 2])
    add("--rounds", type=terminal.positive, default=7)
    add("--most-elements", type=terminal.positive, default=2**28, help="leave out larger points")
    add("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    add("--quick", action="store_true", help="only AdamW, torch fused, DeepSpeed, sizes to 2^26")
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    return parser.parse_args()


def main():
    arguments, host = parse_arguments(), machine.summary()
    skip_repeated_cpu_probes()
    saved = json.loads(arguments.file.read_text())["points"] if arguments.file.exists() else []
    points = {place(point): point for point in saved}
    for rule, threads, part in product(arguments.rule, arguments.threads, arguments.part):
        for tensors, size in PARTS[part]:
            if tensors * size <= arguments.most_elements:
                point = measure(rule, threads, part, tensors, size, arguments)
                points[place(point)] = point
                document = {"machine": host, "points": sorted(points.values(), key=place)}
                arguments.file.write_text(json.dumps(document, indent=1))
    show(sorted(points.values(), key=place))


if __name__ == "__main__":
    main()
