"""Turns a kernel into PTX, which the driver compiles for the GPU at hand. It needs no GPU."""

from functools import cache

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import Target
from hoststep._backends.gpu.entry import PARAMETERS, Entry
from hoststep._backends.gpu.layout import GROUP, Variant
from hoststep._backends.gpu.source import source

OLDEST_GPU = 7, 5
_TARGET = Target("cuda", "nvptx64-nvidia-cuda", "sm_{}{}".format(*OLDEST_GPU), 1, True)
"""LLVM writes the oldest PTX that knows this GPU. A driver refuses any newer than itself."""
_WHOLE_WARP = ("i32", -1)


class CudaEntry(Entry):
    native_half = True

    def __init__(self, name: str) -> None:
        attributes = f'convergent nounwind "nvvm.maxntid"="{GROUP}"'
        super().__init__(f"define ptx_kernel void @{name}({PARAMETERS}) {attributes}")
        self.group, self.thread = (
            self.let(f"zext i32 {self.call('i32', f'llvm.nvvm.read.ptx.sreg.{register}.x')} to i64")
            for register in ("ctaid", "tid")
        )

    def sync_warp(self) -> None:
        self.call("void", "llvm.nvvm.bar.warp.sync", _WHOLE_WARP)

    def largest_among(self, value: str, threads: int) -> str:
        while threads := threads // 2:
            operands = _WHOLE_WARP, ("i32", value), ("i32", threads), ("i32", 31)
            value = self.larger(value, self.call("i32", "llvm.nvvm.shfl.sync.bfly.i32", *operands))
        return value


@cache
def ptx(variant: Variant) -> str:
    """Without fast-math flags each operation comes out with `.rn`, which no driver may fuse."""
    return jit.assembly(source(CudaEntry, variant), _TARGET)
