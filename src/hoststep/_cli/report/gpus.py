"""Each GPU that torch sees, and whether typical kernels give the CPU's bits on it."""

from typing import Any

import torch

from hoststep._backends import Row, check_served
from hoststep._backends.gpu.cuda.ptx import ptx
from hoststep._backends.gpu.layout import Variant
from hoststep._cli.report.kernels import typical_kernels
from hoststep._cli.terminal import describe
from hoststep._ir import Kernel


def typical_ptx() -> str:
    """One module after another, each under a comment that names its kernel."""
    return "".join(f"// {name}\n{ptx(Variant(k))}" for name, k in typical_kernels().items())


def _failure(kernel: Kernel, device: torch.device) -> str | None:
    try:
        Row(kernel, 0, None, device)  # A kernel's first row on a GPU runs its self-check.
    except Exception as error:  # Whatever goes wrong here is what the user came to learn.
        return describe(error)
    return None


def _look_at(device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {
        "device": str(device),
        "name": "",
        "unserved": None,
        "self_check": None,
    }
    try:
        found["name"] = getattr(torch, device.type).get_device_name(device)
        check_served(device)
    except (ValueError, RuntimeError) as error:
        return found | {"unserved": str(error)}
    results = {name: _failure(kernel, device) for name, kernel in typical_kernels().items()}
    return found | {"self_check": results}


def list_gpus() -> list[dict[str, Any]]:
    return [
        _look_at(torch.device(kind, index))
        for kind in ("cuda", "xpu")
        for index in range(getattr(torch, kind).device_count())
    ]
