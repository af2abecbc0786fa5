"""Which gradients cross during backward, and what crosses again at the step."""

import gc

import pytest
import torch

import hoststep
from hoststep._placement.offload import device as devices
from tests.offload.support import BUCKET, accelerator, random_backward

LAYERS, BUCKET_BYTES = 4, 4 * BUCKET
EVERYTHING = LAYERS * BUCKET_BYTES


class Run:
    """Each layer is one bucket. Results are bytes that went to the host."""

    def __init__(self, device, downloads):
        layers = [torch.nn.Linear(16, 16, bias=False) for _ in range(LAYERS)]
        self.model = torch.nn.Sequential(*layers).to(device)
        self.params = list(self.model.parameters())
        self.optimizer = hoststep.AdamW(self.params, offload=True)
        self.inputs, self.downloads = torch.randn(2, 16, device=device), downloads

    def _crossed(self, action):
        self.downloads.clear()
        action()
        return sum(self.downloads)

    def backward(self):
        return self._crossed(self.model(self.inputs).sum().backward)

    def step(self):
        crossed = self._crossed(self.optimizer.step)
        self.optimizer.zero_grad()
        return crossed

    def iterate(self, passes=1):
        return [*(self.backward() for _ in range(passes)), self.step()]


@pytest.fixture
def run(device, downloads):
    return Run(device, downloads)


def test_later_layers_cross_while_backward_is_still_running(run):
    assert run.iterate() == [0, 2 * EVERYTHING]
    before_first_layer = []
    run.params[0].register_hook(lambda _: before_first_layer.append(sum(run.downloads)))
    assert run.iterate() == [EVERYTHING, 0]
    assert before_first_layer == [EVERYTHING - BUCKET_BYTES]


def test_accumulation_copies_once_even_after_a_short_batch(run):
    run.iterate(3)
    run.iterate(3)
    assert run.iterate(3) == [0, 0, EVERYTHING, 0]
    assert run.iterate(1) == [0, EVERYTHING]
    assert run.iterate(3) == [0, 0, EVERYTHING, 0]
    run.iterate(2)
    run.iterate(2)
    assert run.iterate(2) == [0, EVERYTHING, 0]


def test_a_step_left_out_costs_no_later_overlap(run):
    run.iterate()
    run.iterate()
    run.backward()
    run.optimizer.zero_grad()
    assert run.iterate() == run.iterate() == [EVERYTHING, 0]


def swap_two_halves(tensor):
    tensor.copy_(tensor.roll(8, 0))


def flip_two_signs(tensor):
    tensor.view(-1)[[1, 3]] *= -1


def flip_the_last_bit(tensor):
    tensor.view(-1).view(torch.int32)[-1] ^= 1


@pytest.mark.parametrize(
    "change", [swap_two_halves, flip_two_signs, flip_the_last_bit, torch.Tensor.neg_]
)
@pytest.mark.parametrize("of", ["gradient", "weight"])
def test_only_what_changed_crosses_again(run, change, of):
    run.iterate()
    run.backward()
    change((run.params[2].grad if of == "gradient" else run.params[2]).data)
    assert run.step() == BUCKET_BYTES


def test_copies_that_keep_going_stale_pause_and_then_resume(run):
    run.iterate()
    early = []
    for _ in range(12):
        early.append(run.backward() // EVERYTHING)
        # A copy that ran late would find the clipped values, and so not be stale.
        getattr(torch, run.inputs.device.type).synchronize()
        torch.nn.utils.clip_grad_norm_(run.params, 1e-3)
        assert run.step() == EVERYTHING
    assert early == [1, 1, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0]
    assert [run.iterate() for _ in range(7)][-3:] == [[EVERYTHING, 0]] * 3


def test_small_tensors_between_large_ones_share_a_bucket(downloads):
    params = [torch.ones(size, requires_grad=True) for size in (BUCKET, 4) * 5]
    random_backward(params)
    hoststep.AdamW(params, offload=True).step()
    assert sorted(downloads) == [5 * 16] * 2 + [BUCKET_BYTES] * 10


def test_hooks_go_with_their_optimizer(run):
    run.iterate()
    run.optimizer = None
    gc.collect()
    assert run.backward() == 0
    assert not any(param._post_accumulate_grad_hooks for param in run.params)


def test_nothing_is_sent_while_a_graph_is_captured(run, monkeypatch):
    run.iterate()
    monkeypatch.setattr(devices.Device, "is_capturing", lambda _: True)
    assert run.iterate() == [0, EVERYTHING]


@pytest.mark.gpu
def test_backward_can_be_captured_in_a_cuda_graph(downloads):
    device = accelerator()
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    run, side = Run(device, downloads), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run.iterate()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert run.backward() == 0
    graph.replay()
    assert run.step() == EVERYTHING
