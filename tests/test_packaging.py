"""An installed hoststep takes a step outside the checkout, with no compiler on PATH."""

import shutil
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest

import hoststep
from tests.tools import output_of, python

ROOT = Path(__file__).parent.parent
FIRST_USE = """
import sys, torch, hoststep
from importlib import metadata

weight = torch.ones(1, requires_grad=True)
weight.sum().backward()
hoststep.AdamW([weight], lr=0.25, weight_decay=0).step()
assert abs(weight.item() - 0.75) < 1e-6
assert "transformers" not in sys.modules
assert hoststep.__file__.startswith(sys.argv[1])
(installed,) = metadata.distributions(name="hoststep", path=[sys.argv[1]])
assert installed.version == hoststep.__version__
"""


def pip(*arguments):
    python("-m", "pip", *arguments, "-q", "--no-deps")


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


@pytest.mark.parametrize(
    "source", [from_wheel, pytest.param(from_git, marks=pytest.mark.exhaustive)]
)
def test_an_installed_copy_takes_a_step(source, tmp_path):
    site = tmp_path / "site"
    pip("install", source(tmp_path), "--target", site)
    output = partial(output_of, cwd=tmp_path, PATH=str(site / "bin"), PYTHONPATH=str(site))
    output(sys.executable, "-c", FIRST_USE, str(site))
    assert output("hoststep", "--version") == f"hoststep {hoststep.__version__}\n"
