"""CUDA without a GPU: a stand-in for the driver library, over an interpreter of PTX.

    with Driver(devices=2) as driver:
        cuda = driver.library  # In place of ctypes.CDLL("libcuda.so.1").

CPU tensors stand for device memory. Queued work runs as late as CUDA would allow, so a missing
event or a buffer reused too early gives a wrong result. A bad call returns CUDA's error code, and
what a GPU leaves undefined raises `Fault`. `torch_cuda.simulated_cuda` goes further, and gives
tensors whose device is "cuda". Nothing here comes from hoststep's own code.
"""

from tests.cuda_sim.driver import Driver
from tests.cuda_sim.errors import Fault, Unsupported
from tests.cuda_sim.tensors import HOST, PINNED

__all__ = ["HOST", "PINNED", "Driver", "Fault", "Unsupported"]
