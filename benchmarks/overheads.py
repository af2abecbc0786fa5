"""What a step costs in Python, on tensors too small for the kernel to matter."""

import argparse
from statistics import median

import torch

import hoststep
from hoststep._cli import terminal
from hoststep._cli.bench.race import Runner, take_turns
from hoststep._cli.bench.workload import Habits, Workload

TENSORS = 448
CASES = {
    "a step of one tensor": (1, Habits()),
    "each further tensor": (TENSORS, Habits()),
    "each tensor, when a random half have gradients": (TENSORS, Habits(half=True)),
    "each tensor, in a group of its own": (TENSORS, Habits(own_groups=True)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=terminal.positive, default=41)
    rounds = parser.parse_args().rounds
    for title, (tensors, habits) in CASES.items():
        workload = Workload([(16,)] * tensors, torch.float32, habits)
        optimizers = {
            "hoststep": hoststep.AdamW(workload.groups()),
            "torch fused": torch.optim.AdamW(workload.groups(), fused=True),
        }
        runners = {name: Runner(workload, o.step, "peer") for name, o in optimizers.items()}
        take_turns(list(runners.values()), rounds, cache_matters=True)
        times = (
            f"{name} {median(r.samples) / tensors * 1e6:.2f} us" for name, r in runners.items()
        )
        print(f"{title}: {', '.join(times)}")


if __name__ == "__main__":
    main()
