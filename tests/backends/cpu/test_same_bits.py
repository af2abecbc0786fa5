"""One result, whatever the target, the threads, the layout or the company in the launch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hoststep._backends import Work, launch
from hoststep._backends.cpu import carrying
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


def _row(name, tensors):
    return set_scalars(row_of(KERNELS[name], tensors), scalars_of(name))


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
    tensors = outcome(name)
    assert_same_outcome(tensors, interpreted(name))
    assert all(tensors[KERNELS[name].buffers.index(b)].isfinite() for b in KERNELS[name].results)
    assert tensors[0].isfinite().float().mean() > 0.8


@every_format
def test_gaps_and_transposed_gradients(name, target):
    tensors = inputs(name)
    for slot, buffer in enumerate(KERNELS[name].buffers):
        if buffer in KERNELS[name].walked and not buffer.streaming:
            apart = tensors[slot].repeat_interleave(2 + slot, 1)[:, :: 2 + slot]
            tensors[slot] = tensors[1].T.contiguous().T if slot == 1 else apart
    assert_same_outcome(outcome(name, tensors), outcome(name))


@pytest.mark.parametrize("name", ["adamw", "amsgrad-bf16-int8", "lion-fp16", "lamb-fp16-bf16"])
def test_gaps_between_lines(name):
    for shape in (70, 256), (500, 48), (37, 1013):
        tensors = inputs(name, shape)
        for slot, buffer in enumerate(KERNELS[name].buffers):
            if buffer in KERNELS[name].walked and not buffer.streaming:
                tensors[slot] = torch.nn.functional.pad(tensors[slot], (slot + 1, 0))[:, slot + 1 :]
        assert_same_outcome(outcome(name, tensors), outcome(name, inputs(name, shape)))


@every_format
def test_many_tensors_in_one_launch(name, monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "3")
    shapes = [(length,) for length in (0, 1, 8192, 0, 0, 15, 150_001, 129, 8193, 70_000, 0)]
    each = [inputs(name, shape) for shape in shapes]
    launch([_row(name, tensors) for tensors in each], Work.KERNELS)
    for tensors, shape in zip(each, shapes, strict=True):
        assert_same_outcome(tensors, outcome(name, inputs(name, shape)))


def test_kernels_of_every_kind_in_one_launch(monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "2")
    jobs = [(name, (length,)) for length in (70_001, 0, 300) for name in OF_EVERY_FORMAT]
    each = [inputs(*job) for job in jobs]
    launch([_row(job[0], tensors) for job, tensors in zip(jobs, each, strict=True)], Work.KERNELS)
    for job, tensors in zip(jobs, each, strict=True):
        assert_same_outcome(tensors, outcome(job[0], inputs(*job)))


@pytest.mark.parametrize("name", ["lamb", "lamb-fp16-bf16"])
def test_a_tensor_too_large_to_carry_a_value_between_its_sweeps(name, monkeypatch):
    carried = outcome(name)
    monkeypatch.setattr(carrying, "MOST_CHUNKS", 1)
    assert_same_outcome(outcome(name), carried)


def test_launches_from_several_threads_at_once():
    def lamb(length):
        return outcome("lamb", inputs("lamb", (length,)))

    lengths = range(200_000, 200_012)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lamb, lengths))
    for length, result in zip(lengths, results, strict=True):
        assert_same_outcome(result, lamb(length))
