"""Runs cases of `hoststep bench` against another version of hoststep, interleaved with it.

    python benchmarks/against.py 25340e8 'flat-*' lora --rounds 9

Both versions step the same weights in one process, so the other's package is copied under another
name. It must have the case itself.
"""

import argparse
import importlib
import io
import re
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from hoststep._cli import bench
from hoststep._cli.bench.workload import Contender

OTHER = "other_hoststep"


def python_files(version):
    """The package's files as (path inside it, text), from a directory or a git revision."""
    for package in (Path(version, inside) for inside in ("src/hoststep", "hoststep")):
        if package.is_dir():
            return [(p.relative_to(package), p.read_text("utf-8")) for p in package.rglob("*.py")]
    command = ["git", "archive", "--format=zip", "--end-of-options", f"{version}:src/hoststep"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if done.returncode:
        raise SystemExit(f"{version} is neither a checkout of hoststep nor a git revision of it")
    with zipfile.ZipFile(io.BytesIO(done.stdout)) as archive:
        names = [name for name in archive.namelist() if name.endswith(".py")]
        return [(Path(name), archive.read(name).decode()) for name in names]


def copy_renamed(version, folder):
    for path, text in python_files(version):
        target = folder / OTHER / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(re.sub(r"\bhoststep\b", OTHER, text), "utf-8")


def with_other(case, their_cases, arguments):
    def build(workload):
        if case.name not in their_cases:
            raise LookupError("it has no such case")
        return their_cases[case.name].optimizer(workload).step

    other = Contender(f"hoststep {arguments.version}", build)
    rivals = [*case.rivals, other.as_reference()] if arguments.peers else [other]
    return replace(case, rivals=rivals)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="a git revision, or the directory of a checkout")
    bench.add_arguments(parser)
    parser.add_argument("--peers", action="store_true", help="race the usual peers too")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        copy_renamed(arguments.version, Path(folder))
        sys.path.append(folder)
        their_cases = importlib.import_module(f"{OTHER}._cli.bench.cases").CASES
        bench.run(arguments, partial(with_other, their_cases=their_cases, arguments=arguments))


if __name__ == "__main__":
    main()
