"""Small programs for the stand-in's own tests."""

from ctypes import addressof, byref, c_uint64, c_void_p

import llvmlite.binding as llvm

from tests.cuda_sim import Driver

_AROUND = """.version 6.3
.target sm_75
.address_size 64
.visible .entry f(.param .u64 data)
{
.reg .pred %p<4>; .reg .b16 %rs<4>; .reg .b32 %r<10>; .reg .b64 %rd<4>;
.shared .align 4 .b8 words[256];
mov.u32 %r9, %tid.x; mul.wide.u32 %rd3, %r9, 4;
ld.param.u64 %rd0, [data]; add.u64 %rd0, %rd0, %rd3;
add.u64 %rd1, words, %rd3;
xor.b64 %rd3, %rd3, 128; add.u64 %rd2, words, %rd3;
CODE;
ret;
}
"""


def ptx_of(source):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine("sm_75")
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return machine.emit_assembly(module)


def made(function, *arguments):
    """The handle that a call writes to its first argument."""
    handle = c_void_p()
    assert function(byref(handle), *arguments) == 0
    return handle


def enter(driver, device=0):
    cuda = driver.library
    assert cuda.cuInit(0) == cuda.cuCtxSetCurrent(made(cuda.cuDevicePrimaryCtxRetain, device)) == 0
    return cuda


def text_around(code):
    """%r9 is the thread's index. %rd0 points to its word of the argument, %rd1 to its word of
    shared memory, and %rd2 to that of the same lane in the other warp."""
    return _AROUND.replace("CODE", code)


class Program:
    """Loads the kernel `f`."""

    def __init__(self, ptx, driver=None):
        self.driver = driver or Driver()
        self.cuda = enter(self.driver)
        module = made(self.cuda.cuModuleLoadData, ptx.encode())
        self._function = made(self.cuda.cuModuleGetFunction, module, b"f")

    @classmethod
    def around(cls, code, driver=None):
        return cls(text_around(code), driver)

    def launch(self, *addresses, grid=1, block=64, shared=0, stream=0):
        values = [c_uint64(address) for address in addresses]
        parameters = (c_void_p * len(values))(*map(addressof, values))
        shape = grid, 1, 1, block, 1, 1, shared
        return self.cuda.cuLaunchKernel(self._function, *shape, c_void_p(stream), parameters, None)

    def run(self, *tensors, **launch):
        with self.driver:
            assert self.launch(*(tensor.data_ptr() for tensor in tensors), **launch) == 0
