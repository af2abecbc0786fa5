"""Sets up each platform's Python in a folder of its own, and runs commands there."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Build tools do not look inside .venv. Elsewhere they would follow Wine's link to the whole disk.
HOME = ROOT / ".venv" / "platforms"
_PYTHON = "3.11"
_ARM_LIBRARIES = "/usr/aarch64-linux-gnu"
_LIMIT_SECONDS = 900
_FOR_TESTS = ("pytest", "hypothesis", "numpy", "rich")
# They would make a platform run something other than its defaults, or import slowly.
_NOT_INHERITED = ("HOSTSTEP_", "OMP_", "PYTHON", "WINE", "DISPLAY")
_processes, _stopping = [], threading.Event()


class Failure(Exception):
    pass


def run(*command, seconds=_LIMIT_SECONDS, **variables):
    """The command's output. It goes to a pipe, since Python under Wine cannot write to a file."""
    if _stopping.is_set():
        raise Failure("interrupted")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    words = list(map(str, command))
    process = subprocess.Popen(
        words,
        cwd=ROOT,
        env=inherited | {"OMP_WAIT_POLICY": "passive"} | {k: str(v) for k, v in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    _processes.append(process)
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired as error:
        os.killpg(process.pid, signal.SIGKILL)
        so_far = (error.output or b"").decode(errors="replace")
        raise Failure(f"{' '.join(words)} took over {seconds} s:\n{so_far}") from None
    if process.returncode:
        raise Failure(f"{' '.join(words)} ended with status {process.returncode}:\n{output}")
    return output


def stop_all():
    """Ctrl-C does not reach them, since each has its own session."""
    _stopping.set()
    for process in _processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def _download(*command):
    try:
        run(*command)
    except Failure:  # Once more, in case it was the network.
        _stopping.wait(5)
        run(*command)


class Linux:
    """This Python, with the pinned versions."""

    name = "linux"
    needs = ()
    requirements = ()
    tests = ()

    def __init__(self):
        self.home = HOME / self.name
        self._files = [ROOT / "requirements" / f"platforms-{n}.txt" for n in self.requirements]

    def set_up(self):
        """Starts afresh unless the folder was finished, and from the same recipe."""
        recipe = [Path(__file__), ROOT / "requirements" / "pins.txt", *self._files]
        stamp, wanted = self.home / "recipe", b"".join(path.read_bytes() for path in recipe)
        if not stamp.exists() or stamp.read_bytes() != wanted:
            shutil.rmtree(self.home, ignore_errors=True)
            self.home.mkdir(parents=True)
            self._install()
            stamp.write_bytes(wanted)

    def _pip(self, python, *options):
        """Whatever the platform's own files do not pin has the version in pins.txt."""
        own = re.findall(r"^[\w-]+==", "".join(f.read_text() for f in self._files), re.MULTILINE)
        pins = (ROOT / "requirements" / "pins.txt").read_text().splitlines()
        constraints = self.home / "pins.txt"
        constraints.write_text("\n".join(pin for pin in pins if not pin.startswith(tuple(own))))
        files = [f"--constraint={constraints}", *(f"--requirement={f}" for f in self._files)]
        _download(python, "-m", "pip", "install", "--quiet", "--no-cache-dir", *files, *options)

    def python(self, *arguments):
        return run(sys.executable, *arguments, PYTHONPATH=ROOT / "src")


class Newest(Linux):
    name = "newest"
    requirements = ("newest",)
    tests = ("tests/distributed",)

    def _install(self):
        run(sys.executable, "-m", "venv", self.home / "python")
        self._pip(self.home / "python/bin/python", "--no-compile", *_FOR_TESTS)

    def python(self, *arguments):
        return run(self.home / "python/bin/python", *arguments, PYTHONPATH=ROOT / "src")


class _Emulated(Linux):
    def _install_python(self, conda_platform, wheel_platforms):
        _download(
            *("micromamba", "create", "--yes", "--quiet", f"--root-prefix={self.home / 'mamba'}"),
            *(f"--prefix={self.home / 'python'}", f"--platform={conda_platform}"),
            *("--channel=conda-forge", f"python={_PYTHON}"),
        )
        shutil.rmtree(self.home / "mamba")
        self._pip(
            *(sys.executable, "--no-deps", "--only-binary=:all:", f"--python-version={_PYTHON}"),
            *(f"--platform={platform}" for platform in wheel_platforms),
            *(f"--target={self.home / 'packages'}", "--no-compile"),
        )


class Windows(_Emulated):
    name = "windows"
    needs = ("micromamba", "wine", "wineserver")
    requirements = ("oldest", "emulated")

    def _install(self):
        self._install_python("win-64", ["win_amd64"])
        self._wine("wineboot", "--init")
        self._wine("winecfg", "-v", "win10")

    def _wine(self, *command, **variables):
        prefix = self.home / "wine"
        runtimes = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1,concrt140"
        # No installers' dialogs, no debugger after a crash, and Microsoft's own C runtime.
        overrides = f"mscoree,mshtml=;winedbg.exe,winemenubuilder.exe=d;{runtimes}=n,b"
        settings = {"WINEPREFIX": prefix, "WINEDLLOVERRIDES": overrides, "WINEDEBUG": "-all"}
        try:
            return run("wine", *command, **settings, **variables)
        except Failure:
            with suppress(Failure):
                run("wineserver", "--kill", seconds=60, WINEPREFIX=prefix)
            raise

    def python(self, *arguments):
        return self._wine(
            self.home / "python/python.exe",
            *arguments,
            PYTHONPATH=f"Z:{ROOT / 'src'};Z:{self.home / 'packages'}",
            WINEPATH=f"Z:{self.home / 'python/Library/bin'}",
            KMP_AFFINITY="disabled",  # Intel's OpenMP asks for a topology that Wine does not give.
        )


class NewestOnWindows(Windows):
    name = "windows-newest"
    requirements = ("newest", "emulated")


class Arm(_Emulated):
    name = "aarch64"
    needs = ("micromamba", "qemu-aarch64", f"{_ARM_LIBRARIES}/lib/ld-linux-aarch64.so.1")
    requirements = ("aarch64", "emulated")

    def _install(self):
        wheels = [f"manylinux{version}_aarch64" for version in ("_2_28", "_2_27", "2014")]
        self._install_python("linux-aarch64", wheels)
        # Under emulation, compiling would take ten times as long.
        folders = self.home / "packages", self.home / f"python/lib/python{_PYTHON}"
        unused = r"/(tests?|testing|benchmarks|networkx|onnx|site-packages|idlelib|lib2to3)/"
        with suppress(Failure):  # torch has files for later Pythons.
            run(sys.executable, "-m", "compileall", "-qq", "-x", unused, *folders)

    def python(self, *arguments):
        return run(
            *("qemu-aarch64", "-cpu", "neoverse-n1", self.home / f"python/bin/python{_PYTHON}"),
            *arguments,
            PYTHONPATH=f"{ROOT / 'src'}:{self.home / 'packages'}",
            QEMU_LD_PREFIX=_ARM_LIBRARIES,
        )
