import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def _restore_torch_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def without_peer_packages(monkeypatch):
    packages = ("deepspeed", "torchao", "bitsandbytes", "flashoptim")
    for name in [*packages, *sys.modules]:
        if name.partition(".")[0] in packages:
            monkeypatch.setitem(sys.modules, name, None)
