"""Fine-tunes distilgpt2 briefly with Prodigy, AdamWScheduleFree and CAME, and with their packages.

    python benchmarks/follows_packages.py

Both sides see the same batches of the Python language reference, in fp32 and with no dropout. It
needs transformers, prodigyopt, schedulefree and came-pytorch, and downloads the model.
"""

import argparse
import importlib

import torch
from finetune_formats import MODEL, loss_on, token_rows
from training_study import print_table
from transformers import AutoModelForCausalLM

STEPS, BATCH, CONTEXT, HELD_OUT_ROWS = 12, 2, 32, 8
TOLERANCE = 1e-3
RUNS = {
    "Prodigy": ("prodigyopt", {"weight_decay": 0.01}),
    "AdamWScheduleFree": ("schedulefree", {"lr": 1e-4, "weight_decay": 0.01, "warmup_steps": 2}),
    "CAME": ("came_pytorch", {"lr": 2e-6, "weight_decay": 0.01}),
}


def fine_tune(kind, options):
    """The held-out loss before, each step's loss, and the held-out loss after."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    optimizer = kind(model.parameters(), **options)
    has_modes = hasattr(optimizer, "train")

    @torch.no_grad()
    def held_out_loss():
        return loss_on(model, token_rows("test")[:HELD_OUT_ROWS, : CONTEXT + 1]).item()

    losses = [held_out_loss()]
    if has_modes:
        optimizer.train()
    for rows in token_rows("train")[: STEPS * BATCH, : CONTEXT + 1].split(BATCH):
        loss = loss_on(model, rows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if has_modes:
        optimizer.eval()
    return torch.tensor([*losses, held_out_loss()]), optimizer.param_groups[0].get("d")


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    argparse.ArgumentParser(description=__doc__, formatter_class=formatter).parse_args()
    torch.set_num_threads(1)
    table, gaps = [], []
    for name, (package, options) in RUNS.items():
        (ours, d), (theirs, their_d) = (
            fine_tune(getattr(importlib.import_module(module), name), options)
            for module in ("hoststep", package)
        )
        gaps.append((ours - theirs).abs().max().item())
        held_out = (f"{loss:.4f}" for loss in (ours[0], ours[-1], theirs[-1]))
        table.append([name, *held_out, f"{gaps[-1]:.0e}"])
        if d is not None:
            print(f"{name}'s d: {d:.4e}, and in {package} {their_d:.4e}")
    print_table(["Optimizer", "Before", "After", "With its package", "Largest gap"], table)
    if not all(gap <= TOLERANCE for gap in gaps):
        raise SystemExit(f"a loss differs from its package's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
