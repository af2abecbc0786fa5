"""The manual's recipes for offload, each beside the fault that it avoids."""

import contextlib
import multiprocessing
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import hoststep
from tests.engines import test_accelerate
from tests.engines.training import assert_equal
from tests.test_docs import ROOT, blocks
from tests.tools import give_back_pages, linux_only

NO_ROOM = torch.device("meta")


def follow(marker, **names):
    (recipe,) = (block for block in blocks(ROOT / "docs" / "offload.md", "py") if marker in block)
    exec(recipe, names)
    return names


@pytest.fixture
def _full_device(monkeypatch):
    load = torch.load

    def load_unless_onto_it(file, map_location=None, **options):
        if map_location == NO_ROOM and "optimizer" in Path(file).name:
            raise torch.OutOfMemoryError(Path(file).name)
        return load(file, map_location="cpu", **options)

    monkeypatch.setattr(torch, "load", load_unless_onto_it)


@contextlib.contextmanager
def pretending(*facts):
    with contextlib.ExitStack() as stack:
        for kind, name, value in facts:
            fact = mock.PropertyMock(return_value=value)
            stack.enter_context(mock.patch.object(kind, name, fact, create=True))
        yield


@pytest.mark.usefixtures("_full_device")
def test_accelerate_resumes_on_several_ranks(tmp_path, request):
    accelerate = test_accelerate.accelerate
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(True))
    straight = test_accelerate._prepare(offload=True)
    test_accelerate._train(straight, range(4))
    straight[0].save_state(tmp_path, safe_serialization=False)
    expected = test_accelerate._train(straight, range(4, 8))

    resumed = test_accelerate._prepare(offload=True)
    with pretending(
        (accelerate.Accelerator, "num_processes", 2),
        (accelerate.Accelerator, "multi_device", True),
        (accelerate.PartialState, "device", NO_ROOM),
    ):
        with pytest.raises(torch.OutOfMemoryError, match="optimizer"):
            resumed[0].load_state(tmp_path)
        resumed[0].load_state(tmp_path, map_location="cpu")
    assert_equal(test_accelerate._train(resumed, range(4, 8)), expected)


def _bytes_of_its_own(process, tensor):
    """What `process` holds alone of the pages at `tensor`'s addresses."""
    first, count = tensor.data_ptr() // 4096, tensor.nbytes // 4096
    with open(f"/proc/{process.pid}/pagemap", "rb") as pages:
        pages.seek(8 * first)
        entries = memoryview(pages.read(8 * count)).cast("Q")
    return 4096 * sum(entry >> 56 & 1 for entry in entries)


@linux_only
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_forked_before_the_state_do_not_double_it(persistent, monkeypatch):
    monkeypatch.setattr("hoststep._placement.offload.buckets.BUCKET_ELEMENTS", 1 << 24)
    others = set(multiprocessing.active_children())

    def forking(dataset, **options):
        options |= {"num_workers": 1, "multiprocessing_context": "fork"}
        return DataLoader(dataset, **options)

    param = torch.ones(10 << 20)  # So large that malloc gives its state pages of their own.
    param.grad, optimizer = torch.ones_like(param), hoststep.Lion([param], offload=True)
    loader = forking([0])
    give_back_pages()
    if persistent:
        loader = follow("persistent_workers", DataLoader=forking, dataset=[0])["loader"]
    for _ in range(2):
        for _ in loader:
            optimizer.step()
            (worker,) = set(multiprocessing.active_children()) - others
            state = optimizer.state[param]["exp_avg"]
            doubled = _bytes_of_its_own(worker, state) / state.nbytes
    assert doubled == pytest.approx(0 if persistent else 1, abs=0.1)
