"""The examples, run as users run them."""

import re
import runpy
from pathlib import Path

import pytest

from tests.tools import LOOPBACK, python

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.exhaustive
def test_fsdp2_learns_and_resumes_on_fewer_ranks(tmp_path):
    def losses(ranks, steps):
        torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
        script = EXAMPLES / "fsdp2.py", "--steps", str(steps), "--checkpoint", tmp_path / "run"
        output = python(*torchrun, "--nproc-per-node", str(ranks), *script, **LOOPBACK)
        return {int(n): float(loss) for n, loss in re.findall(r"step (\d+)  loss (\S+)", output)}

    first = losses(2, 10)
    assert first[10] < first[1] - 1
    assert losses(1, 1)[11] < first[1] - 1


@pytest.mark.exhaustive
def test_trainer_lowers_distilgpt2s_held_out_loss():
    pytest.importorskip("transformers")
    output = python(EXAMPLES / "trainer_distilgpt2.py", "--steps", "3")
    before, after = re.search(r"held-out loss: (\S+) before, (\S+) after", output).groups()
    assert float(after) < float(before) - 0.05


@pytest.mark.exhaustive
def test_zero_offload_learns():
    pytest.importorskip("deepspeed")
    output = python(EXAMPLES / "zero_offload.py", DS_ACCELERATOR="cpu", **LOOPBACK)
    first, *_, last = map(float, re.findall(r"^step +\d+  loss (\S+)", output, re.MULTILINE))
    assert last < 0.2 * first


@pytest.mark.parametrize("name", ["cautious_adamw", "ademamix", "soap", "recommender"])
def test_a_small_example_learns(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    output = capsys.readouterr().out
    before, after = re.search(r"held-out loss: (\S+) before, (\S+) after", output).groups()
    assert float(after) < 0.2 * float(before)
