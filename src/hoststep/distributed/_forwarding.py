"""A process group that hands its collectives to another, so that they run without the GIL.

For a collective that a Python subclass leaves alone, torch calls the backend with the GIL held.
That deadlocks with a gloo thread that holds its queue's lock and needs the GIL to free a tensor.
"""

import re
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist


def _spelling(name: str) -> str:
    return name.replace("_", "").lower()


# Each release of torch adds some, so they are found by their signatures and not listed.
_COLLECTIVES = [
    name
    for name, method in vars(dist.ProcessGroup).items()
    if callable(method) and re.search(r"\) -> .*\bWork\b", method.__doc__ or "")
]
_BY_SPELLING = {_spelling(name): name for name in _COLLECTIVES}


class ForwardingGroup(dist.ProcessGroup):
    def __init__(self, gloo: dist.ProcessGroupGloo) -> None:
        super().__init__(gloo.rank(), gloo.size())  # type: ignore[call-arg]
        self._plain_group = cast(Any, dist.ProcessGroup)(gloo.rank(), gloo.size())
        for group in (self, self._plain_group):
            group._register_backend(torch.device("cpu"), self.BackendType.GLOO, gloo)
            if hasattr(group, "_set_default_backend"):  # Since torch 2.6.
                group._set_default_backend(self.BackendType.GLOO)

    def __getattr__(self, name: str) -> Any:
        """torch's C++ asks for some overrides by its own name for them, such as `recvAnysource`."""
        if collective := _BY_SPELLING.get(_spelling(name)):
            return getattr(self, collective)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _forwarded(name: str) -> Callable[..., Any]:
    def forward(self: ForwardingGroup, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._plain_group, name)(*args, **kwargs)

    return forward


for _name in _COLLECTIVES:
    setattr(ForwardingGroup, _name, _forwarded(_name))
