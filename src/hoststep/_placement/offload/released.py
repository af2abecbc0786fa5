"""What `p.grad` holds once its values have gone to the host: a tensor with no storage.

None there would make `clip_grad_norm_` and DDP silently do nothing. This tensor sees every
operation. The usual ones are quick, and any other brings the values to the device for its length.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from hoststep._placement import shards
from hoststep._placement.offload.gradients import HostGradient, square_sums_of
from hoststep._placement.offload.hooks import GradientHooks

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten
_QUEUED = aten.add_.Tensor, aten.copy_.default
# By name, since some are private to torch and may go.
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_ON_THE_HOST = {
    *("mul_", "_foreach_mul_", "div_", "_foreach_div_"),
    *("zero_", "_foreach_zero_", "fill_", "neg_", "nan_to_num_", "clamp_"),
    *("_foreach_clamp_min_", "_foreach_clamp_max_", _UNSCALE),
}
_ADVICE = "a gradient that release_grads=True has moved to the host; work on its clone()"


class ReleasedGradient(Tensor):
    """A view of a `HostGradient`, which claims to be on the weight's device."""

    _source: HostGradient | None
    hooks: Callable[[], GradientHooks | None] = type(None)
    """A weak reference to those that released it. They hold its weight, under `_key`."""
    _key = 0
    _weight: Callable[[], Tensor | None] = type(None)
    """A weak reference, set only once the hooks have let go: it makes swap_tensors raise."""

    @property
    def source(self) -> HostGradient:
        if self._source is None:
            raise RuntimeError("this gradient's data was replaced; read the weight's .grad again")
        return self._source

    def is_whole(self) -> bool:
        """Whether it is all of its source, as it lies."""
        layout = self.source.layout
        found = self.shape, self.stride(), self.storage_offset(), self.dtype
        return found == (layout.shape, layout.strides, 0, layout.grad_dtype)

    def _view_of(self, flat: Tensor) -> Tensor:
        values = flat.view(torch.uint8).view(self.dtype) if self.dtype != flat.dtype else flat
        offset = values.storage_offset() + self.storage_offset()
        return values.as_strided(self.shape, self.stride(), offset)

    def on_host(self) -> Tensor:
        return self._view_of(self.source.flat())

    def on_device(self) -> Tensor:
        return self.on_host().to(self.source.queue.device.torch_device, copy=True)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # `Module.to` does this. torch would swap the storage and leave the host's values in charge.
        hooks = self.hooks()
        weight = hooks.params.get(self._key, self._weight()) if hooks else self._weight()
        if weight is None or weight.grad is not self:
            raise RuntimeError(f"cannot set .data of a view of {_ADVICE}")
        if value is not self:
            weight.grad, self._source = value.detach(), None

    def data_ptr(self) -> int:
        raise RuntimeError(f"there is no address for {_ADVICE}")

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ReleasedGradient({self.on_host()}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.on_device()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.on_device().__reduce_ex__(protocol)

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Which does nothing.

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(op, args, kwargs or {})


class ReleaseHooks(GradientHooks):
    """The hooks that release gradients."""

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        super().__init__(method)
        self._ref = weakref.ref(self)

    def stand_in(self, param: Tensor, source: HostGradient, grad: Any) -> Tensor:
        """The gradient, with a tensor that stands for `source` in place of this rank's values."""
        layout = source.layout
        local = _wrap(source, layout.shape, layout.strides, 0, layout.grad_dtype)
        local.hooks, local._key = self._ref, id(param)
        return _with_local(grad, local)

    def remove(self, keys: Iterable[int]) -> None:
        for key in (keys := list(keys)):
            if key in self.params and isinstance(grad := self.params[key].grad, ReleasedGradient):
                grad._weight = weakref.ref(self.params[key])
        super().remove(keys)


def _with_local(grad: Any, local: Tensor) -> Tensor:
    if not shards.is_sharded(grad):
        return local
    grad._local_tensor = local
    return cast(Tensor, grad)


def reclaim(param: Tensor) -> None:
    """Puts a released gradient back on the device, and has the next one stay there.

    The optimizer that released it does so again only after it has stepped the weight itself.
    """
    if isinstance(grad := shards.local(param.grad), ReleasedGradient):
        param.grad = _with_local(param.grad, grad.on_device())
        if hooks := grad.hooks():
            hooks.remove([id(param)])


def _wrap(
    source: HostGradient, shape: torch.Size, strides: Any, offset: int, dtype: torch.dtype
) -> ReleasedGradient:
    tensor: Any = Tensor._make_wrapper_subclass(  # Keywords would take longer to parse.
        ReleasedGradient, shape, strides, offset, None, dtype, torch.strided, source.layout.device
    )
    tensor._source = source
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # Or an extension would write through null.
    return cast(ReleasedGradient, tensor)


def _dispatch(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0]
    if op in _QUEUED and _can_queue(first, args[1], kwargs):
        with first.source.queue.lock:
            first.source.receive(args[1], add=op is _QUEUED[0])
        first.source.queue.flush_soon()
        return first
    family = op.overloadpacket.__name__
    if op is aten.linalg_vector_norm.default and _has_summed_norm(*args):
        return _norm(first, (kwargs.get("dtype") or first.dtype).to_real())
    if op is aten.mul_.Tensor and _is_ordinary(args[1]) and not args[1].dim():
        return _scale(first, args[1])
    # A collective does not declare what it writes, and may write it later.
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} is not supported on {_ADVICE}, and copy_() the result back")
    if family == "record_stream":
        return None
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return op.decompose(*args, **kwargs)  # Inference mode leaves these whole.
    if op.is_view:
        return _view(op, args, kwargs)
    if family == "_foreach_norm":
        return [
            torch.linalg.vector_norm(tensor, *args[1:2], **_dtype(args, kwargs)) for tensor in first
        ]
    if (family == _UNSCALE or op.name().startswith("aten::_foreach_")) and len(first) > 1:
        return _one_at_a_time(op, args, kwargs)
    others = filter(_is_ordinary, _tensors_in((args, kwargs)))
    if family in _ON_THE_HOST and all(other.numel() == 1 for other in others):
        return _run_on_host(op, args, kwargs)
    return _run_on_device(op, args, kwargs)


