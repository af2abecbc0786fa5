"""Every rank knows every rank's data from its seed, and works out the answer with plain torch."""

import itertools
import operator
from dataclasses import replace
from functools import partial, reduce
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from hoststep._backends.cpu.collective import SLOT_BYTES
from hoststep._backends.cpu.targets import available_targets
from hoststep.distributed import _connect
from tests.distributed.ranks import direct, each_size, launch, launch_all, mapped_segments
from tests.tools import linux_only

pytestmark = linux_only
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def terms_of(me, length, dtype):
    """Of such different magnitudes that another order or precision gives other bits."""
    generator = torch.Generator().manual_seed(length)
    values = torch.randn(me.ranks, length, generator=generator)
    return (values * 8.0 ** torch.randint(-3, 3, values.shape, generator=generator)).to(dtype)


def in_rank_order(terms, op=ReduceOp.SUM):
    total = reduce(operator.add, terms.to(torch.promote_types(terms.dtype, torch.float32)))
    divisor = torch.full_like(total, len(terms) if op == ReduceOp.AVG else 1)
    return (total / divisor).to(terms.dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def sums_and_averages(me):
    assert mapped_segments()
    for dtype in FLOATS:
        slot = SLOT_BYTES // dtype.itemsize
        for length in (0, 1, 7, 17, 1023, 1025, 20_001, slot, slot + 1, 3 * slot + 5):
            terms = terms_of(me, length, dtype)
            average = partial(dist.all_reduce, op=ReduceOp.AVG)
            for all_reduce, op in ((direct, ReduceOp.SUM), (average, ReduceOp.AVG)):
                padded = torch.full((length + 2,), 7, dtype=dtype)
                all_reduce(padded[1:-1].copy_(terms[me.rank]))
                assert_same(padded[1:-1], in_rank_order(terms, op))
                assert padded[0] == padded[-1] == 7


def special_values(me):
    for dtype in FLOATS:
        info = torch.finfo(dtype)
        values = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, info.max, info.smallest_normal / 4]
        terms = torch.tensor(list(itertools.product(values, repeat=me.ranks)), dtype=dtype).t()
        tensor, expected = terms[me.rank].clone(), in_rank_order(terms)
        flushing = torch.set_flush_denormal(me.rank == 0) and me.rank == 0
        direct(tensor)
        assert (torch.tensor(1e-39) * 2 == 0) == flushing
        torch.set_flush_denormal(False)
        assert_same(tensor, expected)
        assert torch.equal(tensor.nan_to_num().signbit(), expected.nan_to_num().signbit())


def other_dtypes_and_operations(me):
    oracles = {
        "SUM": lambda terms: terms.sum(0),
        "PRODUCT": lambda terms: terms.prod(0),
        "MIN": lambda terms: terms.amin(0),
        "MAX": lambda terms: terms.amax(0),
        "BAND": partial(reduce, operator.and_),
        "BOR": partial(reduce, operator.or_),
        "BXOR": partial(reduce, operator.xor),
    }
    integers = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
    torch.manual_seed(0)
    for (name, oracle), dtype in itertools.product(oracles.items(), integers + FLOATS):
        if name.startswith("B") and dtype.is_floating_point:
            continue
        for shape in [(), (0,), (3, 11)] + [(70_001,)] * (dtype is torch.int64):
            terms = torch.randint(4, (me.ranks, *shape)).to(dtype)
            tensor = terms[me.rank].clone()
            dist.all_reduce(tensor, getattr(ReduceOp, name))
            assert_same(tensor, oracle(terms).to(dtype))
    for all_reduce in (direct, dist.all_reduce):
        tensor = me.own(5) * (1 + 2j)
        all_reduce(tensor)
        assert tensor.eq(me.total * (1 + 2j)).all()


