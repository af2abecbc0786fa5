"""The parts of NVIDIA's toolkit that come from PyPI. Only tests need them."""

import re
import subprocess
import sys
from importlib import metadata
from typing import NamedTuple

import pytest


def toolkit_file(ending, package):
    try:
        files = metadata.files(package)
    except metadata.PackageNotFoundError:
        pytest.skip(f"needs {package}, for {ending}")
    return next(file.locate() for file in files if file.as_posix().endswith(ending))


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int


def assemble(text, gpu, folder):
    """What each entry point uses, by its name."""
    ptxas = toolkit_file("bin/ptxas" + ".exe" * (sys.platform == "win32"), "nvidia-cuda-nvcc")
    (folder / "kernel.ptx").write_text(text)
    command = [ptxas, "--verbose", "--warning-as-error", f"--gpu-name={gpu}", "kernel.ptx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    report = r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+) reg"
    return {
        name: Usage(int(registers), int(spilled), int(stack))
        for name, stack, spilled, registers in re.findall(report, done.stderr, re.DOTALL)
    }
