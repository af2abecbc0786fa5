"""What must hold before a tensor's address is given to machine code."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from hoststep._backends.memory import check_backed, extent, is_wrapper, overlaps_itself
from hoststep._placement.overlap import Spans


class Naming:
    """Puts a name before the message of an error about bad input."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, TypeError | ValueError | RuntimeError):
            error.args = (f"{self._name}: {error}",)


def explain(error: BaseException, text: str) -> None:
    """Adds to the error's message. It keeps its class, since loops catch OutOfMemoryError."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]}\n{text}",)
    else:
        vars(error).setdefault("__notes__", []).append(text)


def check_addressable(tensor: object, role: str) -> None:
    """Raises unless `tensor`'s values are exactly what lies at its address."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{role} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(
            f"{role} must be dense, not {'nested' if tensor.is_nested else tensor.layout}"
        )
    if is_wrapper(tensor):
        raise TypeError(f"{role} is a {type(tensor).__name__}, which has no plain memory to update")
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError(f"{role} is a lazily negated or conjugated view; give it a clone()")
    if tensor._is_zerotensor():
        raise ValueError(f"{role} is a ZeroTensor, which has no storage; give it a clone()")


def is_addressable(tensor: object) -> bool:
    try:
        check_addressable(tensor, "")
    except (TypeError, ValueError):
        return False
    return True


def check_writable(weight: Tensor, role: str = "weight") -> int:
    """For a tensor that torch will write, not a kernel. Returns its extent."""
    size = extent(weight.dtype, weight.shape, weight.stride())
    check_backed(weight, role)
    if size and overlaps_itself(weight.shape, weight.stride()):
        raise ValueError(f"{role} overlaps itself in memory; give it a clone()")
    return size


def check_copyable(
    names: Sequence[str], weights: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> None:
    """Raises unless each weight can have a host copy of its own. A released gradient is None."""
    spans: dict[torch.device, dict[int, tuple[int, int, str]]] = defaultdict(dict)
    for name, weight, grad in zip(names, weights, grads, strict=True):
        with Naming(name):
            if grad is not None:
                wanted = torch.strided, weight.shape, weight.device
                if (grad.layout, grad.shape, grad.device) != wanted:
                    raise ValueError("its gradient does not fit it")
                check_backed(grad, "grad")
            size = check_writable(weight)
        start = weight.data_ptr()
        # Views with gaps may interleave without sharing an element.
        if size == weight.nbytes > 0:
            spans[weight.device][id(weight)] = start, start + size, name
    everything = {place: Spans(s[:2] for s in found.values()) for place, found in spans.items()}
    for name, weight, grad in zip(names, weights, grads, strict=True):
        if grad is None:
            continue
        # Another weight could go back up to the device before this gradient has come down.
        start, written = grad.data_ptr(), everything.get(grad.device)
        if written and start != weight.data_ptr() and written.meets(start, start + grad.nbytes):
            raise ValueError(f"{name}: its gradient shares memory with a weight; give it a clone()")
    for of_device in spans.values():
        for (_, end, name), (start, _, other) in pairwise(sorted(of_device.values())):
            if start < end:
                raise ValueError(
                    f"{name} and {other} share memory, which offload=True cannot follow; "
                    "tie weights by using one Parameter in both places"
                )
