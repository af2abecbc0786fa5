"""Arbitrary layouts, and their addresses counted one by one."""

from itertools import product
from operator import mul

from hypothesis import strategies as st

shapes = st.lists(st.integers(0, 5), max_size=4).map(tuple)


def any_strides(shape):
    """They may repeat elements."""
    return st.tuples(*(st.integers(0, 14) for _ in shape))


@st.composite
def distinct_strides(draw, shape):
    """Dimensions in any order, with or without gaps."""
    strides, step = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = step = step * draw(st.sampled_from([1, 1, 2])) + draw(st.integers(0, 1))
        step *= max(shape[dim], 1)
    return tuple(strides)


def offsets(shape, strides):
    return [sum(map(mul, index, strides)) for index in product(*map(range, shape))]
