"""AdEMAMix (Pagliardini et al., arXiv 2409.03137) as a rule, with an average of the weights.

python examples/ademamix.py
"""

import math

import torch

import hoststep


@hoststep.optimizer(
    exp_avg_fast=hoststep.State(),
    exp_avg_slow=hoststep.State(narrow=False),  # It would remember rounding noise for too long.
    exp_avg_sq=hoststep.State(nonnegative=True),
)
def AdEMAMix(
    weight,
    grad,
    state,
    *,
    lr=1e-3,
    betas=(0.9, 0.999, 0.9999),
    alpha=5.0,
    warmup_steps=0,
    eps=1e-8,
    weight_decay=0.0,
):
    """AdamW with a second, slow momentum, whose share and memory grow during the warm-up."""
    beta1, beta2, beta3 = betas
    if state.step < warmup_steps:
        progress = state.step / warmup_steps
        alpha = alpha * progress
        beta3 = math.exp(1 / ((1 - progress) / math.log(beta1) + progress / math.log(beta3)))
    state.exp_avg_fast = torch.lerp(grad, state.exp_avg_fast, beta1)
    state.exp_avg_slow = torch.lerp(grad, state.exp_avg_slow, beta3)
    state.exp_avg_sq = torch.lerp(grad**2, state.exp_avg_sq, beta2)
    mean = state.exp_avg_fast / (1 - beta1**state.step) + alpha * state.exp_avg_slow
    root = state.exp_avg_sq.sqrt() / math.sqrt(1 - beta2**state.step)
    return weight - lr * (mean / (root + eps) + weight_decay * weight)


def main():
    torch.manual_seed(0)
    inputs = torch.randn(2048, 16)
    targets = torch.tanh(inputs @ torch.randn(16, 4) / 3)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 4))
    optimizer = AdEMAMix(model.parameters(), lr=5e-3, warmup_steps=300, ema_decay=0.9)

    def loss_on(rows):
        return torch.nn.functional.mse_loss(model(inputs[rows]), targets[rows])

    held_out = torch.arange(1792, 2048)
    before = loss_on(held_out).item()
    for _ in range(300):
        loss_on(torch.randint(1792, (64,))).backward()
        optimizer.step()
        optimizer.zero_grad()
    with optimizer.ema_applied():
        print(f"held-out loss: {before:.4f} before, {loss_on(held_out).item():.4f} after")


if __name__ == "__main__":
    main()
