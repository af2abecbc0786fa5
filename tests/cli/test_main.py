import os
import re
import subprocess
import sys

import pytest

from hoststep._cli import main


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required"),
        (["bench", "nonsense"], "flat-adamw"),
        (["bench", "--rounds", "0"], "positive"),
        (["bench", "--shrink", "1.5"], "positive"),
        (["bench", "--device", "gpu"], "no device"),
        (["bench", "--device", "cuda:99"], "finds no cuda:99"),
        (["demo", "--steps", "-3"], "positive"),
    ],
)
def test_bad_arguments_are_explained(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["demo", "bench"])
@pytest.mark.parametrize("variable", ["HOSTSTEP_TARGET", "HOSTSTEP_NUM_THREADS"])
def test_a_bad_environment_ends_the_command_with_advice(command, variable, monkeypatch):
    monkeypatch.setenv(variable, "lots")
    with pytest.raises(SystemExit, match=f"{variable}='lots'.*unset"):
        main([command])


@pytest.mark.exhaustive
def test_the_demo_trains_without_numpy_or_a_compiler(tmp_path):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError('No module named numpy')")
    output = subprocess.check_output(
        [sys.executable, "-m", "hoststep", "demo", "--steps", "12"],
        cwd=tmp_path,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PATH": "", "OMP_NUM_THREADS": "1"},
        encoding="utf-8",
        timeout=300,
    )
    rows = re.findall(r"^ (\S.*?) +([\d.]+) +([\d.]+) +([\d.]+) *$", output, re.MULTILINE)
    losses = [float(row[1]) for row in rows]
    *fp32, stalled, compensated = losses
    assert fp32 == pytest.approx([fp32[0]] * 3, abs=0.005)
    assert compensated == pytest.approx(fp32[0], abs=0.03)  # The model sees rounded weights.
    assert stalled > fp32[0] + 0.1
    assert [float(row[-1]) for row in rows] == [16, 16, 16, 8, 8.1]
    assert "Warning" not in output
    assert output.count("12/12") == 5
