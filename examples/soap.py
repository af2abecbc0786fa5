"""SOAP (Vyas et al., arXiv 2409.11321) as a rule: Adam in the eigenbasis of Shampoo's factors.

The factors and their eigenvectors have neither the weight's shape nor a row's. So they are opaque
state, which only torch calls see.

python examples/soap.py
"""

import math

import torch

import hoststep

OPAQUE = hoststep.State(opaque=True)


@hoststep.torch_call
def rotated(matrix, left_basis, right_basis):
    return left_basis.T @ matrix @ right_basis


@hoststep.torch_call
def rotated_back(matrix, left_basis, right_basis):
    return left_basis @ matrix @ right_basis.T


@hoststep.torch_call(results=2)
def followed(grad, factor, basis, beta, refresh, *, by_column):
    """One side's average of g g^T, and its eigenvectors, which a power iteration keeps up."""
    grad = grad.T if by_column else grad
    product = (1 - beta) * (grad @ grad.T)
    if factor is None:
        return product, torch.linalg.eigh(product).eigenvectors.flip(1)
    factor = beta * factor + product
    return factor, torch.linalg.qr(factor @ basis).Q if refresh else basis


@hoststep.optimizer(
    exp_avg=hoststep.State(),
    exp_avg_sq=hoststep.State(nonnegative=True),
    left=OPAQUE,
    right=OPAQUE,
    left_basis=OPAQUE,
    right_basis=OPAQUE,
)
def SOAP(
    weight, grad, state, *, lr=3e-3, betas=(0.95, 0.95), eps=1e-8, weight_decay=0.01, every=10
):
    """The bases are refreshed once in `every` steps. A weight that is no matrix gets AdamW."""
    (beta1, beta2), t, is_matrix = betas, state.step, weight.dim() == 2
    if is_matrix:
        bases, refresh = (state.left_basis, state.right_basis), t % every == 0
        state.left, state.left_basis = followed(
            grad, state.left, state.left_basis, beta2, refresh, by_column=False
        )
        state.right, state.right_basis = followed(
            grad, state.right, state.right_basis, beta2, refresh, by_column=True
        )
        t = t - 1
        if t == 0:  # The first gradient only gives the bases.
            return weight
    state.exp_avg = torch.lerp(grad, state.exp_avg, beta1)
    mean, turned = (rotated(x, *bases) if is_matrix else x for x in (state.exp_avg, grad))
    state.exp_avg_sq = torch.lerp(turned**2, state.exp_avg_sq, beta2)
    direction = mean / (1 - beta1**t) / (state.exp_avg_sq.sqrt() / math.sqrt(1 - beta2**t) + eps)
    if is_matrix:
        direction = rotated_back(direction, *bases)
    return weight * (1 - lr * weight_decay) - lr * direction


def main():
    """A regression on correlated features, which is where the rotation pays."""
    torch.manual_seed(0)
    mixing = torch.logspace(0, -2, 32)[:, None] * torch.randn(32, 32)
    truth, layer = torch.randn(32, 8) / 8, torch.nn.Linear(32, 8)
    optimizer = SOAP(layer.parameters(), lr=1e-2)

    def loss_on_new_samples(count):
        features = torch.randn(count, 32) @ mixing
        return (layer(features) - features @ truth).square().mean()

    before = loss_on_new_samples(1024).item()
    for _ in range(150):
        optimizer.zero_grad()
        loss_on_new_samples(64).backward()
        optimizer.step()
    print(f"held-out loss: {before:.4f} before, {loss_on_new_samples(1024).item():.4f} after")


if __name__ == "__main__":
    main()
