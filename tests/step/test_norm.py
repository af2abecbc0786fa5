import math

import pytest
import torch

from hoststep._formats import FLOAT_DTYPES
from hoststep._step.norm import Norm, norm_row


def _norm(*grads):
    return Norm().measure(dict(enumerate(map(norm_row, grads))), len(grads))[0].item()


def _exact(*grads):
    return math.hypot(*(value for grad in grads for value in grad.flatten().tolist()))


def test_mixed_dtypes_and_layouts(target):
    grads = [torch.randn(129, 257).to(dtype)[:, ::2].T for dtype in FLOAT_DTYPES]
    grads += [torch.randn(()), torch.randn(0), torch.randn(5).expand(7, 5)]
    assert _norm(*grads) == pytest.approx(_exact(*grads), rel=1e-6)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_finite_gradients_do_not_overflow(dtype):
    largest = min(torch.finfo(dtype).max, 1e300)
    grads = torch.full((20_001,), largest, dtype=dtype), torch.full((5,), 3e38)
    assert _norm(*grads) == pytest.approx(_exact(*grads), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tiny_gradients_do_not_underflow(dtype):
    grad = torch.full((1001,), torch.finfo(dtype).smallest_normal / 4, dtype=dtype)
    assert _norm(grad) == pytest.approx(_exact(grad), rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
def test_one_nonfinite_element_shows_wherever_it_is(dtype, poison):
    for place in (0, 8191, 8192, 20_000):
        grad = torch.ones(20_001, dtype=dtype)
        grad[place] = poison
        assert not math.isfinite(_norm(torch.ones(3), grad))
