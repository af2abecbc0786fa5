"""The allreduce's native check of its tensor, against torch's own description of it."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hoststep._probe import native


def claim(tensor):
    return native.find().claim(tensor, tensor.dtype.itemsize)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2, 3, 6, 9])), max_size=3),
    st.integers(0, 2),
    st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
    st.integers(-1, 1),
)
def test_it_takes_what_is_contiguous_and_in_its_storage(dims, offset, dtype, spare_bytes):
    shape, strides = zip(*dims, strict=True) if dims else ((), ())
    tensor = torch.ones(64, dtype=dtype).as_strided(shape, strides, offset)
    tensor.untyped_storage().resize_(offset * dtype.itemsize + tensor.nbytes + spare_bytes)
    version, fits = tensor._version, tensor.is_contiguous() and spare_bytes >= 0
    assert claim(tensor) == (tensor.data_ptr() if fits else 0)
    assert tensor._version == version + fits


def test_it_takes_parameters_and_inference_tensors():
    with torch.inference_mode():
        inferred = torch.ones(3)
    for tensor in torch.nn.Parameter(torch.ones(3)), inferred:
        assert claim(tensor) == tensor.data_ptr()


_LIVING = torch.ones(3)
OTHERS = {
    "negated": lambda: torch._neg_view(torch.ones(3)),
    "sparse": lambda: torch.ones(3).to_sparse(),
    "mkldnn": lambda: torch.ones(3).to_mkldnn(),
    "meta": lambda: torch.ones(3, device="meta"),
    "zero": lambda: torch._efficientzerotensor(3),
    "empty": lambda: torch.ones(0),
    "subclass": lambda: torch.ones(3).as_subclass(type("Own", (torch.Tensor,), {})),
    "proxy": lambda: weakref.proxy(_LIVING),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_it_leaves_every_other_kind_to_python(kind):
    assert claim(OTHERS[kind]()) == 0
