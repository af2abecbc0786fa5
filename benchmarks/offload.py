"""Times optimizer offload: against its peers on a GPU, and on a simulated device without one.

    python benchmarks/offload.py [--device cuda] [--layers 24] [--width 1024] [--rounds 7]

On a device, each contender trains the same bf16 transformer in a process of its own, so that
memory can be told apart. Exposed time is the iteration's, less that of forward and backward alone.
Extra device memory is the peak, less that of a loop that drops each gradient as it is made.
`--device cpu` only checks that this code runs.
"""

import argparse
import importlib.util
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import offload_simulation
import torch
from memory import peak_bytes
from torch import nn

import hoststep

HYPER = {"lr": 1e-4, "weight_decay": 0.01}
CLIP = 0.01  # Low enough to act at every step.
VOCABULARY, CONTEXT, GIB = 32768, 512, 2**30
OURS, PEERS = "hoststep", ("torchao", "DeepSpeed ZeRO-Offload")


class UnsupportedError(Exception):
    pass


def require(package):
    if importlib.util.find_spec(package) is None:
        raise UnsupportedError("not installed")


class LanguageModel(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        nn.init.normal_(self.embed.weight, std=0.02)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options)
            for _ in range(layers)
        )

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        logits = nn.functional.linear(hidden, self.embed.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def loop(model, optimizer, clip=False):
    def iterate(tokens):
        model(tokens).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        if optimizer:
            optimizer.step()
        model.zero_grad()

    return iterate


def ours(model, clip, folder):
    limit = CLIP if clip else None
    return loop(
        model, hoststep.AdamW(model.parameters(), **HYPER, offload=True, max_grad_norm=limit)
    )


def ours_with_torchs_clipping(model, clip, folder):
    return loop(model, hoststep.AdamW(model.parameters(), **HYPER, offload=True), clip)


def ours_released(model, clip, folder):
    options = {"offload": True, "release_grads": True, "max_grad_norm": CLIP if clip else None}
    return loop(model, hoststep.AdamW(model.parameters(), **HYPER, **options))


def ours_released_with_torchs_clipping(model, clip, folder):
    options = {"offload": True, "release_grads": True}
    return loop(model, hoststep.AdamW(model.parameters(), **HYPER, **options), clip)


def ours_in_backward(model, clip, folder):
    optimizer = hoststep.AdamW(model.parameters(), **HYPER, offload=True)

    def iterate(tokens):
        loss = model(tokens)
        with optimizer.step_in_backward():
            loss.backward()

    return iterate


def torchao(model, clip, folder):
    """It keeps bf16 state and no master weights, so it moves fewer bytes than the others."""
    require("torchao")
    if clip or next(model.parameters()).is_cpu:
        raise UnsupportedError("cannot clip" if clip else "needs a GPU")
    from torchao.optim import CPUOffloadOptimizer

    return loop(model, CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, **HYPER))


