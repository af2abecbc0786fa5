"""The hardware and software that a result belongs to."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from hoststep._backends.cpu.targets import target_name
from hoststep._backends.cpu.threads import choose_threads, usable_cores

_PEERS = (
    *("deepspeed", "torchao", "bitsandbytes", "flashoptim"),
    *("prodigyopt", "schedulefree", "came-pytorch"),
)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def versions(*packages: str) -> dict[str, str | None]:
    """None for a package that is not installed. Nothing is imported."""
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in ("hoststep", "torch", "llvmlite", *packages):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found


def summary() -> dict[str, Any]:
    """Ends the command if the environment would make every step raise."""
    try:
        target, threads = target_name(), choose_threads().number
    except ValueError as error:
        raise SystemExit(f"hoststep: {error}. Correct it, or unset it.") from None
    return {
        "cpu": cpu_name(),
        "cores": usable_cores(),
        "target": target,
        "threads": threads,
        "versions": versions(*_PEERS),
    }


def share_threads_with_torch(machine: dict[str, Any]) -> None:
    """Peers take torch's count, and a comparison is fair only if that is ours."""
    torch.set_num_threads(machine["threads"])


def software(versions: dict[str, str | None]) -> str:
    return ", ".join(f"{name} {number}" for name, number in versions.items() if number)


def headline(machine: dict[str, Any]) -> str:
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] > 1)}"
    return f"{machine['cpu']}, {machine['target']}, {threads}"
