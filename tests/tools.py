"""Skips a test, naming the Debian package, where a tool of requirements/debian.txt is absent."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest

ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's own interfaces")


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
