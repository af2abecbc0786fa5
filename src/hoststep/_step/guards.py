"""What the step inside backward puts in the way of code that would otherwise see half of a step."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from hoststep._placement import copies, shards

GRADIENT_IS_USED = (
    "step_in_backward() has already used this gradient, and it was wanted again. That happens "
    "when a weight gets a second one, from another backward or from reentrant checkpointing (pass "
    "use_reentrant=False), and when DDP or other code would reduce, clip or read it afterwards. "
    "Accumulate before the block, use FSDP2 in place of DDP, or call backward() and then step()."
)
_WEIGHT_IS_UPDATED = (
    "step_in_backward() has already used this weight's gradient to update it, and `{}` would meet "
    "the new values. Code that only looks at weights can go after the block. If checkpointing "
    "runs it again, pass use_reentrant=False, or else call backward() and then step()."
)
_UNIT_IS_UPDATED = (
    "step_in_backward() has already updated this FSDP2 unit's weights, and backward needs them "
    "again, as the unit was called more than once. Call backward() and then step()."
)
_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_HARMLESS = {
    *("size", "dim", "numel", "nelement", "stride", "element_size", "__len__", "__hash__"),
    *("is_contiguous", "is_floating_point", "is_complex", "get_device", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook", "zeros_like", "new_zeros"),
    *("is_neg", "is_conj", "_is_view", "untyped_storage", "storage_offset"),  # torch.compile asks.
}


class UsedGradient(Tensor):
    """What `p.grad` holds until the block ends. Code that found None would silently skip it."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Which does nothing.

    @staticmethod
    def like(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        return Tensor._make_wrapper_subclass(UsedGradient, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError(GRADIENT_IS_USED)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "UsedGradient()"


def _refuse_values(_: type, func: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = getattr(func, "__name__", "")
    if is_attribute := name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", "data")
    if name in _VIEWS or not (is_attribute or name in _HARMLESS):
        raise RuntimeError(_WEIGHT_IS_UPDATED.format(name))
    with torch.DisableTorchFunctionSubclass():
        return func(*args, **kwargs or {})


@cache
def _updated(kind: type) -> Any:
    members = {"__slots__": (), "__torch_function__": classmethod(_refuse_values)}
    return type(f"Updated{kind.__name__}", (kind,), members)


class UpdatedWeights:
    """Until the block ends, each has a class that refuses to show its values.

    Autograd notices only what it has saved. A hook, or a forward that checkpointing runs again,
    reads the weight itself.
    """

    def __init__(self) -> None:
        self._kinds: dict[int, tuple[Tensor, Any]] = {}
        self._units: list[Any] = []

    def watch_units(self, params: Iterable[Tensor]) -> None:
        """FSDP2 gathers through another tensor. Only a gather that it waits for is ever read."""

        def refuse_if_updated(unit: Any, wait: Callable[[], None]) -> None:
            if any(id(param.sharded_param) in self._kinds for param in unit.fsdp_params):
                raise RuntimeError(_UNIT_IS_UPDATED)
            wait()

        for unit in dict.fromkeys(copies.fsdp_groups(params)):
            self._units.append((unit, vars(unit).get("wait_for_unshard")))
            unit.wait_for_unshard = partial(refuse_if_updated, unit, unit.wait_for_unshard)

    def add(self, params: Iterable[Tensor]) -> None:
        for param in params:
            for tensor in (shards.local(param), param):
                if id(tensor) not in self._kinds:
                    self._kinds[id(tensor)] = tensor, type(tensor)
                    tensor.__class__ = _updated(type(tensor))

    def clear(self) -> None:
        for tensor, kind in self._kinds.values():
            tensor.__class__ = kind
        self._kinds.clear()
        while self._units:
            unit, earlier = self._units.pop()  # Another optimizer's block may enclose this one.
            del unit.wait_for_unshard
            if earlier:
                unit.wait_for_unshard = earlier


class HiddenState(MutableMapping[Any, Any]):
    """What `optimizer.state` is from the first gradient until the block ends."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError("optimizer.state inside step_in_backward() would meet half of a step")

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = _refuse


def _frozen(value: Any) -> Any:
    if value is None or isinstance(value, float | int | str):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(_frozen, value)) if isinstance(value, Sequence) else value


def snapshot(group: Mapping[str, Any], options: Iterable[str]) -> dict[str, Any]:
    """A param group's options and weights, in a form that later changes do not reach."""
    found = {name: _frozen(group.get(name)) for name in options}
    return found | {"params": list(map(id, group["params"]))}
