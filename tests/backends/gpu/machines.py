"""The places where GPU kernels run in tests. `with machine() as device` sends tensors to one.

Results are to be read inside the block. Outside it, CPU tensors go to the CPU back end as usual.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from hoststep._backends.gpu import backend
from hoststep._backends.gpu.cuda import system
from hoststep._backends.gpu.cuda.backend import CUDA
from tests.cuda_sim import Driver
from tests.cuda_sim.torch_cuda import can_simulate, simulated_cuda

# The OpenCL loader reads this once, so it is set before any test can ask for devices.
_RUNTIME = Path(sys.prefix, "lib", "libintelocl.so")
if _RUNTIME.exists():
    os.environ.setdefault("OCL_ICD_FILENAMES", str(_RUNTIME))


def _real(name):
    return pytest.param(name, marks=pytest.mark.gpu)


CUDA_MACHINES = ["simulated", _real("cuda")]
AUTOGRAD_MACHINES = ["cpu as cuda", _real("cuda")]
SYCL_MACHINES = ["sycl", _real("xpu")]


@contextmanager
def _standing_in(driver, checking, **seam):
    """The interpreter is slow, so self-checks run only if they are asked for."""
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple(system, load_library=lambda: driver.library, **seam)
        )
        stack.enter_context(mock.patch.object(CUDA, "_devices", {}))
        if not checking:
            stack.enter_context(mock.patch.object(backend, "self_check", lambda *_: None))
        yield driver


@contextmanager
def simulated(checking=False, **machine):
    """Gives the stand-in driver, in whose memory "cuda" tensors are then made."""
    if not can_simulate():
        pytest.skip("only a CPU build of torch on Linux can simulate cuda tensors")
    with simulated_cuda(**machine) as driver, _standing_in(driver, checking):
        yield driver


@contextmanager
def _cpu_as_cuda():
    """CPU tensors count as cuda:0's. Unlike simulated ones, they work with autograd and gloo."""
    with Driver() as driver:
        seam = {"current_stream": driver.current_stream, "allocate": driver.allocate}
        with _standing_in(driver, False, ordinal_of=lambda _: 0, **seam):
            yield torch.device("cpu")
        assert driver.counts.launches


@contextmanager
def _simulated(**options):
    with simulated(**options):
        yield torch.device("cuda", 0)


def needs_sycl():
    dpctl = pytest.importorskip("dpctl")
    if not dpctl.has_cpu_devices():
        pytest.skip("no SYCL CPU device: pip install intel-opencl-rt")
    return dpctl


@contextmanager
def _sycl(**_):
    with mock.patch.dict(os.environ, HOSTSTEP_TARGET="sycl"):
        yield torch.device("cpu")


def machine_called(name):
    if name == "simulated":
        return _simulated
    if name == "cpu as cuda":
        return _cpu_as_cuda
    if name == "sycl":
        needs_sycl()
        return _sycl
    if not getattr(torch, name).is_available():
        pytest.skip(f"no {name} device")
    if name == "xpu" and not torch.xpu.get_device_properties(0).has_fp64:
        pytest.skip("the device has no float64")

    @contextmanager
    def real(devices=1, **_):
        if getattr(torch, name).device_count() < devices:
            pytest.skip(f"needs {devices} {name} devices")
        yield torch.device(name, 0)
        getattr(torch, name).synchronize()

    return real
