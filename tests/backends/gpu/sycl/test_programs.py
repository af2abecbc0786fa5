import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from hoststep._backends.gpu.layout import Variant
from hoststep._backends.gpu.sycl.runtime import BUILD_OPTIONS, CpuDeviceRuntime, needs_float64
from hoststep._backends.gpu.sycl.spirv import spirv
from hoststep._kernels import square_sum_kernel, update_kernel
from tests.backends.catalogue import SAMPLES, every_kernel
from tests.backends.cpu.reducing import LINES
from tests.tools import needs_program

WITHOUT_FLOAT64 = ["adamw", "adam-fp16-bf16", "adagrad-fp16-int8", "lion-fp16"]


def run_on_modules(command, kernels, folder):
    """Runs `command` with each kernel's SPIR-V file as its last argument."""
    needs_program(command[0], "intel-opencl-icd" if command[0] == "ocloc" else "spirv-tools")

    def run(number, kernel):
        path = folder / f"{number}.spv"
        path.write_bytes(spirv(Variant(kernel)))
        return subprocess.run(
            [*command, path.name], cwd=folder, capture_output=True, text=True, timeout=120
        )

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(kernels, pool.map(run, range(len(kernels)), kernels), strict=True))


def failures(results):
    return {
        kernel: done.stdout + done.stderr for kernel, done in results.items() if done.returncode
    }


def ocloc(device):
    options = ["-device", device, "-options", BUILD_OPTIONS]
    return ["ocloc", "compile", "-spirv_input", *options, "-file"]


@pytest.fixture(scope="module")
def kernels():
    return [*dict.fromkeys(every_kernel()), LINES]


@pytest.mark.exhaustive
def test_every_kernel_is_valid_spirv(kernels, tmp_path):
    validate = ["spirv-val", "--target-env", "opencl2.2"]
    assert not failures(run_on_modules(validate, kernels, tmp_path))


@pytest.mark.exhaustive
def test_every_kernel_compiles_for_data_center_gpu_max(kernels, tmp_path):
    assert not failures(run_on_modules(ocloc("pvc"), kernels, tmp_path))
    assert len(list(tmp_path.glob("*.bin"))) == len(kernels)


@pytest.mark.exhaustive
def test_only_kernels_that_need_float64_fail_on_a_gpu_without_it(tmp_path):
    narrow = [update_kernel(SAMPLES[name]) for name in WITHOUT_FLOAT64]
    wide = [update_kernel(SAMPLES[name]) for name in ("lamb", "adam-fp64", "adagrad-bf16")]
    wide.append(square_sum_kernel(torch.bfloat16))
    assert [kernel for kernel in narrow + wide if needs_float64(Variant(kernel))] == wide
    assert list(failures(run_on_modules(ocloc("dg2"), narrow + wide, tmp_path))) == wide


def test_no_entry_point_may_fuse_a_multiply_and_an_add(tmp_path):
    results = run_on_modules(["spirv-dis"], [update_kernel(SAMPLES["lamb"])], tmp_path)
    (listing,) = (done.stdout for done in results.values())
    assert listing.count("OpEntryPoint") == listing.count("ContractionOff") == 3


def test_a_device_without_float64_is_told_what_needs_it(dpctl, monkeypatch):
    arc = SimpleNamespace(sycl_device=SimpleNamespace(name="Arc A770", has_aspect_fp64=False))
    monkeypatch.setattr(dpctl, "SyclQueue", lambda *_, **__: arc)
    with pytest.raises(RuntimeError, match=r"Arc A770 has no float64.*max_grad_norm.*offload=True"):
        CpuDeviceRuntime(torch.device("cpu")).load(Variant(square_sum_kernel(torch.float32)))
