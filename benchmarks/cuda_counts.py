"""What can be counted of a CUDA step without a GPU, for the `gpu-*` cases of `hoststep bench`.

The real PTX runs in the tests' stand-in for the driver, so run this from a checkout, with a CPU
build of torch on Linux, and requirements/dev.txt. The host's time leaves out the driver's.
"""

import argparse
import fnmatch
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from hoststep._cli import terminal
from hoststep._cli.bench.cases import CASES
from hoststep._cli.bench.workload import Workload, gradients

sys.path.append(str(Path(__file__).parents[1]))
from tests.backends.gpu.machines import simulated
from tests.backends.gpu.toolkit import assemble

MATRIX = (128, 768)
"""Instructions and loads are counted on weights of this shape, which has no tail."""
COLUMNS = {
    "launches": "launches",
    "waits": "waits",
    "same": "bytes sent",
    "moved": "bytes sent if gradients move",
    "microseconds": "host, us",
    "instructions": "PTX instructions an element",
    "wide": "bytes loaded 16 at a time, %",
    "registers": "most registers, sm_90",
}


def warmed_up(case):
    workload = Workload(case.shapes, case.dtype, case.habits, torch.device("cuda", 0))
    optimizer = case.optimizer(workload)
    for _ in range(case.warm_up_steps):
        optimizer.step()
    return workload, optimizer


def on_the_device(case, driver):
    workload, optimizer = warmed_up(replace(case, shapes=[MATRIX] * 2))
    driver.reset_counts()
    optimizer.step()
    driver.synchronize()
    loaded = {width: width * count for width, count in driver.counts.loads.items()}
    return {
        "instructions": driver.counts.instructions / workload.elements,
        "wide": 100 * loaded.get(16, 0) / sum(loaded.values()),
    }


def on_the_host(case, driver, steps):
    """The time is the least of `steps`, less what the stand-in's own calls take."""
    workload, optimizer = warmed_up(case)
    elsewhere = [grad.clone() for grad in gradients(workload.params)]
    driver.reset_counts()
    times = []
    for _ in range(steps):
        start = time.thread_time() - driver.counts.seconds
        optimizer.step()
        times.append(time.thread_time() - driver.counts.seconds - start)
    steady, driver.counts = driver.counts, type(driver.counts)()
    for param, grad in zip(workload.params, elsewhere, strict=True):
        param.grad = grad
    optimizer.step()
    return {
        "launches": steady.launches / steps,
        "waits": steady.waits / steps,
        "same": steady.bytes_to_device / steps,
        "moved": driver.counts.bytes_to_device,
        "microseconds": 1e6 * min(times),
    }


def most_registers(modules):
    with tempfile.TemporaryDirectory() as folder:
        usages = [assemble(text, "sm_90", Path(folder)).values() for text in modules]
    return max(usage.registers for of_module in usages for usage in of_module)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", default="gpu-*", help="a pattern; default: gpu-*")
    parser.add_argument("--steps", type=terminal.positive, default=4)
    parser.add_argument(
        "--shrink", type=terminal.positive, default=384, help="divide sizes by this"
    )
    arguments = parser.parse_args()
    print(f"| Case | {' | '.join(COLUMNS.values())} |\n|---|{'--:|' * len(COLUMNS)}")
    for name in fnmatch.filter(CASES, arguments.cases):
        if CASES[name].memory_bound:
            with simulated() as driver:
                found = on_the_device(CASES[name], driver)
                found["registers"] = most_registers(driver.loaded)
                found |= on_the_host(CASES[name].shrunk(arguments.shrink), driver, arguments.steps)
            cells = (f"{found[key]:,.0f}" for key in COLUMNS)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
