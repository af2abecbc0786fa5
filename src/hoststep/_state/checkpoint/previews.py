"""Looks at what torch.distributed.checkpoint is about to load into a weight's new state.

That library reads only the keys that the state has, into the dtypes that it has. So it would take
a part of another optimizer's state, and round a large step count. It tells its destinations nothing
of the checkpoint, whose list of keys is therefore found on the call stack.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hoststep._kernels import Rule
from hoststep._state.checkpoint import foreign
from hoststep._state.receivers import Receiver

_indices = WeakIdKeyDictionary()


def _being_planned() -> tuple[Any, str] | None:
    """The checkpoint's metadata, and the key that the library is planning to read."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "create_default_local_load_plan":
        frame = frame.f_back
    found = frame.f_locals if frame else {}
    return (found["metadata"], found["fqn"]) if {"metadata", "fqn"} <= found.keys() else None


def _index(metadata: Any) -> Mapping[str, dict[str, Any]]:
    """The entries under each prefix. An optimizer's groups are all under its "param_groups."."""
    if metadata not in _indices:
        index: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, entry in metadata.state_dict_metadata.items():
            name, (root, groups, _) = key.rpartition(".")[2], key.partition("param_groups.")
            index[root + groups if groups else key.removesuffix(name)][name] = entry
        _indices[metadata] = index
    return _indices[metadata]  # type: ignore[no-any-return]


class Count(Receiver):
    """Stands for a step count of 0, which is `initial`."""

    rule_states: tuple[str, ...]
    rule_options: tuple[str, ...]
    """Only the names, since the library copies and pickles a tensor's attributes."""

    @staticmethod
    def of_rule(count: Tensor, rule: Rule) -> "Count":
        made = Tensor._make_subclass(Count, count.detach())
        made.state, made.key, made.initial = {"step": count}, "step", count
        made.rule_states, made.rule_options = tuple(rule.states), tuple(rule.parameters)
        return made

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = args, kwargs or {}
        plain, kwargs = torch.utils._pytree.tree_map_only(Count, lambda each: each.initial, given)
        result = func(*plain, **kwargs)
        is_unmoved = func in (Tensor.to, Tensor.cpu) and result is plain[0]
        return args[0] if is_unmoved else result

    def size(self, dim: int | None = None) -> Any:
        return self.initial.size() if dim is None else self.initial.size(dim)

    def _destination(self) -> Tensor:
        if planned := _being_planned():
            metadata, key = planned
            index, parts = _index(metadata), key.split("state.")
            state, options = index[key.removesuffix("step")], dict.fromkeys(self.rule_options)
            # The weight's name, or the optimizer's, may contain "state." too.
            for root in ("state.".join(parts[:end]) for end in range(1, len(parts))):
                if group := index.get(root + "param_groups."):
                    try:
                        foreign.check_is_ours(state, group, self.rule_states, options, begun=True)
                    except ValueError as error:  # The library would replace its message.
                        raise TypeError(f"cannot load {key}: {error}") from None
            if getattr(getattr(state["step"], "properties", None), "dtype", None) is torch.float64:
                self.initial.data = self.initial.double()
        return self.initial