def _tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def _map_tensors(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, nest)


def _dtype(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": args[2]} if len(args) > 2 else kwargs


def _is_ordinary(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, ReleasedGradient)


def _can_queue(target: object, grad: object, kwargs: dict[str, Any]) -> bool:
    return (
        isinstance(target, ReleasedGradient)
        and type(grad) is Tensor
        and kwargs.get("alpha", 1) == 1
        and target.is_whole()
        and target.source.layout.fits(grad)
    )


def _view(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base, source = args[0], args[0].source
    flat = torch.empty(source.layout.shape.numel(), dtype=source.layout.grad_dtype, device="meta")

    @torch.inference_mode(False)
    def wrap(view: Tensor) -> Tensor:
        if view.is_conj() or view.is_neg():
            raise RuntimeError(f"{op} is not supported on {_ADVICE}")
        offset = int(view.storage_offset())
        return _wrap(source, view.shape, view.stride(), offset, view.dtype)

    return _map_tensors(wrap, op(base._view_of(flat), *args[1:], **kwargs))


def _one_at_a_time(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """All of the gradients would not fit on the device together."""

    def pick(value: Any, index: int) -> Any:
        return value[index : index + 1] if isinstance(value, list | tuple) else value

    if len({len(v) for v in (*args, *kwargs.values()) if isinstance(v, list | tuple)}) > 1:
        raise RuntimeError(f"the lists given to {op} must have the same length")
    results = [
        op(*(pick(arg, index) for arg in args), **{k: pick(v, index) for k, v in kwargs.items()})
        for index in range(len(args[0]))
    ]
    return None if results[0] is None else [tensor for result in results for tensor in result]


def _has_summed_norm(
    grad: ReleasedGradient, order: float = 2, dim: object = None, keepdim: bool = False
) -> bool:
    """CPU weights get torch's own norm, whose bits they would have had."""
    plain = (order, dim, keepdim) == (2, None, False)
    return plain and grad.source.queue.device.pins and grad.is_whole()


def _norm(grad: ReleasedGradient, dtype: torch.dtype) -> Tensor:
    norm = math.sqrt(square_sums_of([grad.source])[0])
    norm = math.inf if norm > torch.finfo(dtype).max else norm  # `full` would raise.
    return torch.full((), norm, dtype=dtype, device=grad.source.queue.device.torch_device)


def _scale(grad: ReleasedGradient, factor: Tensor) -> Tensor:
    factor = factor.to("cpu", copy=True)
    if factor.item() != 1:  # As it is in clip_grad_norm_ when there is nothing to clip.
        grad.source.note_write()
        grad.on_host().mul_(factor)
    return grad


def _written(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from _tensors_in(value)


def _run_on_substitutes(
    op: OpOverload, args: Any, kwargs: Any, substitute: Callable[[Tensor], Tensor]
) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
    """Returns the result, and each tensor that was to be written with the one that was."""
    tensors = {id(tensor): tensor for tensor in _tensors_in((args, kwargs))}
    used = {key: substitute(tensor) for key, tensor in tensors.items()}
    pairs = [(tensor, used[id(tensor)]) for tensor in _written(op, args, kwargs)]
    for tensor, _ in pairs:
        if isinstance(tensor, ReleasedGradient):
            tensor.source.note_write()
    args, kwargs = _map_tensors(lambda tensor: used[id(tensor)], (args, kwargs))
    originals = {id(written): tensor for tensor, written in pairs}
    return _map_tensors(lambda t: originals.get(id(t), t), op(*args, **kwargs)), pairs


def _run_on_host(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def on_host(tensor: Tensor) -> Tensor:
        if isinstance(tensor, ReleasedGradient):
            return tensor.on_host()
        return tensor.to("cpu", copy=True)

    result, pairs = _run_on_substitutes(op, args, kwargs, on_host)
    for tensor, written in pairs:
        if _is_ordinary(tensor):
            tensor.copy_(written)
    return result


def _run_on_device(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def on_device(tensor: Tensor) -> Tensor:
        return tensor.on_device() if isinstance(tensor, ReleasedGradient) else tensor

    result, pairs = _run_on_substitutes(op, args, kwargs, on_device)
    for tensor, written in pairs:
        if isinstance(tensor, ReleasedGradient):
            if written.shape != tensor.shape:
                raise RuntimeError(f"{op} would resize {_ADVICE}")
            tensor.on_host().copy_(written)
    return result
