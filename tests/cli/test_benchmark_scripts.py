import json
import re
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import hoststep
from hoststep._cli import main
from hoststep._cli.bench import peers
from hoststep._cli.bench.cases import Case
from tests.tools import linux_only, python

SCRIPTS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")

    return run


@pytest.mark.exhaustive
def test_parts_of_a_sweep_add_up(script, without_peer_packages, tmp_path, monkeypatch, capfd):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "1")  # Undoes the script's own setting afterwards.
    file = tmp_path / "sweep.json"
    quick = "--rule AdamW --threads 1 --rounds 1 --most-elements 5000 --no-compile"
    for part in ("small", "counts"):
        script("sweep.py", file, "--part", part, *quick.split())
    document = json.loads(file.read_text())
    places = [(point["series"], point["elements"]) for point in document["points"]]
    assert places == [("counts", 4096), ("sizes", 1024), ("sizes", 4096)]
    assert all(point["memory_bytes"] > 8 * point["elements"] for point in document["points"])

    for point, ratio in zip(document["points"], (2, 0.5, 2), strict=True):
        point["contenders"][2]["ratio"] = ratio
        point["contenders"][0]["seconds"] = point["elements"] ** 2
    file.write_text(json.dumps(document))
    capfd.readouterr()
    script("sweep.py", file, "--part")
    text = capfd.readouterr().out
    assert "faster in 1 of 3" in text
    assert "1 x 1024, threads: 1: torch fused takes 0.50" in text
    assert "Time grows as n^2.00 (WORSE THAN linear)" in text

    script("plot.py", file, tmp_path / "sweep.svg")
    assert "AdamW, threads: 1" in (tmp_path / "sweep.svg").read_text()


def test_peers_raced_one_at_a_time_are_all_listed(without_peer_packages):
    race_within_memory = runpy.run_path(str(SCRIPTS / "sweep.py"))["race_within_memory"]
    race_within_memory.__globals__["ROOM_FOR_ALL_PEERS"] = 0
    fused, deepspeed = peers.plain("AdamW")
    rivals = [deepspeed, fused, fused._replace(name="twin")]
    result = race_within_memory(Case("", "", "AdamW", [(64,)], rivals), rounds=1)
    ratios = {row["name"]: row["ratio"] for row in result["contenders"][2:]}
    assert (set(ratios), list(result["absent"])) == ({"torch fused", "twin"}, ["DeepSpeed"])
    assert result["speed_up"] == min(ratios.values())


@pytest.mark.exhaustive
def test_the_headline_plot_shows_the_speed_up(script, without_peer_packages, tmp_path, capfd):
    pytest.importorskip("matplotlib")
    main(["bench", "flat-adamw", "--shrink", "65536", "--rounds", "1", "--json"])
    results = capfd.readouterr().out
    (tmp_path / "bench.json").write_text(results)
    document = json.loads(results)
    document["cases"][0]["speed_up"] = 1.2345
    (tmp_path / "later.json").write_text(json.dumps(document))
    script("plot.py", tmp_path / "bench.json", tmp_path / "later.json", tmp_path / "bench.svg")
    assert "1.23x  torch fused" in (tmp_path / "bench.svg").read_text()


@linux_only
@pytest.mark.exhaustive
def test_peak_memory_is_that_of_the_buffers():
    arguments = "--shrink", "8", "--only", "compensated weights, int8", "--json"
    output = python(SCRIPTS / "memory.py", *arguments)
    (measured,) = json.loads(output).values()
    assert measured == pytest.approx(2 + 2 + 2 + 2 + 8 / 128, abs=0.5)


def test_another_version_runs_its_own_code(script, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "path", sys.path[:])
    package = shutil.copytree(hoststep.__path__[0], tmp_path / "src" / "hoststep")
    with (package / "__init__.py").open("a") as file:
        file.write("Lion.step = lambda self: 1 / 0\n")
    options = "--shrink 4096 --rounds 1 --json"
    script("against.py", tmp_path, "flat-adamw", "flat-lion", *options.split())
    adamw, lion = json.loads(capfd.readouterr().out)["cases"]
    assert adamw["fastest_peer"] == f"hoststep {tmp_path}"
    assert "ZeroDivisionError" in lion["absent"][f"hoststep {tmp_path}"]


@linux_only
@pytest.mark.exhaustive
def test_adafactor_needs_no_temporary_of_a_weights_size():
    arguments = "--beyond-state", "--shrink", "4", "--only", "Adafactor", "--json"
    mebibytes = json.loads(python(SCRIPTS / "memory.py", *arguments))
    assert mebibytes["Adafactor"] < 16 < mebibytes["torch's Adafactor"]


@pytest.mark.exhaustive
def test_the_counts_of_a_cuda_step(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", sys.path[:])
    script("cuda_counts.py", "gpu-lora", "--steps", "1")
    name, launches, waits, *_ = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (name, launches, waits) == ("gpu-lora", "1", "0")


def test_the_quick_sweep_keeps_to_adamw_and_sizes(
    script, without_peer_packages, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "1")
    file, options = tmp_path / "sweep.json", "--quick --threads 1 --rounds 1 --most-elements 4096"
    script("sweep.py", file, *options.split())
    points = json.loads(file.read_text())["points"]
    assert [(p["rule"], p["elements"]) for p in points] == [("AdamW", 1024), ("AdamW", 4096)]
    assert [row["name"] for row in points[0]["contenders"][2:]] == ["torch fused"]


def test_overheads_are_given_for_both_optimizers(script, capsys):
    script("overheads.py", "--rounds", "1")
    assert len(re.findall(r": hoststep \S+ us, torch fused \S+ us", capsys.readouterr().out)) == 4


@linux_only
@pytest.mark.parametrize("job", ["sparse-tensors", "views", "ops", "table", "table-int8"])
def test_each_job_of_the_scaling_table_runs(job, monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "1")
    scaling = runpy.run_path(str(SCRIPTS / "scaling.py"))
    scaling["measure"].__globals__["NAMED_ROWS"] = 4
    assert scaling["measure"](job, 8, rounds=1)[0] > 0


@linux_only
def test_the_scaling_table_sees_memory_that_a_step_frees_again():
    peak_growth = runpy.run_path(str(SCRIPTS / "scaling.py"))["peak_growth"]
    for megabytes in (64, 16):
        assert peak_growth(partial(torch.ones, megabytes * 250_000)) / 1e6 == pytest.approx(
            megabytes, abs=5
        )


@pytest.mark.exhaustive
def test_the_trainer_benchmark_times_all_three(script, capsys):
    pytest.importorskip("transformers")
    tiny = "--layers 1 --width 64 --vocabulary 64 --rounds 1 --steps 2"
    script("trainer.py", *tiny.split())
    assert capsys.readouterr().out.count(" ms ") == 3
