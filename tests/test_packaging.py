"""An installed hoststep runs the demo outside the checkout, with no compiler on PATH."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def pip(*arguments):
    subprocess.run(
        [sys.executable, "-m", "pip", *map(str, arguments), "-q", "--no-deps"], check=True
    )


def from_wheel(scratch):
    pip("wheel", ROOT, "--wheel-dir", scratch)
    (wheel,) = scratch.glob("*.whl")
    assert wheel.name.endswith("-py3-none-any.whl")
    files = [name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("hoststep/")]
    assert [name for name in files if not name.endswith(".py")] == ["hoststep/py.typed"]
    return wheel


def from_git(scratch):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git, and a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_installed_copy_runs_the_demo(source, tmp_path):
    site = tmp_path / "site"
    pip("install", source(tmp_path), "--target", site)
    bare = os.environ | {"PATH": str(site / "bin"), "PYTHONPATH": str(site)}

    def output(*command):
        done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    locate = "import importlib.util; print(importlib.util.find_spec('hoststep').origin)"
    assert output(sys.executable, "-c", locate).startswith(str(site))
    assert "hoststep, bf16" in output("hoststep", "demo", "--steps", "3")
