"""What each platform runs: checks of its own, then one line with a hash of each case's results.

It needs only hoststep. Inputs are made from integers, and no case has a reduction of torch's, so
every platform owes the same bits.
"""

import ctypes
import hashlib
import json
import platform
import signal
import sys
import warnings

import llvmlite
import torch

import hoststep
from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import choose_target
from hoststep._placement.interrupts import Uninterrupted
from hoststep._probe import native, plain
from hoststep.deepspeed import cpu_adam
from tests.platforms.pool import check_that_torchs_threads_work

SHAPES = [(130, 257), (37,)]  # Enough for two threads, with ragged ends.
LARGE_FRAME = f"""define i64 @deep(i64 %index) {jit.ATTRIBUTES} {{
    %frame = alloca [65536 x i64]
    %place = getelementptr i64, ptr %frame, i64 %index
    store volatile i64 7, ptr %place
    %found = load volatile i64, ptr %place
    ret i64 %found
}}"""


def values(shape, salt, dtype=torch.float32):
    index = torch.arange(torch.Size(shape).numel())
    return (((index * 7919 + salt * 104729) % 8191 - 4095) / 4096).reshape(shape).to(dtype)


def weights(dtype=torch.float32):
    return [values(shape, 0, dtype).requires_grad_() for shape in SHAPES]


def dense(weight, step):
    return values(weight.shape, step, weight.dtype)


def sparse(weight, step):
    rows = torch.tensor([[step, 90, 7, 90]])
    entries = values((4, weight.shape[1]), step)
    return torch.sparse_coo_tensor(rows, entries, weight.shape, check_invariants=True)


def results(optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        yield weight
        state = optimizer.state[weight]
        yield from (state[key] for key in sorted(state) if torch.is_tensor(state[key]))


def train(optimizer, gradient=dense):
    for step in 1, 2, 3:
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad = gradient(weight, step)
        optimizer.step()
    return optimizer


def clipped():
    optimizer = train(hoststep.AdamW(weights(torch.bfloat16), max_grad_norm=1.0))
    return [*results(optimizer), optimizer.grad_norm]


def undone():
    optimizer = train(hoststep.SGD(weights(), lr=0.1, momentum=0.9, undo=True))
    before = digest(results(optimizer))
    optimizer.step()
    assert digest(results(optimizer)) != before
    optimizer.rollback()
    assert digest(results(optimizer)) == before
    return results(optimizer)


def changed_between_steps():
    """The probe has to see new memory and a new option, and to tell autograd of the step."""
    optimizer = train(hoststep.AdamW(params := weights()))
    params[0].data = values(SHAPES[0], 9)
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()
    version = params[0]._version
    optimizer.step()
    assert params[0]._version > version
    return results(optimizer)


@hoststep.optimizer(mean=hoststep.State())
def Tiger(weight, grad, state, *, lr=1e-3, beta=0.965):
    state.mean = torch.lerp(grad, state.mean, beta)
    return weight - lr / state.step**0.5 * state.mean.sign()


def deepspeed_op():
    weight, mean, square = values(SHAPES[0], 0), torch.zeros(SHAPES[0]), torch.zeros(SHAPES[0])
    cpu_adam.create_adam(0)
    for step in 1, 2, 3:
        options = 1e-3, 0.9, 0.999, 1e-8, 0.01, True
        cpu_adam.adam_update(0, step, *options, weight, dense(weight, step), mean, square)
    return weight, mean, square


CASES = {
    "AdamW, changed between steps": changed_between_steps,
    "AdamW, bf16, clipped": clipped,
    "Adam, bf16, int8 state": lambda: results(
        train(hoststep.Adam(weights(torch.bfloat16), state_dtype=torch.int8))
    ),
    "Lion, fp16, stochastic": lambda: results(
        train(hoststep.Lion(weights(torch.float16), rounding="stochastic"))
    ),
    "Lamb": lambda: results(train(hoststep.Lamb(weights()))),
    "SGD, undone": undone,
    "Adagrad, fp64, strided": lambda: results(
        train(hoststep.Adagrad([values((130, 514), 0, torch.float64)[:, ::2].requires_grad_()]))
    ),
    "SparseAdam": lambda: results(train(hoststep.SparseAdam(weights()[:1]), sparse)),
    "a user's rule": lambda: results(train(Tiger(weights()))),
    "DeepSpeed's cpu_adam": deepspeed_op,
}


def digest(tensors):
    total = hashlib.sha256()
    for tensor in tensors:
        assert tensor.isfinite().all()
        flat = tensor.detach().contiguous()
        total.update(ctypes.string_at(flat.data_ptr(), flat.nbytes))
    return total.hexdigest()[:16]


def require_the_native_probe():
    def refuse(*_):
        raise AssertionError("the plain probe ran")

    if sys.platform == "win32" and torch.__version__ < "2.7":  # These export no C interface.
        assert "aoti_torch_get" in native.find()
        return "plain"
    assert isinstance(native.find(), native.NativeProbe), native.find()
    plain.probe = refuse
    return "native"


def check_a_large_frame():
    """Windows grows a stack a page at a time, so this needs its stack probes to link and run."""
    address = jit.load(LARGE_FRAME, choose_target())["deep"]
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(0) == 7


def check_that_an_interrupt_waits():
    events = []
    signal.signal(signal.SIGINT, lambda *_: events.append("handled"))
    with Uninterrupted():
        signal.raise_signal(signal.SIGINT)
        events.append("finished")
    signal.raise_signal(signal.SIGINT)
    assert events == ["finished", "handled", "handled"], events


if __name__ == "__main__":
    warnings.filterwarnings("error", "hoststep")
    check_that_torchs_threads_work()
    probe = require_the_native_probe()
    check_a_large_frame()
    check_that_an_interrupt_waits()
    digests = {name: digest(case()) for name, case in CASES.items()}
    system = f"{platform.system()} {platform.machine()} ({choose_target().name}, {probe} probe)"
    versions = f"torch {torch.__version__}, llvmlite {llvmlite.__version__}"
    print("DIGEST", json.dumps({"what": f"{system}, {versions}", "digests": digests}))
