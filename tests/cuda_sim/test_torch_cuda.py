"""The simulated "cuda" tensors: torch's own code works on them, and mistakes show."""

import copy
import io

import pytest
import torch

from tests.cuda_sim import Fault
from tests.cuda_sim.support import Program
from tests.cuda_sim.torch_cuda import can_simulate, simulated_cuda

pytestmark = pytest.mark.skipif(not can_simulate(), reason="needs Linux and a CPU build of torch")
INCREASE = "ld.global.b32 %r0, [%rd0]; add.u32 %r0, %r0, 1; st.global.b32 [%rd0], %r0"


@pytest.fixture
def driver():
    with simulated_cuda(devices=2) as driver:
        yield driver


def test_torchs_optimizer_steps_and_resumes_as_on_the_cpu(driver):
    def trained(device):
        weight = torch.nn.Parameter(torch.arange(6.0).view(2, 3).to(device).T)
        weight.grad = torch.tensor([[1.0, -2.0]] * 3, device=device)
        (optimizer := torch.optim.AdamW([weight], foreach=False)).step()
        torch.save(copy.deepcopy(optimizer.state_dict()), file := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        optimizer.step()
        assert optimizer.state[weight]["exp_avg"].device == torch.device(device)
        return weight.tolist()

    assert trained("cuda:1") == trained("cpu")


def test_a_copy_that_does_not_block_arrives_late(driver):
    copy = (torch.tensor([33, 66], device="cuda") % 32).to("cpu", non_blocking=True)
    copy.zero_()
    assert (copy.is_pinned(), copy.tolist(), driver.counts.bytes_to_host) == (True, [0, 0], 16)
    torch.cuda.synchronize()
    assert copy.tolist() == [1, 2]


def test_sparse_tensors_move_and_coalesce(driver):
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True).cuda()
    assert (sparse.coalesce().values().is_cuda, sparse.to_dense().tolist()) == (True, [0, 5, 0])


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_a_tensor_on_another_device_is_refused(driver, other):
    program, stranger = Program.around(INCREASE, driver), torch.zeros(64, device=other)
    with pytest.raises(RuntimeError, match="same device"):
        torch.zeros(64, device="cuda").add_(stranger)
    program.launch(stranger.data_ptr())
    with pytest.raises(Fault, match="out-of-bounds"):
        torch.cuda.synchronize()


def test_operations_follow_the_current_stream_and_reading_waits(driver):
    program, side = Program.around(INCREASE, driver), torch.cuda.Stream()
    words = torch.zeros(64, dtype=torch.int32, device="cuda")
    program.launch(words.data_ptr(), stream=side.cuda_stream)
    early = words.sum()
    torch.cuda.current_stream().wait_stream(side)
    late = words.sum()
    assert driver.counts.waits == 0
    assert (early.item(), late.item(), driver.counts.waits) == (0, 64, 2)
