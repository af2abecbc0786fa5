"""Cautious AdamW (Liang et al., arXiv 2411.16085) as a rule, fitting a small network.

python examples/cautious_adamw.py
"""

import math

import torch

import hoststep


@hoststep.optimizer(exp_avg=hoststep.State(), exp_avg_sq=hoststep.State(nonnegative=True))
def CautiousAdamW(weight, grad, state, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
    """AdamW that moves a weight only where the momentum and the gradient agree."""
    beta1, beta2 = betas
    state.exp_avg = torch.lerp(grad, state.exp_avg, beta1)
    state.exp_avg_sq = torch.lerp(grad**2, state.exp_avg_sq, beta2)
    agrees = (state.exp_avg * grad > 0).to(grad.dtype)
    mean = state.exp_avg * agrees / agrees.mean().clamp(min=1e-3)  # The step keeps its size.
    root = state.exp_avg_sq.sqrt() / math.sqrt(1 - beta2**state.step)
    return weight * (1 - lr * weight_decay) - lr / (1 - beta1**state.step) * mean / (root + eps)


def main():
    torch.manual_seed(0)
    inputs = torch.randn(2048, 16)
    targets = torch.tanh(inputs @ torch.randn(16, 4) / 3)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 4))
    optimizer = CautiousAdamW(model.parameters(), lr=1e-2, state_dtype=torch.int8, max_grad_norm=1)

    def loss_on(rows):
        return torch.nn.functional.mse_loss(model(inputs[rows]), targets[rows])

    held_out = torch.arange(1792, 2048)
    before = loss_on(held_out).item()
    for _ in range(300):
        loss_on(torch.randint(1792, (64,))).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"held-out loss: {before:.4f} before, {loss_on(held_out).item():.4f} after")


if __name__ == "__main__":
    main()
