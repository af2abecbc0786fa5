"""Keeps state out of the file that `torch.load(mmap=True)` has mapped.

Saving over that file takes away the mapping's pages, even written ones: the state would be lost,
and reading it would kill the process.
"""

from pathlib import Path
from typing import Any

from torch import Tensor, strided

_MAPS = Path("/proc/self/maps")


def _file_mappings() -> list[range]:
    """Empty where the system does not list them."""
    mappings = []
    for line in _MAPS.read_bytes().splitlines() if _MAPS.exists() else []:
        span, _, _, _, inode, *_ = line.split()
        if int(inode):
            mappings.append(range(*(int(address, 16) for address in span.split(b"-"))))
    return mappings


def _may_be_mapped(value: Any) -> bool:
    """torch does not mark such a tensor. Shared memory is a file too, but one that is meant."""
    plain = type(value) is Tensor and value.is_cpu and value.layout is strided
    return plain and not value.untyped_storage().resizable() and not value.is_shared()


def copy_out_of_files(states: dict[Any, Any]) -> None:
    candidates = [
        (state, key)
        for param, state in states.items()
        if isinstance(param, Tensor)
        for key, value in state.items()
        if _may_be_mapped(value)
    ]
    mappings = _file_mappings() if candidates else []
    for state, key in candidates:
        address = state[key].data_ptr()
        if any(address in mapping for mapping in mappings):
            state[key] = state[key].clone()
