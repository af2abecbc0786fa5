"""Which devices the CUDA back end serves, and what it tells the users of the others."""

import torch

from hoststep._backends.gpu.backend import GpuBackend
from hoststep._backends.gpu.cuda import system
from hoststep._backends.gpu.cuda.ptx import OLDEST_GPU
from hoststep._backends.gpu.cuda.runtime import CudaRuntime
from hoststep._backends.row import unserved


class CudaBackend(GpuBackend):
    def serves(self, device: torch.device) -> bool:
        """Raises ValueError, with the reason, for a "cuda" device that it cannot serve."""
        if system.ordinal_of(device) is None:
            return False
        self.device(device)
        return True

    def identify(self, device: torch.device) -> int:
        ordinal = system.ordinal_of(device)
        assert ordinal is not None
        return ordinal

    def open(self, device: torch.device) -> CudaRuntime:
        if torch.version.hip:  # ROCm builds of torch call their devices "cuda" too.
            raise unserved(f"{device}, which is an AMD GPU (ROCm)")
        try:
            runtime = CudaRuntime(self.identify(device))
        except OSError as error:
            raise unserved(f"{device}, since NVIDIA's driver did not load ({error})") from error
        if runtime.capability < OLDEST_GPU:
            raise unserved("{}, which is older than sm_{}{}".format(runtime.name, *OLDEST_GPU))
        return runtime


CUDA = CudaBackend()
