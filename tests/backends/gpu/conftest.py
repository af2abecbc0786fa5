import pytest

from tests.backends.gpu.machines import CUDA_MACHINES, SYCL_MACHINES, machine_called, needs_sycl


@pytest.fixture(params=CUDA_MACHINES + SYCL_MACHINES)
def machine(request):
    return machine_called(request.param)


@pytest.fixture(params=CUDA_MACHINES)
def cuda(request):
    return machine_called(request.param)


@pytest.fixture
def dpctl():
    """Skips unless there is a SYCL CPU device."""
    return needs_sycl()
