"""Lends a model other values for a while, and then puts back its own, whatever was done to it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hoststep._backends.memory import is_backed, overlaps_itself, span_of
from hoststep._placement import shards
from hoststep._placement.checks import check_writable, is_addressable
from hoststep._placement.copies import drop_copies, follow_shards

_FAR_VERSION = 2**30
"""Added to a lent weight's autograd version, so that no later step arrives at the same one."""


def _set_version(tensor: Tensor, version: int) -> None:
    set_version: Any = torch._C._autograd._unsafe_set_version_counter
    try:
        set_version((tensor,), (version,))
    except TypeError:  # Older torch takes one tensor.
        set_version(tensor, version)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.data_ptr()


def _is_plain(tensor: Tensor | None) -> bool:
    """Lazy, quantized and sparse tensors, and released gradients, have no memory to hold on to."""
    if tensor is None or nn.parameter.is_lazy(tensor):
        return False
    return is_addressable(shards.local(tensor)) and not tensor.is_quantized


class _Held:
    """A tensor's memory, which a cast or a move replaces. With `keep_on`, also its values."""

    def __init__(self, tensor: Tensor, keep_on: torch.device | None = None) -> None:
        self.tensor, self._whole = tensor, tensor.data
        self.memory = shards.local(self._whole).data
        self._values = None if keep_on is None else self.memory.to(keep_on, copy=True)
        self._version = None if keep_on is None or tensor.is_inference() else tensor._version

    def lend(self, values: Tensor) -> None:
        if self._version is not None:
            _set_version(self.tensor, self._version ^ _FAR_VERSION)
        with torch.inference_mode():  # Which may write any tensor.
            self.memory.copy_(values.to(self.memory.dtype))

    def rebind(self) -> bool:
        """Gives the tensor its memory back, and tells whether it had other."""
        tensor = self.tensor
        if _is_plain(tensor) and _form(shards.local(tensor)) == _form(self.memory):
            return False
        tensor.data = self._whole
        if shards.is_sharded(tensor):  # That has changed only the wrapper.
            tensor._local_tensor, tensor._spec = self.memory, self._whole._spec  # type: ignore[attr-defined]
        return True

    def write_back(self) -> None:
        if self._values is not None:
            check_writable(self.memory)
            with torch.inference_mode():
                self.memory.copy_(self._values)
        if self._version is not None:  # What autograd saved before the loan is true again.
            _set_version(self.tensor, self._version)


def _hold_buffer(buffer: Tensor) -> _Held:
    local = shards.local(buffer)
    writable = is_backed(local, *span_of(local)) and not overlaps_itself(
        local.shape, local.stride()
    )
    return _Held(buffer, local.device if writable else None)


class Loan:
    """Values are written in place, since FSDP2, views and CUDA graphs hold on to weights' memory.

    The weights' own values wait where the lent ones live, which with offload is on the host.
    """

    def __init__(
        self, lent: dict[Tensor, Tensor], weights: Iterable[Tensor], model: nn.Module | None
    ) -> None:
        self._weights = dict.fromkeys(weights)
        drop_copies(self._weights)  # Also so that the model lists its shards.
        modules = [] if model is None else list(model.modules())
        self._tables: list[tuple[Any, dict[str, Any]]] = [
            (table, dict(table.items())) for m in modules for table in (m._parameters, m._buffers)
        ]
        self._lent = [(_Held(w, values.device), values) for w, values in lent.items()]
        others = self._weights | dict.fromkeys(model.parameters() if model is not None else ())
        unlent = [weight for weight in others if weight not in lent]
        grads = [weight.grad for weight in others]
        self._held = [
            *map(_hold_buffer, filter(_is_plain, model.buffers() if model is not None else ())),
            *(held for held, _ in self._lent),
            *map(_Held, filter(_is_plain, unlent + grads)),  # type: ignore[arg-type]
        ]

    def begin(self) -> None:
        for held, values in self._lent:
            held.lend(values)

    def end(self) -> None:
        """Puts back all that it can before it raises."""
        errors = []
        drop_copies(self._weights)
        for table, entries in self._tables:
            for name, tensor in entries.items():
                if name in table:
                    table[name] = tensor
        moved = [held.tensor for held in self._held if held.rebind()]
        for held in self._held:
            try:
                held.write_back()
            except ValueError as error:
                errors.append(error)
        follow_shards(moved)
        if errors:
            raise errors[0]
