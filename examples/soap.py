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
    torch.manual_seed(0)
    inputs = torch.randn(2048, 16)
    targets = torch.tanh(inputs @ torch.randn(16, 4) / 3)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 4))
    optimizer = SOAP(model.parameters(), lr=1e-2)

    def loss_on(rows):
        return torch.nn.functional.mse_loss(model(inputs[rows]), targets[rows])

    held_out = torch.arange(1792, 2048)
    before = loss_on(held_out).item()
    for _ in range(150):
        loss_on(torch.randint(1792, (64,))).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"held-out loss: {before:.4f} before, {loss_on(held_out).item():.4f} after")


if __name__ == "__main__":
    main()
