"""One result, whatever the target, the threads, the layout or the company in the launch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hoststep._backends import Work, launch
from tests.backends.catalogue import set_scalars
from tests.backends.cpu.workload import (
    KERNELS,
    OF_EVERY_FORMAT,
    assert_same_outcome,
    inputs,
    interpreted,
    outcome,
    row_of,
    scalars_of,
)

every_kernel = pytest.mark.parametrize("name", KERNELS)
every_format = pytest.mark.parametrize("name", OF_EVERY_FORMAT)


def _rows(name, each, **options):
    return [set_scalars(row_of(KERNELS[name], t, **options), scalars_of(name)) for t in each]


@every_kernel
def test_every_target_and_thread_count(name, target, monkeypatch):
    with monkeypatch.context() as plainest:
        plainest.setenv("HOSTSTEP_TARGET", "generic")
        plainest.setenv("HOSTSTEP_NUM_THREADS", "1")
        expected = outcome(name)
    for threads in (1, 2, 3, 7):
        monkeypatch.setenv("HOSTSTEP_NUM_THREADS", str(threads))
        assert_same_outcome(outcome(name), expected)


@every_kernel
def test_the_interpreter_agrees(name):
    *tensors, sums = outcome(name)
    assert_same_outcome(tensors, interpreted(name)[:-1])
    # The interpreter adds in another order.
    torch.testing.assert_close(sums, interpreted(name)[-1], rtol=1e-12, atol=0)
    assert sums.isfinite().all()
    assert tensors[0].isfinite().float().mean() > 0.8


@every_format
def test_gaps_and_transposed_gradients(name, target):
    tensors = inputs(name)
    for slot, buffer in enumerate(KERNELS[name].buffers):
        if slot == 1:
            tensors[1] = tensors[1].T.contiguous().T
        elif not buffer.per_block and not buffer.streaming:
            tensors[slot] = tensors[slot].repeat_interleave(2 + slot, 1)[:, :: 2 + slot]
    assert_same_outcome(outcome(name, tensors), outcome(name))


@every_format
def test_many_tensors_in_one_launch(name, monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "3")
    shapes = [(length,) for length in (0, 1, 8192, 0, 0, 15, 150_001, 129, 8193, 70_000, 0)]
    each = [inputs(name, shape) for shape in shapes]
    rows = _rows(name, each)
    launch(rows, Work.PASSES)
    for tensors, row, shape in zip(each, rows, shapes, strict=True):
        together = [*tensors, torch.tensor(row.sums.tolist(), dtype=torch.float64)]
        assert_same_outcome(together, outcome(name, inputs(name, shape)))


@pytest.mark.parametrize("name", ["lamb", "lamb-fp16-bf16"])
def test_a_collective_between_the_passes(name):
    shapes = [(4_200_001,), (1001,), (300_000,)] if name == "lamb" else [(1001,), (300_000,)]
    apart, together = ([inputs(name, shape) for shape in shapes] for _ in range(2))
    rows = _rows(name, apart, apart=True)
    launch(rows, Work.SUMS)
    launch(rows, Work.STORES)
    launch(_rows(name, together), Work.PASSES)
    for first, second in zip(apart, together, strict=True):
        assert_same_outcome(first, second)


def test_launches_from_several_threads_at_once():
    def lamb(length):
        return outcome("lamb", inputs("lamb", (length,)))

    lengths = range(200_000, 200_012)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lamb, lengths))
    for length, result in zip(lengths, results, strict=True):
        assert_same_outcome(result, lamb(length))
