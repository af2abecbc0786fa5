"""Arrays that native code reads and writes. It holds their addresses, so none is ever resized."""

import ctypes
from array import array
from typing import Any, TypeAlias

Words: TypeAlias = "array[int]"
Doubles: TypeAlias = "array[float]"


def words(length: int) -> Words:
    return array("Q", (0,)) * length


def doubles(length: int) -> Doubles:
    return array("d", (0.0,)) * length


def start_of(items: "array[Any]") -> int:
    return items.buffer_info()[0]


def word_fields(*names: str) -> list[tuple[str, Any]]:
    """The `_fields_` of a ctypes.Structure of 64-bit numbers and addresses."""
    return [(name, ctypes.c_int64) for name in names]
