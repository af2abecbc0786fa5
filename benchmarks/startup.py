"""What hoststep adds to a script's start, and what one step allocates."""

import argparse
import compileall
import json
import subprocess
import sys
import tracemalloc
from statistics import median

import torch

import hoststep
from hoststep._cli import terminal
from hoststep._cli.bench.workload import Workload

STAGES = ("import torch, build its AdamW", "import hoststep", "build ours, first step")
FRESH_PROCESS = """
from time import perf_counter
marks = [perf_counter()]
import torch
params = [torch.ones(1 << 16, requires_grad=True)]
params[0].grad = torch.ones(1 << 16)
torch.optim.AdamW(params)
marks.append(perf_counter())
import hoststep
marks.append(perf_counter())
hoststep.AdamW(params).step()
marks.append(perf_counter())
print(*(end - start for start, end in zip(marks, marks[1:])))
"""
SIZES = (2**12, 2**24)
OPTIMIZERS = {
    "AdamW": (torch.float32, hoststep.AdamW),
    "Lamb": (torch.float32, hoststep.Lamb),
    "AdamW, bf16, int8 state, clipping, undo": (
        torch.bfloat16,
        lambda params: hoststep.AdamW(params, state_dtype=torch.int8, max_grad_norm=1.0, undo=True),
    ),
    "torch's default AdamW (the control)": (torch.float32, torch.optim.AdamW),
}


def start_up_seconds(runs):
    compileall.compile_dir(hoststep.__path__[0], quiet=1)  # As pip does, but not for a checkout.
    command = [sys.executable, "-c", FRESH_PROCESS]
    samples = [list(map(float, subprocess.check_output(command).split())) for _ in range(runs)]
    seconds = dict(zip(STAGES, map(median, zip(*samples, strict=True)), strict=True))
    return seconds | {"added by hoststep": median(sum(sample[1:]) for sample in samples)}


def allocated_bytes(dtype, create, size):
    """In a step after the first two: all that torch allocates, and the peak of Python's heap."""
    optimizer = create(Workload([(size,)], dtype).params)
    optimizer.step()
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    tracemalloc.start()
    optimizer.step()
    heap = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return heap + sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=terminal.positive, default=5, help="fresh processes to time")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    seconds = start_up_seconds(arguments.runs)
    allocated = {
        name: {size: allocated_bytes(*optimizer, size) for size in SIZES}
        for name, optimizer in OPTIMIZERS.items()
    }

    times = terminal.table(["start-up"], ["seconds"])
    for stage, value in seconds.items():
        times.add_row(stage, f"{value:.3f}")
    sizes = terminal.table(["bytes allocated in a step"], [f"{size:,} elements" for size in SIZES])
    for name, by_size in allocated.items():
        sizes.add_row(name, *(f"{value:,}" for value in by_size.values()))
    terminal.console(stderr=arguments.json).print(times, "", sizes)
    if arguments.json:
        print(json.dumps({"seconds": seconds, "allocated_bytes": allocated}, indent=1))


if __name__ == "__main__":
    main()
