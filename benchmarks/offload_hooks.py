"""What each gradient's hook costs on autograd's thread, and a CPU iteration with the block.

A hook holds the GIL for nearly all of its time, and while it runs no kernel is launched. Its time
is the thread's own CPU time in backward, less that of a backward without hooks.
"""

import argparse
import contextlib
import statistics
import sys
import time
from unittest import mock

import torch

import hoststep
from hoststep._placement.offload import buckets
from hoststep._step import in_backward as block

ELEMENTS = 64
WAYS = {  # The options, and whether the step is inside backward.
    "plain loop": ({}, False),
    "offload": ({"offload": True}, False),
    "release_grads": ({"offload": True, "release_grads": True}, False),
    "step_in_backward()": ({}, True),
    "step_in_backward(), offload": ({"offload": True}, True),
}


def iterate(optimizer, loss, in_backward, around=contextlib.nullcontext):
    """Gives the thread's time in backward."""
    with optimizer.step_in_backward() if in_backward else contextlib.nullcontext(), around():
        start = time.thread_time()
        loss.backward()
        seconds = time.thread_time() - start
    if not in_backward:
        optimizer.step()
        optimizer.zero_grad()
    return seconds


class Hooked:
    """Tiny weights, so that no time goes into their bytes.

    Batches and buckets are scaled with them, to hold as many tensors as with LoRA's 2^15 elements.
    """

    def __init__(self, tensors, options, in_backward):
        self.params = [torch.ones(ELEMENTS, requires_grad=True) for _ in range(tensors)]
        self.optimizer, self.in_backward = hoststep.AdamW(self.params, **options), in_backward

    @mock.patch.object(block, "BATCH_ELEMENTS", block.BATCH_ELEMENTS * ELEMENTS >> 15)
    @mock.patch.object(buckets, "BUCKET_ELEMENTS", (1 << 24) * ELEMENTS >> 15)
    def seconds(self, *around):
        loss = torch.stack([param.dot(param.detach() + 1) for param in self.params]).sum()
        return iterate(self.optimizer, loss, self.in_backward, *around) / len(self.params)

    def calls(self):
        """Of Python and C functions, for each tensor."""
        events = []

        @contextlib.contextmanager
        def counting():
            sys.setprofile(lambda frame, event, _: events.append(event))
            yield
            sys.setprofile(None)

        self.seconds(counting)
        return sum(event.endswith("call") for event in events) / len(self.params)


def report_hooks(tensors, rounds):
    runs = {name: Hooked(tensors, *way) for name, way in WAYS.items()}
    samples = [[run.seconds() for run in runs.values()] for _ in range(rounds + 2)]
    plain, *others = map(min, zip(*samples, strict=True))
    print("| Hook | µs a tensor | Calls a tensor |\n|---|---|---|")
    for (name, run), seconds in zip(list(runs.items())[1:], others, strict=True):
        print(f"| {name} | {(seconds - plain) * 1e6:.1f} | {run.calls():.0f} |")
    print("\nThe target is 15 µs. Without offload, the block's hook includes the update.\n")


def report_iteration(layers, width, rounds):
    def build():
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0)
        model = torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        return model, hoststep.AdamW(model.parameters())

    def seconds(model, optimizer, in_backward):
        start = time.perf_counter()
        iterate(optimizer, model(inputs).square().mean(), in_backward)
        return time.perf_counter() - start

    inputs, runs = torch.randn(32, 1, width), [(*build(), way) for way in (False, True)]
    samples = [[seconds(*run) for run in runs] for _ in range(rounds + 2)][2:]
    plain, inside = map(statistics.median, zip(*samples, strict=True))
    print(
        f"An iteration of {layers} layers of width {width} on the CPU takes {plain * 1e3:.1f} ms,"
    )
    print(f"and {inside * 1e3:.1f} with step_in_backward(): {inside / plain:.2f}. The target is 1.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensors", type=int, default=512)
    parser.add_argument("--layers", type=int, default=6, help="0 leaves the iteration out")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    report_hooks(arguments.tensors, arguments.rounds)
    if arguments.layers:
        report_iteration(arguments.layers, arguments.width, arguments.rounds)


if __name__ == "__main__":
    main()
