"""Under DeepSpeed's ZeRO, which flattens weights, a rule is right or is refused by name."""

import sys
from pathlib import Path

import pytest
import torch

import hoststep.deepspeed
from tests.rules.catalogue import BY_NAME
from tests.rules.test_published_rules import Cautious
from tests.tools import LOOPBACK, python


def main(folder):
    hoststep.deepspeed.install()
    import deepspeed

    def trained(make, stage):
        torch.manual_seed(0)
        model = torch.nn.Linear(5, 4, bias=False)
        optimizer = make(model.parameters())
        config = {"train_batch_size": 3, "zero_allow_untested_optimizer": True}
        config |= {"zero_optimization": {"stage": stage}, "gradient_clipping": 0.0}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for batch in torch.randn(3, 3, 5):
            engine.backward(engine(batch).square().mean())
            engine.step()
        return model.weight

    store = Path(folder, "store").as_uri()
    deepspeed.init_distributed("gloo", init_method=store, rank=0, world_size=1)
    for name in ("NAdam", "Tiger"):
        torch.testing.assert_close(trained(BY_NAME[name], 2), trained(BY_NAME[name], 0))
    refused = {name: BY_NAME[name] for name in ("Adafactor", "Muon", "RowwiseAdagrad")}
    refused |= {"Cautious": Cautious, "ema_decay": lambda p: BY_NAME["SGD"](p, ema_decay=0.9)}
    for name, make in refused.items():
        with pytest.raises(ValueError, match=name):
            trained(make, 2)


@pytest.mark.exhaustive
def test_rules_under_zero(tmp_path):
    pytest.importorskip("deepspeed")
    one_rank = {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "DS_ACCELERATOR": "cpu"}
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    root = Path(__file__).parents[2]
    python("-m", "tests.rules.test_zero", tmp_path, cwd=root, **one_rank, **master, **LOOPBACK)


if __name__ == "__main__":
    main(sys.argv[1])
