"""Lets torch.distributed.checkpoint load state whose size only the checkpoint knows.

That library reads into the tensors of `state_dict()`, and refuses any of another size than the
saved one. But the number of int8 scales depends on the ranks that saved them, and opaque state has
no size before the first step. So until then, `state_dict()` has a `Receiver` for each of those.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hoststep._placement import shards

_first_scales = WeakIdKeyDictionary()
"""For the scales of a new moment, the value that all ranks have given to all of them."""


def note_first_scale(scales: Tensor, value: float) -> None:
    _first_scales[scales] = value


class _AnySize(list[int]):
    """Learns the saved size when the library compares the two. A tuple would not be asked."""

    def __init__(self, receiver: "Receiver") -> None:
        super().__init__(receiver.value.shape)
        self._receiver = receiver

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __ne__(self, other: Any) -> bool:
        self._receiver.saved_size = tuple(other)
        return False


class Receiver(Tensor):
    """Stands for `state[key]`. To all but the library's load, it is the tensor `value`."""

    state: Mapping[str, Any]
    key: str
    initial: Tensor
    """What the state holds before the first step, as a plain tensor."""
    saved_size: tuple[int, ...] | None = None
    loaded: Tensor | None = None

    @staticmethod
    def of(state: Mapping[str, Any], key: str, initial: Tensor) -> "Receiver":
        receiver = Tensor._make_subclass(Receiver, initial.detach())
        receiver.state, receiver.key, receiver.initial = state, key, initial
        return receiver

    @property
    def live(self) -> Any:
        return self.state.get(self.key)

    @property
    def value(self) -> Tensor:
        if self.loaded is not None:
            return self.loaded
        return self.live if self.state.get("step") and self.live is not None else self.initial

    def size(self, dim: int | None = None) -> Any:
        if dim is not None:
            return self.value.size(dim)
        return _AnySize(self) if self.loaded is None else self.loaded.size()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from torch.utils._pytree import tree_map_only

        self = args[0] if args and isinstance(args[0], Receiver) else None
        args, kwargs = tree_map_only(Receiver, lambda each: each.value, (args, kwargs or {}))
        if self is None:
            return func(*args, **kwargs)
        if func is Tensor.copy_:  # Only here does the saved dtype show.
            self.loaded = args[1].detach().to(self.initial.device, copy=True)
            return self
        if func is Tensor.detach and self.live is None:
            return self
        result = func(*args, **kwargs)
        moved = func in (Tensor.to, Tensor.cpu, Tensor.detach) and args[0] is self.initial
        if moved and result.dtype is self.initial.dtype:  # As the library's `cpu_offload` does.
            return Receiver.of(self.state, self.key, result)
        return result

    def _destination(self) -> Tensor:
        """The live tensor if the saved one fits it. Else each rank reads a part of the scales."""
        live, size = self.live, self.saved_size
        if live is not None and size in (None, live.shape):
            return live  # type: ignore[no-any-return]
        if size is None:
            raise RuntimeError(f"loading the opaque state {self.key!r} needs a newer torch")
        if not shards.is_sharded(live):
            return self.initial.new_zeros(size)
        part = shards.own_part(self.initial.new_zeros(size), live)
        return shards.wrap(part, live.device_mesh, live.placements, size)

    def __create_chunk_list__(self) -> Any:
        from torch.distributed.checkpoint.planner_helpers import _create_chunk_list

        self.loaded = self._destination()
        return _create_chunk_list(self.loaded) if shards.is_here(self.loaded) else []

    def __create_write_items__(self, name: str, _: object) -> Any:
        from torch.distributed.checkpoint.planner_helpers import _create_write_items

        return _create_write_items(name, self.value) if shards.is_here(self.value) else []

    def __get_tensor_shard__(self, _: object) -> Tensor:
        return self if self.live is None else shards.local(self.value)


def for_scales(state: Mapping[str, Any], key: str) -> Any:
    """Sharded scales look whole, so that gathering and broadcasting a state dict work too."""
    scales = state[key]
    if not shards.is_sharded(scales):
        return Receiver.of(state, key, scales)
    if scales not in _first_scales:
        return scales
    own, first = shards.local(scales), shards.local(scales).new_full((), _first_scales[scales])
    untouched = ((own == first) | (own == 0)).all()
    return Receiver.of(state, key, first.expand(scales.shape)) if untouched else scales


def unwrapped(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """`state`, with what each receiver has loaded in its place, or else what it stands for."""
    receivers = {key: value for key, value in state.items() if isinstance(value, Receiver)}
    if not receivers:
        return state
    return {**state, **{k: r.live if r.loaded is None else r.loaded for k, r in receivers.items()}}
