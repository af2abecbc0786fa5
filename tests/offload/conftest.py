import pytest
import torch

from hoststep._placement.offload import arena, buckets, staging
from tests.offload import strict
from tests.offload.support import BUCKET, accelerator


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", BUCKET)


@pytest.fixture
def _all_pinned(monkeypatch):
    """Small buckets would leave so little to spare that copies stayed unpinned, and blocked."""
    monkeypatch.setattr(arena, "_SPARE_BUCKETS", 1 << 12)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, _all_pinned):
    return torch.device("cpu") if request.param == "cpu" else accelerator()


@pytest.fixture(params=["cpu", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, _all_pinned):
    """Like `device`, with the strict stand-in too."""
    if request.param == "stand-in":
        with strict.Machine():
            yield strict.PLACE
    else:
        yield torch.device("cpu") if request.param == "cpu" else accelerator()


@pytest.fixture
def downloads(monkeypatch):
    """Grows by the bytes of each bucket that is copied to the host."""
    sizes, read = [], staging.Staging.read

    def counted(self, parts, host, checksum, copy):
        if copy:
            sizes.append(host.tensor.nbytes)
        read(self, parts, host, checksum, copy)

    monkeypatch.setattr(staging.Staging, "read", counted)
    return sizes
