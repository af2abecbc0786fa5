"""Looks at the machine and the environment, and says what to do where something is off."""

import platform
import re
import shutil
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hoststep._backends.cpu import openmp
from hoststep._backends.cpu.collective import DIRECTORY, REGION_BYTES
from hoststep._backends.cpu.targets import available_targets, host_features, target_name
from hoststep._backends.cpu.threads import choose_threads, usable_cores
from hoststep._backends.gpu.sycl.devices import list_devices
from hoststep._cli import machine
from hoststep._cli.report.gpus import list_gpus
from hoststep._cli.report.self_check import self_check
from hoststep._cli.terminal import describe
from hoststep._probe import native

_VECTOR_FEATURES = re.compile(r"sse|ssse|avx|amx|f16c|fma|neon|sve|fp-armv8|fullfp16|bf16")
_OPENMP_LIBRARIES = re.compile(r"/\S*/lib[gi]?omp5?(?:-\w+)?\.so\S*")
_SHARED_MEMORY = Path(DIRECTORY)


@dataclass
class Notes:
    problems: list[str] = field(default_factory=list)
    """Steps raise, or cannot be trusted."""
    advice: list[str] = field(default_factory=list)


def _target(notes: Notes) -> str | None:
    fastest = available_targets()[0].name
    try:
        target = target_name()
    except ValueError as error:
        notes.problems.append(f"{error}. Unset it to get {fastest}.")
        return None
    if target != fastest:
        notes.advice.append(
            f"HOSTSTEP_TARGET forces {target}. Unset it to get {fastest}, the fastest here."
        )
    elif target == "generic":
        notes.advice.append(
            "This CPU shows neither AVX2 nor NEON, so kernels are slower. In a virtual machine, "
            "pass the host's CPU features through."
        )
    return target


def _threads(notes: Notes) -> dict[str, Any] | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The reason says the same.
            number, reason = choose_threads()
    except ValueError as error:
        notes.problems.append(f"{error}. Correct it, or unset it.")
        return None
    cores = usable_cores()
    if number > cores:
        notes.advice.append(
            f"{number} threads will wait for each other on {cores} cores. "
            f"Set HOSTSTEP_NUM_THREADS={cores}."
        )
    elif number == 1 < cores and openmp.find_runtime():
        notes.advice.append(
            f"Steps use one of {cores} cores. Unless other processes need the rest, "
            f"set HOSTSTEP_NUM_THREADS={cores}."
        )
    return {"number": number, "reason": reason}


def _openmp(notes: Notes) -> dict[str, Any] | None:
    runtime = openmp.find_runtime()
    if runtime is None:
        notes.advice.append(
            "torch's OpenMP runtime was not found, so steps use one thread. "
            "Install a build of torch that has OpenMP, such as the official wheel."
        )
        return None
    maps = Path("/proc/self/maps")
    loaded = _OPENMP_LIBRARIES.findall(maps.read_text(errors="replace")) if maps.exists() else []
    return {"interface": runtime.route, "libraries": sorted(set(loaded))}


def _probe(notes: Notes) -> dict[str, Any]:
    probe = native.find()
    if not isinstance(probe, str):
        return {"kind": "native", "reason": None}
    notes.advice.append(
        "With this torch and Python, a step checks its tensors in Python, which is slower when "
        "they are many and small. Upgrade torch, or report it with `hoststep report --json`."
    )
    return {"kind": "Python", "reason": probe}


def _shared_memory(notes: Notes) -> dict[str, Any] | None:
    if not _SHARED_MEMORY.is_dir():
        return None
    total, _, free = shutil.disk_usage(_SHARED_MEMORY)
    if free < usable_cores() * REGION_BYTES:
        notes.advice.append(
            f"{_SHARED_MEMORY} has only {free / 2**20:.0f} MiB free, and hoststep.distributed "
            f"takes {REGION_BYTES / 2**20:.0f} MiB a rank. In Docker, raise --shm-size."
        )
    return {"path": str(_SHARED_MEMORY), "free_bytes": free, "total_bytes": total}


def _sycl_devices(notes: Notes) -> list[str]:
    try:
        return list_devices()
    except Exception as error:  # A broken driver must not hide the rest of the report.
        notes.advice.append(
            f"dpctl cannot list SYCL devices ({describe(error)}). Check the driver."
        )
        return []


def _kernels(notes: Notes) -> dict[str, str | None]:
    results = self_check()
    if failures := sum(failure is not None for failure in results.values()):
        notes.problems.append(
            f"{failures} of {len(results)} kernels failed the self-check. Do not train with this "
            "target: try HOSTSTEP_TARGET=generic, and report a bug with `hoststep report --json`."
        )
    return results


def _gpus(notes: Notes) -> list[dict[str, Any]]:
    gpus = list_gpus()
    for gpu in gpus:
        if gpu["unserved"]:
            notes.advice.append(f"{gpu['device']}: {gpu['unserved']}.")
        elif any(gpu["self_check"].values()):
            notes.problems.append(
                f"Kernels failed on {gpu['device']}, so steps that need them raise. Pass "
                "offload=True, and report a bug with `hoststep report --json`."
            )
    return gpus


def gather() -> dict[str, Any]:
    notes = Notes()
    findings = {
        "versions": machine.versions("deepspeed", "dpctl"),
        "platform": platform.platform(),
        "cpu": machine.cpu_name(),
        "cores": usable_cores(),
        "features": sorted(filter(_VECTOR_FEATURES.match, host_features())),
        "available_targets": [target.name for target in available_targets()],
        "target": _target(notes),
        "threads": _threads(notes),
        "openmp": _openmp(notes),
        "probe": _probe(notes),
        "shared_memory": _shared_memory(notes),
        "sycl_devices": _sycl_devices(notes),
    }
    if findings["target"] == "sycl" and not findings["sycl_devices"]:
        notes.problems.append(
            "HOSTSTEP_TARGET=sycl, but there is no SYCL device. Unset it, or install "
            "dpctl and a SYCL runtime: pip install dpctl intel-opencl-rt"
        )
    can_run = not notes.problems
    findings["self_check"] = _kernels(notes) if can_run else None
    findings["gpus"] = _gpus(notes) if can_run else None
    return findings | {"problems": notes.problems, "advice": notes.advice}
