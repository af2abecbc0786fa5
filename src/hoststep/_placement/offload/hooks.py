"""Hooks that run when backward has finished a weight's gradient."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hoststep._placement.uncompiled import uncompiled


@uncompiled
def _call(method: "weakref.WeakMethod[Callable[[Tensor], None]]", param: Tensor) -> None:
    if bound := method():
        bound(param)


def _remove(handles: dict[int, RemovableHandle]) -> None:
    while handles:
        handles.popitem()[1].remove()


class GradientHooks:
    """They call a method without keeping its object alive, and go when this does.

    They run on autograd's threads, one for each device.
    """

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        self._hook = partial(_call, weakref.WeakMethod(method))
        self._handles: dict[int, RemovableHandle] = {}
        weakref.finalize(self, _remove, self._handles)

    def add(self, params: Iterable[Tensor]) -> None:
        """The caller keeps them alive. A frozen one gets its hook too, as it may thaw."""
        for param in params:
            if id(param) in self._handles or not _can_have_gradient(param):
                continue
            frozen = not param.requires_grad
            param.requires_grad_(True)
            self._handles[id(param)] = param.register_post_accumulate_grad_hook(self._hook)
            param.requires_grad_(not frozen)

    def clear(self) -> None:
        _remove(self._handles)


def _can_have_gradient(param: Tensor) -> bool:
    if param.requires_grad:
        return param.is_leaf
    return (param.is_floating_point() or param.is_complex()) and not param.is_inference()


def is_reached(param: Tensor) -> bool:
    """Whether the backward that is running will give `param` a gradient."""
    if not param.requires_grad or not param.is_leaf:
        return False
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param).node
    return bool(torch._C._will_engine_execute_node(node))
