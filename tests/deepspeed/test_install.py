"""install() changes DeepSpeed for good, so one process of its own tries every case in turn."""

import importlib.util
import sys

import pytest

import hoststep.deepspeed
from tests.tools import python

SCRIPT = """
import sys
from unittest import mock

import pytest
import torch

import hoststep.deepspeed as ours

assert "deepspeed" not in sys.modules

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.comm.torch import TorchBackend
from deepspeed.ops import op_builder
from deepspeed.ops.op_builder.builder import OpBuilder

stock_all_reduce = TorchBackend.inference_all_reduce

for name, value in [("_loaded_ops", None), ("load", lambda self: self.jit_load())]:
    with mock.patch.object(OpBuilder, name, value):
        with pytest.raises(RuntimeError, match=f"_loaded_ops.*{deepspeed.__version__} lacks"):
            ours.install()
assert not OpBuilder._loaded_ops

with mock.patch.object(get_accelerator(), "device_name", lambda: "cuda"):
    ours.install()
assert set(OpBuilder._loaded_ops) == {"cpu_adam", "cpu_lion", "cpu_adagrad"}
assert TorchBackend.inference_all_reduce is stock_all_reduce

ours.install()
ours.install()
assert op_builder.FusedAdamBuilder().load() is ours.fused_adam
assert op_builder.FusedLionBuilder().load() is ours.fused_lion
assert not any("reflow" in name for name in OpBuilder._loaded_ops)

p, g, m, v = torch.ones(3), torch.ones(3), torch.zeros(3), torch.zeros(3)
adam, lion = deepspeed.ops.adam.cpu_adam, deepspeed.ops.lion.cpu_lion
assert adam.create_adam(optimizer_id=0, lr=0.1) == lion.create_lion(optimizer_id=0) == 0
arguments = 0, 1, 0.1, 0.9, 0.999, 1e-8, 0, True, p, g, m, v
for call, expected in [
    (lambda: adam.adam_update(*arguments), 0.9),
    (lambda: adam.adam_rollback(*arguments), 1),
    (lambda: lion.lion_update(0, 1, 0.25, 0.9, 0.99, 0, p, g, m), 0.75),
]:
    assert call() == 0
    assert p.tolist() == pytest.approx([expected] * 3)
assert adam.destroy_adam(0) == lion.destroy_lion(0) == 0

from deepspeed.runtime.zenflow.zenflow_utils import start_optimizer_process

with pytest.raises(NotImplementedError, match="overlap_step"):
    start_optimizer_process(mock.Mock(zf_stage3=True, fp32_partitioned_groups_flat=[]))
p.grad = g
deepspeed.ops.adam.ZenFlowCPUAdam([p], lr=0.25, overlap_step=False).step(1)
assert p.tolist() == pytest.approx([0.5] * 3)
"""


def test_what_install_replaces_and_what_it_leaves(tmp_path):
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs deepspeed")
    python("-c", SCRIPT, DS_ACCELERATOR="cpu", TORCH_EXTENSIONS_DIR=str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_without_deepspeed_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ImportError, match="pip install deepspeed"):
        hoststep.deepspeed.install()