def layouts(me):
    """Each rank has a different one in the same call."""
    makers = [
        lambda values: values.clone(),
        lambda values: values.t().contiguous().t(),
        lambda values: values.new_zeros(4, 12)[:, ::2].copy_(values),
        lambda values: torch._neg_view(-values),
    ]
    for turn, dtype in itertools.product(range(4), (torch.float32, torch.int64)):
        values = torch.arange(24, dtype=dtype).view(4, 6)
        for all_reduce in (direct, dist.all_reduce):
            tensor = makers[(me.rank + turn) % 4](values * (me.rank + 1))
            all_reduce(tensor)
            assert_same(tensor, values * me.total)
    conjugated = (me.own(5) * 1j).conj() if me.rank else me.own(5) * -1j
    direct(conjugated)
    assert conjugated.eq(me.total * -1j).all()


def sparse_tensors(me):
    """Rank r names row 0, and row r, r times each. So rank 0 has no entries."""

    def entries(rank):
        rows = torch.tensor([[0, rank] * rank], dtype=torch.int64)
        return torch.sparse_coo_tensor(rows, torch.ones(2 * rank, 3), (5, 3), check_invariants=True)

    expected = sum(entries(rank).to_dense() for rank in range(me.ranks))
    for op, divisor in ((ReduceOp.SUM, 1), (ReduceOp.AVG, me.ranks)):
        tensor = entries(me.rank)
        dist.all_reduce(tensor, op)
        torch.testing.assert_close(tensor.to_dense(), expected / divisor)


def autograd_and_inference(me):
    for stride in (1, 2):
        parameter = torch.nn.Parameter(me.own(8)[::stride])
        loss = parameter.square().sum()
        direct(parameter)
        assert parameter.eq(me.total).all()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        for dtype in (torch.float32, torch.int32):
            with torch.inference_mode():
                tensor = me.own(8, dtype=dtype)[::stride]
            dist.all_reduce(tensor, async_op=True).wait()
            assert tensor.eq(me.total).all()


def ordering(me):
    """On two ranks, i and i+1 always make 2i+1."""
    tensor = torch.empty(33)
    for i in range(10_000):
        direct(tensor.fill_(i + me.rank))
        assert tensor.tolist() == [me.ranks * i + me.total - me.ranks] * 33


def changing_sizes(me):
    """A slot must not be refilled while a slower rank still reads it, whichever scheme ran."""
    generator = torch.Generator().manual_seed(0)
    for i, exponent in enumerate(torch.rand(300, generator=generator).tolist()):
        tensor = torch.full((int((SLOT_BYTES // 2) ** exponent),), float(i + me.rank))
        direct(tensor)
        assert tensor.min() == tensor.max() == me.ranks * i + me.total - me.ranks


@each_size
def test_results(ranks):
    checks = [
        sums_and_averages,
        special_values,
        other_dtypes_and_operations,
        layouts,
        sparse_tensors,
        autograd_and_inference,
        ordering,
        changing_sizes,
    ]
    launch_all(checks, ranks)


def mixed_targets(me):
    targets = available_targets()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOSTSTEP_TARGET", targets[me.rank % len(targets)].name)
        me.init()
    sums_and_averages(me)


def test_ranks_on_different_targets_get_the_same_bits():
    launch(mixed_targets, 3, backend=None)


def mixed_staging(me):
    target = replace(available_targets()[0], shares_through_cache=me.rank == 0)
    with mock.patch.object(_connect, "choose_target", return_value=target):
        me.init()
    sums_and_averages(me)


def test_staging_through_the_cache_or_past_it_gives_the_same_bits():
    launch(mixed_staging, 2, backend=None)


def past_two_gibibytes(me):
    period = 251  # No chunk is a multiple of it, so a misplaced one shows.
    pattern = torch.arange(period, dtype=torch.float32)
    tensor = (pattern + me.rank).repeat(2**29 // period + 1000, 1)
    assert tensor.nbytes > 2**31
    direct(tensor)
    assert_same(tensor.amin(0), 2 * pattern + 1)
    assert_same(tensor.amax(0), 2 * pattern + 1)


@pytest.mark.exhaustive
def test_past_two_gibibytes():
    launch(past_two_gibibytes, 2)
