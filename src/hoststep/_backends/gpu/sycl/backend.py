"""Which devices the SYCL back end serves."""

import torch

from hoststep._backends.cpu.targets import requested_target
from hoststep._backends.gpu.backend import GpuBackend
from hoststep._backends.gpu.device import Runtime
from hoststep._backends.gpu.sycl.runtime import CpuDeviceRuntime, XpuRuntime


class SyclBackend(GpuBackend):
    def serves(self, device: torch.device) -> bool:
        return device.type == "xpu" or (device.type == "cpu" and requested_target() == "sycl")

    def identify(self, device: torch.device) -> torch.device:
        if device == torch.device("xpu"):
            return torch.device("xpu", torch.xpu.current_device())
        return device

    def open(self, device: torch.device) -> Runtime:
        return (XpuRuntime if device.type == "xpu" else CpuDeviceRuntime)(self.identify(device))


SYCL = SyclBackend()
