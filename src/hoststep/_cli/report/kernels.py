"""The kernels that the report checks and prints, built as an optimizer builds its own."""

from typing import Any

import torch

import hoststep
from hoststep._ir import Kernel
from hoststep._kernels import Update, square_sum_kernel, update_kernel
from hoststep._state.storage import storage_for


def options_of(kind: Any, **given: Any) -> Any:
    return kind._options.read({"lr": 0.1, "weight_decay": 0.1} | given)


def kernel_of(kind: Any, dtype: torch.dtype, options: Any) -> Kernel:
    storage = storage_for(torch.empty(0, dtype=dtype, device="cpu"), kind._rule, options)
    clipped = options["max_grad_norm"] is not None
    stored = storage.trace, storage.weight, dtype, storage.moments
    return update_kernel(Update(*stored, clipped=clipped, undo=options["undo"]))


def typical_kernels() -> dict[str, Kernel]:
    narrow = {"state_dtype": torch.int8, "max_grad_norm": 1.0}
    updates: dict[str, tuple[Any, torch.dtype, dict[str, Any]]] = {
        "AdamW, float32 weights": (hoststep.AdamW, torch.float32, {}),
        "AdamW, bfloat16 weights, int8 state, clipping": (hoststep.AdamW, torch.bfloat16, narrow),
        "Lion, float16 weights": (hoststep.Lion, torch.float16, {}),
        "Lamb, float32 weights": (hoststep.Lamb, torch.float32, {}),
    }
    return {
        name: kernel_of(kind, dtype, options_of(kind, **given))
        for name, (kind, dtype, given) in updates.items()
    } | {"norm of bfloat16 gradients": square_sum_kernel(torch.bfloat16)}
