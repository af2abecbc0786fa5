"""The instruction sets that kernels are built for, and the choice among them."""

import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from hoststep._backends.environment import watcher

CACHE_LINE = 64

target_variable = watcher("HOSTSTEP_TARGET")


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    """LLVM's name for a feature level, never for a product."""
    width: int
    """Elements in one turn of a kernel's loop."""
    native_half: bool
    requires: frozenset[str] = frozenset()
    block_width: int = 16
    """Elements in one turn of the loops over a block: four vectors, which share its constants."""
    prefetch_bytes: int = 256
    shares_through_cache: bool = False
    """Whether a core gets another's writes sooner from its cache than from memory. That was 1.5
    times as fast on Ice Lake, and a fifth as fast between the dies of a Zen 4.
    """

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")


_LEVEL_3 = frozenset({"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
_LEVEL_4 = _LEVEL_3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
TARGET_NAMES = ("avx512", "avx2", "neon", "generic", "sycl")


def targets_for(triple: str) -> list[Target]:
    """Every target of an architecture, the fastest first."""
    if triple.startswith("x86_64"):
        return [
            Target("avx512", triple, "x86-64-v4", 16, True, _LEVEL_4, 64),
            Target("avx2", triple, "x86-64-v3", 16, True, _LEVEL_3, 32),
            Target("generic", triple, "x86-64", 8, False),
        ]
    generic = Target("generic", triple, "", 8, False)
    if triple.startswith(("aarch64", "arm64")):
        # Every 64-bit ARM ABI has NEON, so there is no feature to ask for.
        return [Target("neon", triple, "generic", 8, True), generic]
    return [generic]


@cache
def host_features() -> frozenset[str]:
    """What both the CPU and the operating system support."""
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some ARM systems.
        return frozenset()
    return frozenset(name for name, present in features.items() if present)


@cache
def available_targets() -> tuple[Target, ...]:
    targets = targets_for(llvm.get_process_triple())
    # 1 KiB was 5-7% faster than 256 bytes on Ice Lake, and 5-15% slower on Zen 4. SSE4a is AMD's.
    if "sse2" in host_features() and "sse4a" not in host_features():
        targets = [
            replace(each, prefetch_bytes=1024, shares_through_cache=True) for each in targets
        ]
    return tuple(target for target in targets if target.requires <= host_features())


def requested_target() -> str:
    """HOSTSTEP_TARGET, or "" to choose. A row keeps the target that it was made for."""
    return os.environ["HOSTSTEP_TARGET"] if target_variable() else ""


def choose_target(name: str = "") -> Target:
    """The target called `name`. For none, or for another back end's, the fastest."""
    available = available_targets()
    for target in available:
        if name in ("", "sycl", target.name):
            return target
    if name not in TARGET_NAMES:
        raise ValueError(f"HOSTSTEP_TARGET={name!r} is not one of {', '.join(TARGET_NAMES)}")
    supported = ", ".join(target.name for target in available)
    raise ValueError(f"HOSTSTEP_TARGET={name!r} cannot run on this CPU, which has {supported}")


def target_name() -> str:
    """Raises ValueError if HOSTSTEP_TARGET names none that runs here."""
    requested = requested_target()
    return requested if requested == "sycl" else choose_target(requested).name
