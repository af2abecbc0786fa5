"""Peak resident memory of a few steps with clipping on GPT-2's tensors, in bytes a parameter.

It counts weights, gradients, state and temporaries. Each row has a process of its own.
`--beyond-state` gives what rules of several passes take beside weights, gradients and state.
`--training` trains GPT-2 itself instead, with and without `step_in_backward`.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import resource
import statistics
import sys
import time
from functools import partial

import torch

import hoststep
from hoststep._cli import terminal
from hoststep._cli.bench import peers
from hoststep._cli.bench.cases import CASES, our_optimizer
from hoststep._cli.bench.workload import MAX_GRAD_NORM, Workload
from hoststep._cli.demo.training import state_bytes

WEIGHTS = {
    "fp32": (torch.float32, {}),
    "bf16 compensated": (torch.bfloat16, {}),
    "bf16 stochastic": (torch.bfloat16, {"rounding": "stochastic"}),
}
STATES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}
SEVERAL_PASSES = {
    **{rule: partial(our_optimizer, rule) for rule in ("Adafactor", "CAME", "Prodigy")},
    "torch's Adafactor": lambda workload: torch.optim.Adafactor(workload.groups()),
}
STEPS = 3
TOKENS, ITERATIONS, MIB = 128, 9, 2**20


def ours(rule, **options):
    return lambda work: our_optimizer(rule, work, max_grad_norm=MAX_GRAD_NORM, **options).step


def contenders():
    rows = {
        f"AdamW, {weights} weights, {state} state": (dtype, ours("AdamW", state_dtype=kept, **more))
        for weights, (dtype, more) in WEIGHTS.items()
        for state, kept in STATES.items()
    }
    rows["AdamW, bf16 nearest weights, fp32 state"] = (
        torch.bfloat16,
        ours("AdamW", rounding="nearest"),
    )
    rows["AdamW, fp16 compensated weights, fp32 state"] = (torch.float16, ours("AdamW"))
    rows["AdamW, fp32, undo"] = (torch.float32, ours("AdamW", undo=True))
    rows |= {f"{rule}, fp32": (torch.float32, ours(rule)) for rule in ("Adagrad", "Lion", "Lamb")}
    for peer in peers.plain("AdamW", clip=True):
        rows[f"{peer.name}, fp32"] = (torch.float32, peer.build)
    for peer in peers.with_masters("AdamW", clip=True):
        rows[f"{peer.name}, bf16"] = (torch.bfloat16, peer.build)
    return rows


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(name, shapes):
    dtype, build = contenders()[name]
    with terminal.chatter_to_stderr():
        build(Workload([(4096,)], dtype))()  # Imports and compiled code are not a parameter's cost.
        before, workload = peak_bytes(), Workload(shapes, dtype)
        step = build(workload)
        for _ in range(STEPS):
            step()
    return (peak_bytes() - before) / workload.elements


def beyond_state(name, shapes):
    create = SEVERAL_PASSES[name]
    create(Workload([(64, 64), (64,)], torch.float32)).step()  # For imports and compiled code.
    optimizer = create(Workload(shapes, torch.float32))
    before = peak_bytes()
    for _ in range(STEPS):
        optimizer.step()
    return (peak_bytes() - before - state_bytes(optimizer)) / MIB


def tensor_peak(iterate):
    """The most that tensors take during one iteration, beyond what they take between two."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        iterate()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def train(in_backward, shrink):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 50257 // shrink, "n_layer": max(1, 12 // shrink)}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (1, TOKENS))
    optimizer, grads = hoststep.AdamW(model.parameters()), [p.nbytes for p in model.parameters()]

    def iterate():
        start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
            loss.backward()
        if not in_backward:
            optimizer.step()
            optimizer.zero_grad()
        return time.perf_counter() - start

    times = [iterate() for _ in range(ITERATIONS)]
    return {
        "seconds": statistics.median(times[2:]),
        "resident_bytes": peak_bytes(),
        "tensor_bytes": tensor_peak(iterate),
        "target_bytes": 0.9 * (sum(grads) - max(grads)),
    }


def compare_training(shrink, as_json):
    columns = ["iteration, ms", "tensors' rise, MiB", "peak resident, MiB"]
    results, table = {}, terminal.table([""], columns)
    for name, in_backward in (("backward, then step", False), ("step_in_backward", True)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results[name] = found = pool.apply(train, (in_backward, shrink))
        sizes = (f"{found[key] / MIB:.0f}" for key in ("tensor_bytes", "resident_bytes"))
        table.add_row(name, f"{found['seconds'] * 1e3:.0f}", *sizes)
    before, after = results.values()
    saved = {key: (before[key] - after[key]) / MIB for key in before}
    terminal.console(stderr=as_json).print(
        table,
        f"Tensors take {saved['tensor_bytes']:.0f} MiB less at the peak. The target, 90% of the "
        f"gradients less the largest, is {before['target_bytes'] / MIB:.0f}. Resident memory is "
        f"{saved['resident_bytes']:.0f} MiB lower; it includes what malloc has not given back.",
    )
    if as_json:
        print(json.dumps(results, indent=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=terminal.positive, default=1, help="divide sizes by this")
    parser.add_argument("--only", default="", help="only rows whose name contains this")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--beyond-state", action="store_true")
    parser.add_argument("--training", action="store_true", help="needs transformers")
    arguments = parser.parse_args()
    if arguments.training:
        compare_training(arguments.shrink, arguments.json)
        return
    shapes = CASES["gpt2-adamw"].shrunk(arguments.shrink).shapes

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    torch.optim.AdamW([torch.zeros(1)])  # Its slow imports, once for all children.
    rows, job, unit = contenders(), measure, "bytes a parameter"
    if arguments.beyond_state:
        rows, job, unit = SEVERAL_PASSES, beyond_state, "MiB beyond the state"
    results, table = {}, terminal.table([""], [unit])
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in (name for name in rows if arguments.only in name):
            try:
                results[name] = pool.apply(job, (name, shapes))
                table.add_row(name, f"{results[name]:.2f}")
            except ImportError as error:
                table.add_row(f"{name} did not run: {terminal.describe(error)}")
    terminal.console(stderr=arguments.json).print(table)
    if arguments.json:
        print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
