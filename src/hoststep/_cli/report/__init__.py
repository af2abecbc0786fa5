"""Show what hoststep finds on this machine, and check its kernels."""

import argparse
import json
from typing import Any

from rich.table import Table

from hoststep._cli import machine, terminal
from hoststep._cli.report.findings import gather
from hoststep._cli.report.gpus import typical_ptx


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON")
    output.add_argument(
        "--ptx", action="store_true", help="print only the PTX of typical kernels; needs no GPU"
    )


def _self_check(results: dict[str, str | None] | None, oracle: str) -> str:
    if results is None:
        return "not run"
    failures = [f"{name}: {failure}" for name, failure in results.items() if failure]
    tally = f"{len(results) - len(failures)} of {len(results)} kernels match the {oracle}"
    return "\n".join([tally, *failures])


def _gpus(gpus: list[dict[str, Any]] | None) -> str:
    if gpus is None:
        return "not checked"
    lines = (
        f"{gpu['device']} {gpu['name']}: "
        + ("no kernels" if gpu["unserved"] else _self_check(gpu["self_check"], "CPU"))
        for gpu in gpus
    )
    return "\n".join(lines) or "none"


def _rows(findings: dict[str, Any]) -> dict[str, str]:
    threads, runtime, memory = (findings[key] for key in ("threads", "openmp", "shared_memory"))
    targets, probe = ", ".join(findings["available_targets"]), findings["probe"]
    return {
        "Versions": machine.software(findings["versions"]),
        "Platform": findings["platform"],
        "CPU": f"{findings['cpu']}; usable cores: {findings['cores']}",
        "Features": " ".join(findings["features"]) or "none reported",
        "Target": f"{findings['target'] or 'none'} (this CPU runs {targets})",
        "Threads": f"{threads['number']} ({threads['reason']})" if threads else "none",
        "OpenMP": "\n".join([f"{runtime['interface']} interface", *runtime["libraries"]])
        if runtime
        else "not found",
        "Probe": probe["kind"] + (f" ({probe['reason']})" if probe["reason"] else ""),
        "Shared memory": f"{memory['free_bytes'] / 2**20:,.0f} MiB free in {memory['path']}"
        if memory
        else "none",
        "SYCL devices": "\n".join(findings["sycl_devices"]) or "none",
        "Self-check": _self_check(findings["self_check"], "interpreter"),
        "GPUs": _gpus(findings["gpus"]),
    }


def _print(findings: dict[str, Any]) -> None:
    console, grid = terminal.console(), Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for row in _rows(findings).items():
        grid.add_row(*row)
    for problem in findings["problems"]:
        grid.add_row("Problem", problem, style="red")
    for advice in findings["advice"]:
        grid.add_row("Advice", advice, style="yellow")
    console.print(grid)


def run(arguments: argparse.Namespace) -> int:
    if arguments.ptx:
        print(typical_ptx(), end="")
        return 0
    with terminal.chatter_to_stderr():
        findings = gather()
    if arguments.json:
        print(json.dumps(findings, indent=1))
    else:
        _print(findings)
    return 1 if findings["problems"] else 0
