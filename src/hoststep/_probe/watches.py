"""What a slot expects of each of its tensors."""

from array import array
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from hoststep._backends.memory import extent
from hoststep._backends.words import start_of
from hoststep._probe import native


class Form(NamedTuple):
    """All about a tensor but its address and its values."""

    kind: type
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dispatch_keys: int
    """Zero without the native probe."""

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        probe = native.find()
        keys = 0 if isinstance(probe, str) else probe.dispatch_keys(tensor)
        return Form(type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), keys)


class Watch(NamedTuple):
    key: str
    """In the state dict. A slot's first two watches are for its weight and its gradient."""
    place: int
    """Where among the row's addresses this tensor's goes."""
    role: int
    form: Form
    content: tuple[int, ...] = ()
    """For a small int64 tensor whose values the slot depends on."""


class Watches:
    """Alike slots share one, so that it stays in the cache while the probe goes through them."""

    most = 0
    """The length of the longest so far."""

    def __init__(self, each: tuple[Watch, ...]) -> None:
        Watches.most = max(Watches.most, len(each))
        self.each = each
        self.extents = [extent(w.form.dtype, w.form.shape, w.form.strides) for w in each]
        self._shapes = [array("q", (*w.form.shape, *w.form.strides, *w.content)) for w in each]
        probe = native.find()
        self._records = array("q")
        for (key, place, role, form, content), size, shape in zip(
            each, self.extents, self._shapes, strict=True
        ):
            self._records.extend(
                (  # In the order of WatchField.
                    id(key),
                    place,
                    role,
                    id(form.kind),
                    form.dispatch_keys - (form.dispatch_keys >> 63 << 64),
                    0 if isinstance(probe, str) else probe.dtype_code(form.dtype),
                    -1
                    if form.device.index is None or form.device.type == "cpu"
                    else form.device.index,
                    form.dtype.itemsize,
                    size,
                    len(form.shape),
                    start_of(shape),
                    len(content),
                )
            )
        self.address = start_of(self._records)


shared_watches = lru_cache(maxsize=1024)(Watches)
