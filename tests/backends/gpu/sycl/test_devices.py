import os
import subprocess
import sys

import pytest
import torch

from hoststep._backends import Row
from hoststep._backends.gpu.sycl.devices import list_devices
from hoststep._kernels import square_sum_kernel


def test_the_cpu_device_is_listed(dpctl):
    assert any("opencl:cpu:0" in line for line in list_devices())


def test_without_dpctl_nothing_is_listed_and_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "dpctl", None)
    assert list_devices() == []
    with pytest.raises(ImportError, match=r"pip install 'dpctl>=0\.22'"):
        Row(square_sum_kernel(torch.float32), 0, None, torch.device("xpu", 0))


WITHOUT_A_RUNTIME = """
import sys, torch, hoststep
from hoststep._backends.gpu.sycl.devices import list_devices
from hoststep._step.norm import norm_row
assert "dpctl" not in sys.modules
assert list_devices() == []
norm_row(torch.ones(2))
"""


@pytest.mark.exhaustive
def test_without_a_runtime_nothing_is_listed_and_the_error_names_one(dpctl):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_RUNTIME],
        env=os.environ | {"ONEAPI_DEVICE_SELECTOR": "!*:*", "HOSTSTEP_TARGET": "sycl"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "RuntimeError: HOSTSTEP_TARGET=sycl found no SYCL CPU device" in done.stderr
    assert "pip install intel-opencl-rt" in done.stderr
