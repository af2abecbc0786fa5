"""The schedule: checks tensors, lays them out in tables, and runs kernels over them."""

from hoststep._launch.interrupts import Uninterrupted
from hoststep._launch.launch import Launch, Task
from hoststep._placement.layout import dense_like, dense_strides, memory_order

__all__ = ["Launch", "Task", "Uninterrupted", "dense_like", "dense_strides", "memory_order"]