def zero_offload(model, clip, folder):
    require("deepspeed")
    device = next(model.parameters()).device
    os.environ.update(DS_ACCELERATOR=device.type, RANK="0", WORLD_SIZE="1")
    os.environ.update(LOCAL_RANK=str(device.index or 0), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import deepspeed

    backend = {"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}[device.type]
    torch.distributed.init_process_group(backend, (folder / "store").as_uri(), rank=0, world_size=1)
    on_gpu = device.type != "cpu"
    config = {
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": CLIP if clip else 0.0,
        "optimizer": {"type": "AdamW", "params": HYPER},
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu", "pin_memory": on_gpu},
            "overlap_comm": on_gpu,
            "reduce_bucket_size": 50_000_000,
        },
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def iterate(tokens):
        engine.backward(engine(tokens))
        engine.step()

    return iterate


def no_offload(model, clip, folder):
    return loop(model, torch.optim.AdamW(model.parameters(), **HYPER, fused=True), clip)


CONTENDERS = {
    OURS: ours,
    "hoststep, clip_grad_norm_": ours_with_torchs_clipping,
    "hoststep, release_grads": ours_released,
    "hoststep, release_grads, clip_grad_norm_": ours_released_with_torchs_clipping,
    "hoststep, step_in_backward": ours_in_backward,
    PEERS[0]: torchao,
    PEERS[1]: zero_offload,
    "no offload (torch fused)": no_offload,
}
ONLY_IF_CLIP_IS = {
    ours_with_torchs_clipping: True,
    ours_released_with_torchs_clipping: True,
    ours_in_backward: False,  # With a norm, it is release_grads.
}


def peak_without_gradients(model, tokens, module):
    def drop(param):
        param.grad = None

    hooks = [param.register_post_accumulate_grad_hook(drop) for param in model.parameters()]
    module.reset_peak_memory_stats()
    model(tokens).backward()
    for hook in hooks:
        hook.remove()
    return module.max_memory_allocated()


def measure(name, clip, arguments):
    """Seconds an iteration and exposed; peak and extra device bytes; and peak host bytes."""
    device = torch.device(arguments.device)
    module, on_gpu = getattr(torch, device.type), device.type != "cpu"
    if on_gpu:
        module.set_device(device.index or 0)
    torch.manual_seed(0)
    with device:
        model = LanguageModel(arguments.layers, arguments.width).bfloat16()
        tokens = torch.randint(VOCABULARY, (arguments.batch, CONTEXT))

    def seconds(iterate, warm_up):
        times = []
        for _ in range(warm_up + arguments.rounds):
            module.synchronize()
            start = time.perf_counter()
            iterate(tokens)
            module.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[warm_up:])

    bare = seconds(loop(model, None), 2)
    floor = peak_without_gradients(model, tokens, module) if on_gpu else 0
    with tempfile.TemporaryDirectory() as folder:
        # Early copies that clipping makes stale stop after four steps.
        whole = seconds(CONTENDERS[name](model, clip, Path(folder)), 5 if clip else 3)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    host = peak_bytes()
    peak = module.max_memory_allocated() if on_gpu else 0
    return whole, whole - bare, peak, peak - floor, host


def compare(arguments):
    context, verdicts = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    print("| Optimizer | Clips | Iteration, ms | Exposed, ms | Device, GiB | Extra, GiB ", end="")
    print("| Host, GiB |\n|---|---|---|---|---|---|---|", flush=True)
    for clip in {"no": [False], "yes": [True], "both": [False, True]}[arguments.clips]:
        exposed = {}
        for name, build in CONTENDERS.items():
            if ONLY_IF_CLIP_IS.get(build, clip) != clip or not re.search(arguments.only, name):
                continue
            with ProcessPoolExecutor(1, context) as process:
                try:
                    result = process.submit(measure, name, clip, arguments).result()
                except UnsupportedError as reason:
                    cells = f"{reason} | | | |"
                except Exception as error:  # Out of memory, or a peer that cannot be built.
                    if name.startswith(OURS):
                        raise
                    cells = f"failed: {repr(error)[:80]} | | | |"
                else:
                    whole, exposed[name], *sizes = result
                    cells = f"{whole * 1e3:.1f} | {exposed[name] * 1e3:.1f} | "
                    cells += " | ".join(f"{size / GIB:.2f}" for size in sizes)
            print(f"| {name} | {'yes' if clip else 'no'} | {cells} |", flush=True)
        peers = [name for name in PEERS if name in exposed]
        if peers and OURS in exposed and arguments.device != "cpu":
            best = min(peers, key=exposed.get)
            verdicts.append(
                f"{'With' if clip else 'Without'} clipping, hoststep's exposed time is "
                f"{exposed[OURS] / exposed[best]:.2f} of {best}'s. The target is 0.5."
            )
    print("", *verdicts, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    found = next((name for name in ("cuda", "xpu") if getattr(torch, name).is_available()), None)
    parser.add_argument("--device", default=found or "simulated", help="cuda, xpu, cpu, simulated")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 64")
    parser.add_argument("--batch", type=int, default=8, help=f"sequences of {CONTEXT} tokens")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="a regular expression for the rows' names")
    parser.add_argument("--clips", choices=["no", "yes", "both"], default="both")
    arguments = parser.parse_args()
    with torch.device("meta"):
        shapes = [p.shape for p in LanguageModel(arguments.layers, arguments.width).parameters()]
    millions = sum(shape.numel() for shape in shapes) / 1e6
    print(f"AdamW, {millions:.0f}M bf16 weights, {torch.get_num_threads()} threads, ", end="")
    print(f"device: {arguments.device}\n", flush=True)
    if arguments.device == "simulated":
        offload_simulation.report(shapes, arguments.rounds, arguments.only)
    else:
        compare(arguments)
        limit = 2 * max(shape.numel() for shape in shapes) / GIB + 0.5
        print(f"With release_grads, the target for extra device memory is {limit:.2f} GiB.")


if __name__ == "__main__":
    main()
