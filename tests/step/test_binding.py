import pytest
import torch

from hoststep._backends import Work, launch
from hoststep._ir import BLOCK, F32, Buffer, Kernel, element_index, scalar, tensor_sum
from hoststep._placement.binding import bind
from tests.backends.catalogue import set_scalars

WEIGHT, GRAD = (Buffer(name, torch.float32) for name in ("weight", "grad"))
SCALES = Buffer("scales", torch.float32, per_block=True)
STEP = Kernel("step", [WEIGHT, GRAD], {WEIGHT: WEIGHT.load() - scalar("lr", F32) * GRAD.load()})
SHARE = Kernel("share", [WEIGHT], {WEIGHT: WEIGHT.load() / tensor_sum(WEIGHT.load()).to(F32)})
RAMP = Kernel("ramp", [WEIGHT, SCALES], {WEIGHT: element_index().to(F32) * SCALES.load()})


def _shrunk(size):
    tensor = torch.ones(2, 3)
    tensor.untyped_storage().resize_(size)
    return tensor


UNFIT = {
    "dtype": (lambda: torch.ones(2, 3).double(), "dtype"),
    "shape": (lambda: torch.ones(3, 2), "shape"),
    "device": (lambda: torch.ones(2, 3, device="meta"), "meta"),
    "sparse": (lambda: torch.ones(2, 3).to_sparse(), "dense"),
    "negated": (lambda: torch.ones(2, 3)._neg_view(), "negated"),
    "zero tensor": (lambda: torch._efficientzerotensor(2, 3), "ZeroTensor"),
    "freed": (lambda: _shrunk(0), "freed"),
    "short": (lambda: _shrunk(20), "too small"),
    "list": (lambda: [1.0], "tensor"),
}


@pytest.mark.parametrize("fault", UNFIT)
def test_an_unfit_tensor_is_named(fault):
    make, cause = UNFIT[fault]
    with pytest.raises((TypeError, ValueError), match=f"grad.*{cause}"):
        bind(STEP, [torch.zeros(2, 3), make()])


@pytest.mark.parametrize("scales", [torch.ones(1), torch.ones(3), torch.ones(4)[::2]])
def test_scales_must_be_one_to_a_block_and_contiguous(scales):
    with pytest.raises(ValueError, match="scales"):
        bind(RAMP, [torch.zeros(BLOCK + 1), scales])


def test_the_rows_of_a_launch_have_their_own_kernels_and_scalars():
    weights, grad = [torch.ones(4) for _ in range(4)], torch.ones(4)
    pairs = zip(weights, (2.0, 0.5, 2.0), strict=False)
    rows = [set_scalars(bind(STEP, [weight, grad]), {"lr": lr}) for weight, lr in pairs]
    rows.insert(1, bind(SHARE, weights[3:]))
    launch(rows, Work.KERNELS)
    assert [weight.unique().item() for weight in weights] == [-1.0, 0.5, -1.0, 0.25]


def test_a_launch_covers_only_the_rows_span():
    weight, scales = torch.zeros(3 * BLOCK + 5), torch.tensor([1.0, 2.0, 3.0, 4.0])
    expected = torch.arange(10, 10 + len(weight)) * scales.repeat_interleave(BLOCK)[: len(weight)]
    row = bind(RAMP, [weight, scales], first_index=10)
    row.span = 2 * BLOCK, len(weight)
    launch([row], Work.KERNELS)
    assert not weight[: 2 * BLOCK].any()
    assert torch.equal(weight[2 * BLOCK :], expected[2 * BLOCK :])
    row.span = 0, 2 * BLOCK
    launch([row], Work.KERNELS)
    assert torch.equal(weight, expected)


def test_a_sum_cannot_be_divided_into_spans():
    row = bind(SHARE, [torch.ones(2 * BLOCK)])
    with pytest.raises(ValueError, match="whole"):
        row.span = 0, BLOCK
