"""Pinned slabs against drivers that limit or refuse them."""

import pytest
import torch

from hoststep._placement.offload import arena, buckets
from hoststep._placement.offload import device as devices

MIB, GIB = 1 << 20, 1 << 30
LLAMA_7B = [2 * 32000 * 4096] * 2 + ([2 * 4096 * 4096] * 4 + [2 * 4096 * 11008] * 3) * 32


class Driver:
    """Its slabs are on the meta device, so they take no memory."""

    def __init__(self, monkeypatch, refuses=lambda driver, size: False):
        self.asked, self.given, self._refuses = [], [], refuses
        monkeypatch.setattr(devices, "pinned_bytes", self._pin)

    def _pin(self, size):
        self.asked.append(size)
        if self._refuses(self, size):
            raise RuntimeError("refused")
        self.given.append(size)
        return torch.empty(size, dtype=torch.uint8, device="meta")


@pytest.mark.filterwarnings("error")
def test_a_7b_model_is_pinned_whole_in_slabs_of_one_gib(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1 << 24)
    driver, sizes = Driver(monkeypatch), LLAMA_7B * 2
    assert all(piece.pinned for piece in arena.Arena().allocate(sizes, True, 0))
    assert max(driver.given) == GIB
    assert sum(driver.given) <= 1.05 * sum(sizes)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("sizes", "largest"), [([2000 * MIB] + [64 * MIB] * 96, 2 * GIB), ([680 * MIB] * 24, 2 * GIB)]
)
def test_slabs_grow_only_as_far_as_the_pieces_need(sizes, largest, monkeypatch):
    driver = Driver(monkeypatch)
    assert all(piece.pinned for piece in arena.Arena().allocate(sizes, True, 0))
    assert max(driver.given) == largest


def test_slabs_that_were_given_are_used_when_others_are_refused(monkeypatch):
    monkeypatch.setattr(arena, "SLAB_BYTES", 4096)
    driver = Driver(monkeypatch, lambda driver, size: sum(driver.given) + size > 2 * 4096 + 1024)
    with pytest.warns(RuntimeWarning, match="could not pin") as caught:
        pieces = arena.Arena().allocate([1024] * 17, True, 0)
    assert len(caught) == 1
    assert [piece.pinned for piece in pieces] == [True] * 8 + [False] * 8 + [True]
    assert driver.asked == [4096, 4096, 4096, 1024]  # A refused size is not asked for again.
    assert all(len(piece.tensor) == 1024 for piece in pieces)


def test_a_null_address_counts_as_a_refusal(monkeypatch):
    empty = torch.empty

    def without_memory_if_pinned(size, pin_memory=False, **options):
        tensor = empty(size, **options)
        if pin_memory:
            tensor.untyped_storage().resize_(0)
        return tensor

    monkeypatch.setattr(torch, "empty", without_memory_if_pinned)
    with pytest.warns(RuntimeWarning, match="no address for 4,096 bytes"):
        (piece,) = arena.Arena().allocate([4096], True, 0)
    assert not piece.pinned and piece.tensor.data_ptr()
