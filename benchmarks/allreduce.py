"""Times allreduce among ranks of one host, and a DDP iteration.

    python benchmarks/allreduce.py [--ranks 2] [--rounds 15]

Contenders take turns in the same processes, with one thread a rank. Times are medians over the
rounds, and each ratio is the median of the rounds' ratios. DeepSpeed joins if it is installed.
"""

import argparse
import copy
import importlib.util
import os
import secrets
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hoststep.distributed

KIB, MIB = 2**10, 2**20
SIZES = {"4 KiB": 4 * KIB, "256 KiB": 256 * KIB, "4 MiB": 4 * MIB, "64 MiB": 64 * MIB}
TURN_SECONDS = 0.015
DIRECT, BACKEND = "hoststep.distributed.all_reduce", "dist.all_reduce, hoststep"
GLOO, DEEPSPEED = "dist.all_reduce, gloo", "DeepSpeed"


def deepspeed_all_reduce(rank, ranks, run_name):
    # The address and port only name DeepSpeed's segments.
    os.environ.update(
        DS_ACCELERATOR="cpu", LOCAL_SIZE=str(ranks), MASTER_ADDR=run_name, MASTER_PORT="0"
    )
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    ShareMemCommBuilder().load(verbose=False).initialize(ranks, rank)
    dist.barrier()
    return torch.ops.deepspeed.inference_all_reduce_


def seconds_per_call(call, repeats):
    dist.barrier()
    call()  # Lines the ranks up, and warms the caches.
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    slowest = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def take_turns(calls, rounds):
    repeats = {name: max(1, int(TURN_SECONDS / seconds_per_call(calls[name], 2))) for name in calls}
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(seconds_per_call(call, repeats[name]))
    return times


def report(title, times, peers):
    if dist.get_rank() != 0:
        return
    print(f"\n{title:34}{'µs':>10}" + "".join(f"{'over ' + label:>16}" for label in peers))
    for name, own in times.items():
        line = f"  {name:32}{statistics.median(own) * 1e6:10.1f}"
        for peer in peers.values():
            ratios = [theirs / ours for theirs, ours in zip(times[peer], own, strict=True)]
            line += f"{statistics.median(ratios):16.2f}"
        print(line, flush=True)


def time_all_reduce(contenders, rounds):
    ranks = dist.get_world_size()
    for dtype in (torch.float32, torch.bfloat16):
        # DeepSpeed's bf16 sum dies of an illegal instruction without AVX-512.
        if dtype is torch.bfloat16 and torch.backends.cpu.get_cpu_capability() != "AVX512":
            contenders = {name: call for name, call in contenders.items() if name != DEEPSPEED}
        peers = {"gloo": GLOO} | ({"DeepSpeed": DEEPSPEED} if DEEPSPEED in contenders else {})
        for label, size in SIZES.items():
            tensor = torch.empty(size // dtype.itemsize, dtype=dtype)
            for name, all_reduce in contenders.items():
                all_reduce(tensor.fill_(dist.get_rank() + 1))
                assert tensor.eq(ranks * (ranks + 1) // 2).all(), f"{name} gave a wrong sum"
            tensor.zero_()  # Anything else would overflow.
            calls = {name: partial(all_reduce, tensor) for name, all_reduce in contenders.items()}
            report(f"{label} of {dtype}", take_turns(calls, rounds), peers)


def time_ddp(gloo, rounds):
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
    model, batch = torch.nn.Sequential(*layers), torch.randn(16, 1024)

    def iteration_under(group):
        replica = DistributedDataParallel(copy.deepcopy(model), process_group=group)
        optimizer = torch.optim.SGD(replica.parameters(), lr=1e-3)

        def iteration():
            optimizer.zero_grad(set_to_none=False)
            replica(batch).square().mean().backward()
            optimizer.step()

        return iteration

    calls = {"hoststep": iteration_under(None), "gloo": iteration_under(gloo)}
    report("DDP, 8.4M weights, batch of 16", take_turns(calls, rounds), {"gloo": "gloo"})


def run_rank(rank, options, store, run_name):
    torch.set_num_threads(1)
    dist.init_process_group("hoststep", store.as_uri(), rank=rank, world_size=options.ranks)
    gloo = dist.new_group(backend="gloo")
    contenders = {
        DIRECT: hoststep.distributed.all_reduce,
        BACKEND: dist.all_reduce,
        GLOO: partial(dist.all_reduce, group=gloo),
    }
    if importlib.util.find_spec("deepspeed"):
        contenders[DEEPSPEED] = deepspeed_all_reduce(rank, options.ranks, run_name)
    time_all_reduce(contenders, options.rounds)
    time_ddp(gloo, options.rounds)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    run_name = secrets.token_hex(8)
    try:
        with tempfile.TemporaryDirectory() as directory:
            arguments = options, Path(directory, "store"), run_name
            torch.multiprocessing.spawn(run_rank, arguments, nprocs=options.ranks)
    finally:
        for leaked in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{run_name}_*"):
            leaked.unlink()


if __name__ == "__main__":
    main()
