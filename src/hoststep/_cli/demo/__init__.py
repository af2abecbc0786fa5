"""Train a small transformer with torch's AdamW and with hoststep's, in fp32 and in bf16."""

import argparse
from functools import partial
from statistics import median

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import hoststep
from hoststep._cli import machine, terminal
from hoststep._cli.demo.training import LR, OptimizerFactory, Trainee, batches, read_text

_FUSED = partial(torch.optim.AdamW, fused=True)
_RUNS: dict[str, tuple[OptimizerFactory, torch.dtype]] = {
    "torch, fp32": (torch.optim.AdamW, torch.float32),
    "torch fused, fp32": (_FUSED, torch.float32),
    "hoststep, fp32": (hoststep.AdamW, torch.float32),
    "torch fused, bf16": (_FUSED, torch.bfloat16),
    "hoststep, bf16, int8 state": (partial(hoststep.AdamW, state_dtype=torch.int8), torch.bfloat16),
}
_STEPS = 400
_STEPS_A_REDRAW = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    explanation = f"for each optimizer; default: {_STEPS}"
    parser.add_argument(
        "--steps", type=terminal.positive, default=_STEPS, metavar="N", help=explanation
    )


def run(arguments: argparse.Namespace) -> int:
    console, host = terminal.console(), machine.summary()
    machine.share_threads_with_torch(host)
    text = read_text()
    trainees = {name: Trainee(create, dtype) for name, (create, dtype) in _RUNS.items()}
    weights = trainees["torch, fp32"].weights
    console.print(machine.headline(host))
    console.print(
        f"Training a transformer of {weights:,} weights on Python's reference manual, with AdamW "
        f"at the\nsmall learning rate of fine-tuning, {LR}. Each run has the same start and "
        "batches.\n"
    )
    columns = BarColumn(), MofNCompleteColumn(), "loss {task.fields[loss]:.2f}", TimeElapsedColumn()
    # A thread that redraws would take the GIL in the middle of timed steps.
    with Progress("{task.description}", *columns, console=console, auto_refresh=False) as progress:
        bars = [progress.add_task(n, total=arguments.steps, loss=float("nan")) for n in trainees]
        for step, batch in enumerate(batches(text.training, arguments.steps)):
            # They take turns, so whatever else the machine is doing slows them all alike.
            for bar, trainee in zip(bars, trainees.values(), strict=True):
                progress.update(bar, advance=1, loss=trainee.train(batch))
            if step % _STEPS_A_REDRAW == 0:
                progress.refresh()

    table = terminal.table([""], ["held-out loss", "optimizer ms a step", "bytes a weight"])
    for name, trainee in trainees.items():
        table.add_row(
            name,
            f"{trainee.held_out_loss(text.held_out):.3f}",
            f"{median(trainee.step_seconds) * 1e3:.3f}",
            f"{trainee.memory_bytes() / weights:.1f}",
        )
    console.print()
    console.print(table)
    console.print(
        "\nLoss is in nats a byte; guessing scores 5.545. Bytes count weights, gradients and state."
        "\nPlain bf16 rounds most updates this small away. hoststep keeps what rounding would lose."
        "\nFor large models, run: hoststep bench"
    )
    return 0
