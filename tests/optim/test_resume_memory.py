"""Resuming from a mapped file holds the state once, and leaves the file free to be replaced."""

import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hoststep
from tests.tools import give_back_pages, linux_only, memory_figure

pytestmark = linux_only

ELEMENTS = 9_000_000  # malloc hands blocks over 32 MiB straight back to the system.
STATE_BYTES = 2 * 4 * ELEMENTS


def _anonymous_bytes():
    return memory_figure("/proc/self/status", "RssAnon")


class _Peak(TorchDispatchMode):
    """The most anonymous memory after any of torch's operations."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.bytes = max(self.bytes, _anonymous_bytes())
        return result


def _saved(file, elements):
    weight = torch.ones(elements, requires_grad=True)
    weight.grad = torch.linspace(-1, 1, elements)
    optimizer = hoststep.AdamW([weight])
    optimizer.step()
    torch.save(optimizer.state_dict(), file)
    return weight, optimizer.state[weight]


@pytest.mark.parametrize(
    ("mmap", "offload", "copies"),
    [(False, False, 2), (True, False, 1), (False, True, 1), (True, True, 1)],
)
def test_copies_of_the_state_while_resuming(tmp_path, mmap, offload, copies):
    file = tmp_path / "optimizer.pt"
    weight, expected = _saved(file, ELEMENTS)
    optimizer = hoststep.AdamW([weight], offload=offload)
    with _Peak():
        torch.ones(1)  # A mode's first operation imports much.
    gc.collect()
    give_back_pages()
    before = _anonymous_bytes()
    with _Peak() as peak:
        optimizer.load_state_dict(torch.load(file, map_location="cpu", mmap=mmap))
    file.unlink()
    assert (peak.bytes - before) / STATE_BYTES == pytest.approx(copies, abs=0.15)
    torch.testing.assert_close(optimizer.state[weight], expected, rtol=0, atol=0)


@pytest.mark.parametrize("offload", [False, True])
def test_the_state_outlives_a_rewrite_of_the_mapped_file(tmp_path, offload):
    file = tmp_path / "optimizer.pt"
    weight, expected = _saved(file, 5000)
    optimizer = hoststep.AdamW([weight], offload=offload)
    optimizer.load_state_dict(torch.load(file, mmap=True))
    with file.open("r+b") as rewritten:  # torch.save would truncate it, and a failure be SIGBUS.
        rewritten.write(bytes(file.stat().st_size))
    torch.testing.assert_close(optimizer.state[weight], expected, rtol=0, atol=0)
