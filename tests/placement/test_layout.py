import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hoststep._backends.memory import extent, overlaps_itself
from hoststep._ir import Buffer, Kernel, element_index
from hoststep._placement.binding import bind, run_once
from hoststep._placement.layout import dense_like, dense_strides, memory_order, plan_walk
from tests.placement.strategies import any_strides, distinct_strides, offsets, shapes

OUT, IN = Buffer("out", torch.int32), Buffer("in", torch.int32)
ADD = Kernel("add", [OUT, IN], {OUT: OUT.load() + IN.load()})
NUMBER = Kernel("number", [OUT], {OUT: element_index()})
thorough = settings(max_examples=200)


def _memory(shape, strides):
    return torch.randint(1000, (max(offsets(shape, strides), default=0) + 3,), dtype=torch.int32)


@thorough
@given(st.data(), shapes)
def test_extent_and_self_overlap(data, shape):
    strides = data.draw(any_strides(shape))
    visited = offsets(shape, strides)
    assert extent(torch.int16, shape, strides) == 2 * (max(visited, default=-1) + 1)
    if visited:
        assert overlaps_itself(shape, strides) == (len(set(visited)) < len(visited))


@thorough
@given(st.data(), shapes)
def test_any_two_layouts_meet_element_by_element(data, shape):
    strides = data.draw(any_strides(shape) | distinct_strides(shape))
    in_strides = data.draw(any_strides(shape) | distinct_strides(shape))
    memory, addend = _memory(shape, strides), _memory(shape, in_strides)
    expected = memory.clone()
    tensors = [memory.as_strided(shape, strides, 1), addend.as_strided(shape, in_strides, 1)]
    visited = offsets(shape, strides)
    if len(set(visited)) < len(visited):
        with pytest.raises(ValueError, match="out overlaps itself"):
            bind(ADD, tensors)
        return
    run_once(bind(ADD, tensors), {})
    for offset, in_offset in zip(visited, offsets(shape, in_strides), strict=True):
        expected[1 + offset] += addend[1 + in_offset]
    assert torch.equal(memory, expected)


@thorough
@given(st.data(), shapes)
def test_elements_are_numbered_in_memory_order(data, shape):
    strides = data.draw(distinct_strides(shape))
    memory = _memory(shape, strides)
    run_once(bind(NUMBER, [memory.as_strided(shape, strides)], first_index=5), {})
    assert memory[sorted(offsets(shape, strides))].tolist() == [*range(5, 5 + math.prod(shape))]


@thorough
@given(st.data(), shapes)
def test_dense_like_is_walked_as_a_plain_array(data, shape):
    strides = data.draw(distinct_strides(shape))
    weight = _memory(shape, strides).as_strided(shape, strides)
    dense = dense_like(weight)
    assert sorted(offsets(shape, dense.stride())) == list(range(weight.numel()))
    assert memory_order(dense) == memory_order(weight)
    for lead in (weight, dense):
        descriptions = tuple((t.dtype, t.shape, t.stride()) for t in (lead, dense))
        walk = plan_walk(ADD, descriptions, tuple(lead.shape), memory_order(lead))
        assert walk.strides is None or (lead is weight and walk.strides.of_buffers[1] is None)


def test_dense_strides_are_torchs_memory_formats():
    for format in (torch.contiguous_format, torch.channels_last):
        tensor = torch.empty(2, 3, 4, 5, memory_format=format)
        assert dense_strides(tensor.shape, memory_order(tensor)) == tensor.stride()


def test_sizes_beyond_32_bits():
    walk = plan_walk(ADD, ((torch.int32, (2**17, 2**17), (2**17, 1)),) * 2, (2**17, 2**17), (0, 1))
    assert walk == (2**34, None)
