"""What a slot expects of each of its tensors."""

import ctypes
from array import array
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from hoststep._backends.memory import extent
from hoststep._backends.words import start_of
from hoststep._probe import native
from hoststep._probe.records import WatchRecord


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
        self._records = (WatchRecord * len(each))()
        for index, (key, place, role, form, content) in enumerate(each):
            has_index = form.device.index is not None and form.device.type != "cpu"
            self._records[index] = WatchRecord(
                key=id(key),
                place=place,
                role=role,
                kind=id(form.kind),
                dispatch_keys=form.dispatch_keys,
                dtype=0 if isinstance(probe, str) else probe.dtype_code(form.dtype),
                device_index=form.device.index if has_index else -1,
                item_size=form.dtype.itemsize,
                extent=self.extents[index],
                dimensions=len(form.shape),
                shape=start_of(self._shapes[index]),
                content_length=len(content),
            )
        self.address = ctypes.addressof(self._records)


shared_watches = lru_cache(maxsize=1024)(Watches)
