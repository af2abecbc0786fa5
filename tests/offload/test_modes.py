"""Schedule-free's `eval()` and `train()`, with weights on a device and their state on the host."""

import torch

from tests.offload.support import on_host, outcome
from tests.optim.catalogue import BF16, bits
from tests.rules.catalogue import BY_NAME, matrices


def test_eval_keeps_its_copy_on_the_host_and_train_gives_back_every_bit(place):
    def run(place, evaluates, **options):
        params = [param.detach().to(place).requires_grad_() for param in matrices(BF16)]
        optimizer, averages = BY_NAME["AdamWScheduleFree"](params, **options), []
        for step in range(4):
            sum((param * param).sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in evaluates:
                optimizer.eval()
                averages = outcome(optimizer)["weights"], bits(on_host(optimizer.master_weights()))
                optimizer.train()
        return outcome(optimizer), averages

    assert run(place, range(4), offload=True) == run(torch.device("cpu"), [3])
