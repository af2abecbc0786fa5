import pytest

from hoststep._probe import native
from hoststep.deepspeed import _updates


@pytest.fixture
def without_native_probe(monkeypatch):
    """Call it to go on as on a torch that the native probe cannot read."""

    def switch():
        monkeypatch.setattr(native, "find", lambda: "the test says so")
        monkeypatch.setattr(_updates, "_kept", _updates._Kept())

    return switch


@pytest.fixture(params=["native", "python"])
def either_probe(request, without_native_probe):
    if request.param == "python":
        without_native_probe()
    else:
        assert not isinstance(native.find(), str), native.find()
