"""What tests need of the system. Where it is absent they skip, and name the Debian package."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest

ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's own interfaces")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


def output_of(*command, cwd=None, **environment):
    """It must succeed."""
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


python = partial(output_of, sys.executable)


def memory_figure(path, name):
    """In bytes, from a file of /proc."""
    return 1024 * int(re.search(rf"^{name}:\s*(\d+)", Path(path).read_text(), re.MULTILINE)[1])


def give_back_pages():
    """Or new tensors could land on the pages of earlier tests. Only glibc keeps them."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def needs_program(program, package):
    if not shutil.which(program):
        pytest.skip(f"needs {package}, for {program}")


def _needs_header(header, package):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    needs_program(compiler[0], "g++")
    command = [*compiler, f"-I{sysconfig.get_path('include')}", "-E", "-x", "c++", "-"]
    done = subprocess.run(command, input=f"#include <{header}>", capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"needs {package}, for {header}")


def needs_compiler():
    """The one that torch builds DeepSpeed's ops with."""
    _needs_header("Python.h", "python3-dev")


def needs_libaio():
    needs_compiler()
    _needs_header("libaio.h", "libaio-dev")


def needs_arm_tools():
    needs_program(ARM_EMULATOR, "qemu-user")
    needs_program(ARM_COMPILER, "gcc-aarch64-linux-gnu")
    # The compiler also searches this machine's own headers, so only a library tells.
    found = subprocess.run(
        [ARM_COMPILER, "-print-file-name=libc.a"], capture_output=True, text=True
    )
    if not os.path.isabs(found.stdout):
        pytest.skip("needs libc6-dev-arm64-cross, for the ARM libc.a")
