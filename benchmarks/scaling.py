"""Whether cost follows the job: each of four jobs at its size, and at about ten times that.

Every size has a process of its own, and every step has new gradients. Peak memory needs Linux.
"""

import argparse
import ctypes
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

import hoststep
from hoststep._cli import machine, terminal
from hoststep._cli.bench.workload import Habits, Workload
from hoststep.deepspeed import cpu_adam

NAMED_ROWS = 16384

# A job takes a size. It gives a function that renews the gradients, and one that takes a step.


def sparse_tensors(tensors):
    workload = Workload([(64, 8)] * tensors, torch.float32, Habits(sparse_rows=4))
    return workload.renew_gradients, hoststep.Adagrad(workload.params).step


def column_views(columns):
    os.environ["HOSTSTEP_NUM_THREADS"] = "16"
    params = [column.requires_grad_() for column in torch.randn(8, columns).unbind(1)]

    def renew():
        for param in params:
            param.grad = torch.ones(8)

    return renew, hoststep.AdamW(params).step


def op_calls(tensors):
    workload, steps = Workload([(64,)] * tensors, torch.float32), count(1)
    rows = [(param, torch.zeros(64), torch.zeros(64)) for param in workload.params]
    cpu_adam.create_adam(0)

    def step():
        head = 0, next(steps), 1e-3, 0.9, 0.999, 1e-8, 0.0, True
        for param, mean, square in rows:
            cpu_adam.adam_update(*head, param.data, param.grad.data, mean, square)

    return workload.renew_gradients, step


def sparse_table(rows, state_dtype=torch.float32):
    workload = Workload([(rows, 64)], torch.float32, Habits(sparse_rows=NAMED_ROWS))
    optimizer = hoststep.SparseAdam(workload.params, state_dtype=state_dtype)
    return workload.renew_gradients, optimizer.step


def sparse_int8_table(rows):
    return sparse_table(rows, torch.int8)


# The title, the job, what its sizes count, and the sizes.
JOBS = {
    "sparse-tensors": ("Adagrad, sparse gradients", sparse_tensors, "tensor", (100, 1000, 10000)),
    "views": ("AdamW, columns of one matrix, 16 threads", column_views, "view", (500, 5000)),
    "ops": ("DeepSpeed's `adam_update`", op_calls, "call", (3000, 5000, 50000)),
    "table": (f"SparseAdam, {NAMED_ROWS:,} rows, fp32 state", sparse_table, "row", (2**17, 2**20)),
    "table-int8": (
        f"SparseAdam, {NAMED_ROWS:,} rows, int8 state",
        sparse_int8_table,
        "row",
        (2**17, 2**20),
    ),
}


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(step):
    """How far resident memory rises during `step`."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", int)
    trim(0)  # Or memory that was freed earlier would hide what the step takes.
    Path("/proc/self/clear_refs").write_text("5")  # Restarts this process's high-water mark.
    before = status_bytes("VmRSS")
    step()
    return status_bytes("VmHWM") - before


def measure(name, size, rounds):
    """The median seconds of a step, and the memory that the first and a later one add."""
    job = JOBS[name][1]
    for function in job(16):  # Imports and compiled code are no cost of the size.
        function()
    renew, step = job(size)
    renew()
    first, times = peak_growth(step), []
    for _ in range(1 + rounds):
        renew()
        start = perf_counter()
        step()
        times.append(perf_counter() - start)
    renew()
    return median(times[1:]), first, peak_growth(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=terminal.positive, default=7)
    parser.add_argument("--shrink", type=terminal.positive, default=1, help="divide sizes by this")
    arguments = parser.parse_args()
    print(machine.headline(machine.summary()), end="\n\n")
    print("| Job | Size | ms a step | us each | First step, peak MB | Later step, peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    context = multiprocessing.get_context("spawn")  # A forked process steps on one thread.
    for name in arguments.job:
        title, _, unit, sizes = JOBS[name]
        for size in (-(-size // arguments.shrink) for size in sizes):
            with ProcessPoolExecutor(1, context) as pool:
                seconds, first, later = pool.submit(measure, name, size, arguments.rounds).result()
            each = seconds / (NAMED_ROWS if unit == "row" else size)
            print(
                f"| {title} | {size:,} {unit}s | {seconds * 1e3:.2f} | {each * 1e6:.2f} "
                f"| {first / 1e6:.1f} | {later / 1e6:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
