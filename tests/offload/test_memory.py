"""Device memory is a few buckets, and host memory follows the formula in docs/offload.md."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import bfloat16, float32, int8
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import hoststep
from hoststep._placement.offload import buckets
from hoststep._placement.offload import device as devices
from hoststep._placement.offload.arena import Arena
from tests.offload import late
from tests.offload.support import accelerator

BUCKET = 1 << 16
TRANSFORMER = [300_000, *[49_000, 130, 66_000, 130, 17_000] * 6]
SHAPES = {
    "transformer": TRANSFORMER,
    "just over a power of two": [(1 << 16) + 64] * 25,
    "one giant": [(1 << 20) + 64, 100],
}
# The optimizer, the weights' dtype, its options, and the documented bytes for each element.
SETUPS = {
    "AdamW, bf16": (hoststep.AdamW, bfloat16, {}, 14),
    "AdamW, fp32": (hoststep.AdamW, float32, {}, 16),
    "int8": (hoststep.AdamW, bfloat16, {"state_dtype": int8}, 8.0625),
    "undo": (hoststep.AdamW, bfloat16, {"undo": True}, 26),
    "Lamb, clipped": (hoststep.Lamb, bfloat16, {"max_grad_norm": 1.0}, 14),
    "SGD": (hoststep.SGD, float32, {}, 8),
}
pytestmark = pytest.mark.filterwarnings("ignore:hoststep left")


@pytest.fixture(autouse=True)
def _pinning_device(_small_buckets, monkeypatch, request):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", BUCKET)
    if not request.node.get_closest_marker("gpu"):
        late.install(monkeypatch, late.Machine("at once"))


class Ledger(TorchDispatchMode):
    """Follows the storage of every tensor that torch makes, other than that of `params`."""

    def __init__(self, params):
        super().__init__()
        known = [*params, *(param.grad for param in params)]
        self._sizes = {StorageWeakRef(tensor.untyped_storage()): 0 for tensor in known}
        self.peak = 0

    def live(self):
        self._sizes = {ref: size for ref, size in self._sizes.items() if not ref.expired()}
        return sum(self._sizes.values())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if (ref := StorageWeakRef(storage)) not in self._sizes:
                self._sizes[ref] = storage.nbytes()
                self.peak = max(self.peak, self.live())
        return result


def with_gradients(sizes, dtype, device="cpu"):
    params = [torch.ones(size, dtype=dtype, device=device) for size in sizes]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


@pytest.mark.parametrize(
    ("setup", "shape"),
    [(setup, "transformer") for setup in SETUPS]
    + [(setup, shape) for setup in ("int8", "SGD") for shape in list(SHAPES)[1:]],
)
def test_host_memory_follows_the_formula_also_while_resuming(setup, shape, tmp_path):
    kind, dtype, options, per_element = SETUPS[setup]
    params = with_gradients(SHAPES[shape], dtype)
    formula = per_element * sum(SHAPES[shape])
    on_device = BUCKET * (dtype.itemsize + 2)
    for resuming in (False, True):
        with Ledger(params) as ledger:
            optimizer = kind(params, offload=True, **options)
            if resuming:
                optimizer.load_state_dict(torch.load(tmp_path / "saved"))
            optimizer.step()
        assert formula <= ledger.live() <= ledger.peak <= 1.1 * formula + on_device
        torch.save(optimizer.state_dict(), tmp_path / "saved")
    assert len(torch.load(tmp_path / "saved")["state"]) == len(params)


@pytest.mark.parametrize("dtype", [bfloat16, float32])
@pytest.mark.parametrize("kind", [hoststep.AdamW, hoststep.Lamb])
def test_a_stream_needs_two_buckets_of_device_memory_at_most(kind, dtype):
    """This stand-in runs one stream at a time, so the peak is that of the greediest."""
    params = with_gradients([10 * BUCKET + 5, 100], dtype)
    params[0].grad = params[0].grad.repeat(2)[::2]
    optimizer = kind(params, offload=True)
    with Ledger(params) as ledger:
        optimizer.step()
        ledger.peak = settled = ledger.live()
        params[0].add_(1)
        optimizer.step()
    bucket = BUCKET * dtype.itemsize
    assert bucket <= ledger.peak - settled <= 1.02 * (bucket + 2 * BUCKET)
    assert ledger.live() == settled


def test_an_ordinary_model_is_pinned_whole_as_it_grows(monkeypatch):
    slabs = []
    monkeypatch.setattr(devices, "pinned_bytes", lambda n: slabs.append(n) or late.rounded_up(n))
    params = with_gradients(TRANSFORMER, bfloat16)
    optimizer = hoststep.AdamW(params[:1], offload=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for start in range(1, len(params), 10):
            optimizer.add_param_group({"params": params[start : start + 10]})
            optimizer.step()
    assert 0 <= sum(slabs) - 4 * sum(TRANSFORMER) <= 0.1 * 14 * sum(TRANSFORMER)


def test_rounding_leaves_a_giant_tensor_unpinned_only_if_it_must():
    sizes = [(1 << 22) + 64] * 2
    assert all(piece.pinned for piece in Arena().allocate(sizes, True, state_bytes=1 << 27))
    with pytest.warns(RuntimeWarning, match="left 8 MiB .* unpinned"):
        assert not any(piece.pinned for piece in Arena().allocate(sizes, True, state_bytes=0))


@settings(max_examples=50)
@given(st.lists(st.lists(st.integers(0, 3 << 20), max_size=8), min_size=1, max_size=3))
def test_pieces_of_the_arena_are_apart_and_waste_little(requests):
    arena = Arena()
    pieces = [piece.tensor for sizes in requests for piece in arena.allocate(sizes, True, 0)]
    assert list(map(len, pieces)) == [size for sizes in requests for size in sizes]
    end = 0
    for piece in sorted(filter(len, pieces), key=torch.Tensor.data_ptr):
        assert piece.data_ptr() >= end and piece.data_ptr() % 64 == 0
        end = piece.data_ptr() + len(piece)
    held = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in pieces}
    needed = sum(map(len, pieces))
    assert sum(held.values()) - needed <= max(0.1 * needed, 8 * BUCKET) + 64 * len(pieces)


@pytest.mark.gpu
def test_a_gpu_holds_six_buckets_at_most_and_the_host_copies_are_pinned(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1 << 24)
    device, slabs, pin = accelerator(), [], devices.pinned_bytes
    monkeypatch.setattr(devices, "pinned_bytes", lambda n: slabs.append(pin(n)) or slabs[-1])
    module, params = getattr(torch, device.type), with_gradients([40 << 20] * 8, bfloat16, device)
    optimizer = hoststep.AdamW(params, offload=True)
    module.empty_cache()
    before = module.memory_reserved(device)
    for _ in range(3):
        optimizer.step()
    assert module.memory_reserved(device) - before <= (192 + 16) << 20
    assert sum(map(len, slabs)) >= 4 * 8 * (40 << 20)
    assert all(slab.is_pinned() for slab in slabs)
