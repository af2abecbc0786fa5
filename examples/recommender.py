"""Matrix factorisation on made-up ratings. A step touches only the rows that its batch names.

python examples/recommender.py
"""

import torch

import hoststep

USERS, ITEMS, WIDTH = 2000, 500, 8


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.users = torch.nn.Embedding(USERS, WIDTH, sparse=True)
        self.items = torch.nn.Embedding(ITEMS, WIDTH, sparse=True)
        self.offset = torch.nn.Parameter(torch.zeros(()))
        for table in (self.users, self.items):
            torch.nn.init.normal_(table.weight, std=0.1)

    def forward(self, users, items):
        return (self.users(users) * self.items(items)).sum(-1) + self.offset


def main():
    torch.manual_seed(0)
    ratings = 0.5 + torch.randn(USERS, 3) @ torch.randn(3, ITEMS) / 2
    pairs = torch.randperm(USERS * ITEMS)
    held_out, training = pairs[:4096], pairs[4096:]

    model = Recommender()
    optimizers = [
        # Users are many, so each gets one number of state. Items can afford Adam's two moments.
        hoststep.RowwiseAdagrad(model.users.parameters(), lr=0.2),
        hoststep.SparseAdam([model.items.weight, model.offset], lr=0.03),
    ]

    def loss_on(batch):
        users, items = batch // ITEMS, batch % ITEMS
        return torch.nn.functional.mse_loss(model(users, items), ratings[users, items])

    before = loss_on(held_out).item()
    for batch in training.split(1024)[:200]:
        loss_on(batch).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    print(f"held-out loss: {before:.4f} before, {loss_on(held_out).item():.4f} after")


if __name__ == "__main__":
    main()
