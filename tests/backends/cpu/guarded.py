"""A script that runs kernels on tensors between inaccessible pages. A stray access ends it."""

import ctypes
import faulthandler
import mmap
import os
from itertools import product

import torch

from hoststep._backends import Work, launch
from hoststep._backends.cpu.targets import available_targets
from tests.backends.cpu.reducing import SCALED_LINES, SCALED_WHOLE, SCALING, row_over, spread
from tests.backends.cpu.workload import KERNELS, assert_same_outcome, inputs, outcome

NAMES = ["adamw", "amsgrad-bf16-int8", "adam-fp16-bf16", "adam-fp64", "lamb-fp16-bf16", "norm-fp16"]
SHAPES = [(1, 1), (1, 7), (3, 5), (1, 17), (1, 127), (3, 43), (32, 32), (3, 2731), (2, 8192)]
PLANES = [(1, 1, 1), (5, 3, 3), (2, 300, 27), (1, 9, 48), (1, 2, 8203)]
_FILLER = 0xA5
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _guarded(values, strides, at_end, alignment, writable):
    """A copy of `values` against a guard page, and a check that only its own bytes changed."""
    last = sum(stride * (size - 1) for stride, size in zip(strides, values.shape, strict=True))
    size, page = (last + 1) * values.itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    inside = torch.frombuffer(memory, dtype=torch.uint8, count=room, offset=page).fill_(_FILLER)
    start = (room - size) // alignment * alignment if at_end else 0

    def view(of):
        return of[start : start + size].view(values.dtype).as_strided(values.shape, strides)

    def check():
        expected = torch.full_like(inside, _FILLER)
        view(expected).view(bits).copy_(view(inside).view(bits))
        assert torch.equal(inside, expected), "a byte beside the tensor was written"

    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.itemsize]
    view(inside).copy_(values)
    assert _mprotect(inside.data_ptr() - page, room + 2 * page, 0) == 0
    assert _mprotect(inside.data_ptr(), room, mmap.PROT_READ | mmap.PROT_WRITE * writable) == 0
    return view(inside), check


def _run_guarded(name, shape, strided, at_end):
    kernel, tensors, checks = KERNELS[name], inputs(name, shape), []
    for slot, buffer in enumerate(kernel.buffers):
        strides = tensors[slot].stride()
        if strided and buffer in kernel.walked and not buffer.streaming:
            strides = (2, 2 * shape[0] + 1) if slot == 1 else (3 * shape[1] + 1, 3)
        alignment = 64 if buffer.streaming else 1
        writable = buffer in kernel.stores or buffer in kernel.results
        tensors[slot], check = _guarded(tensors[slot], strides, at_end, alignment, writable)
        checks.append(check)
    assert_same_outcome(outcome(name, tensors), outcome(name, inputs(name, shape)))
    for check in checks:
        check()


def _reduce_guarded(kernel, shape, at_end):
    """Values by row and column, which are read in place, and the results."""
    planes, height, width = shape
    tensors = [spread(*shape), spread(planes, height, 1), spread(planes, 1, width)]
    written = [kernel is SCALING, False, False]
    row, results = row_over(kernel, shape, tensors)
    guarded = [
        _guarded(tensor, tensor.stride(), at_end, 1, writable)
        for tensor, writable in zip(tensors + results, written + [True] * len(results), strict=True)
    ]
    launch([row], Work.KERNELS)
    for place, (copy, _) in enumerate(guarded):
        row.addresses[place] = copy.data_ptr()
    launch([row], Work.KERNELS)
    assert_same_outcome([copy for copy, _ in guarded], tensors + results)
    for _, check in guarded:
        check()


if __name__ == "__main__":
    faulthandler.enable()
    torch.set_num_threads(1)
    for target in available_targets():
        os.environ["HOSTSTEP_TARGET"] = target.name
        for case in product(NAMES, SHAPES, (False, True), (False, True)):
            print(target.name, *case, flush=True)
            _run_guarded(*case)
    del os.environ["HOSTSTEP_TARGET"]
    for case in product((SCALED_LINES, SCALED_WHOLE, SCALING), PLANES, (False, True)):
        print(*case, flush=True)
        _reduce_guarded(*case)
