"""Hooks that run when backward has finished a weight's gradient."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hoststep._placement import shards
from hoststep._placement.uncompiled import uncompiled


@uncompiled
def _call(function: Callable[[Any, Tensor], None], owner: Callable[[], Any], param: Tensor) -> None:
    if (alive := owner()) is not None:
        function(alive, param)


class GradientHooks:
    """They call a method without keeping its object alive, and go when this does.

    They run on autograd's threads, one for each device.
    """

    def __init__(self, method: Any) -> None:
        self._hook = partial(_call, method.__func__, weakref.ref(method.__self__))
        self._handles: dict[int, tuple[Any, int]] = {}
        """Each hook's table and key. In a garbage cycle, torch's handle would lose the table."""
        self.params: dict[int, Tensor] = {}
        """Those that have the hook, by id."""

    def add(self, params: Iterable[Tensor]) -> None:
        """A frozen weight gets its hook too, as it may thaw. So does a lazy one."""
        with torch.DisableTorchFunctionSubclass():  # A lazy weight refuses most methods.
            for param in params:
                # After swap_tensors, autograd no longer knows of the weight's table of hooks.
                if (table := param._post_accumulate_grad_hooks) is not None:
                    param._post_accumulate_grad_hooks = table
                if id(param) not in self.params and _can_have_gradient(param):
                    self._handles[id(param)] = self._register(param)
                    self.params[id(param)] = param

    def _register(self, param: Tensor) -> tuple[Any, int]:
        if frozen := not param.requires_grad:
            param.requires_grad_(True)
        handle = param.register_post_accumulate_grad_hook(self._hook)
        if frozen:
            param.requires_grad_(False)
        return handle.hooks_dict_ref(), handle.id

    def remove(self, keys: Iterable[int]) -> None:
        for key in keys:
            if self.params.pop(key, None) is not None:
                table, hook = self._handles.pop(key)
                table.pop(hook, None)

    def clear(self) -> None:
        self.remove(list(self.params))

    def __del__(self) -> None:
        self.clear()


def _can_have_gradient(param: Tensor) -> bool:
    if param.requires_grad:
        return param.is_leaf
    return (param.is_floating_point() or param.is_complex()) and not param.is_inference()


def is_reached(param: Tensor) -> bool:
    """Whether the backward that is running will itself give `param` a gradient."""
    if not param.requires_grad or not param.is_leaf:
        return False
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param).node
    return bool(torch._C._will_engine_execute_node(node))


def finished_gradient(param: Any, grad: Tensor | None) -> Tensor | None:
    """In a hook: this rank's part of the gradient, unless ranks have yet to combine theirs."""
    if not shards.is_sharded(grad):
        return grad
    local = shards.local(grad)
    # Before torch 2.13, FSDP2's CPUOffloadPolicy calls hooks while its copy is still under way.
    if type(local) is Tensor and local.is_cpu and local.is_pinned():
        getattr(torch, param.device_mesh.device_type).current_stream().synchronize()
    return local if shards.same_sharding(param, grad) else None


def is_aliased(storage: torch.UntypedStorage) -> bool:
    """Whether more than one tensor has it. The Python object counts as one more use."""
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)
