"""Arrays that native code reads and writes. It holds their addresses, so none is ever resized."""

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
