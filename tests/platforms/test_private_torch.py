"""A later torch may rename anything private. That may break a feature, but not the import."""

import builtins
import subprocess
import sys
from types import ModuleType

import pytest
import torch

_real_import = builtins.__import__


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


class _PublicPart:
    def __init__(self, module):
        self.__module = module

    def __getattr__(self, name):
        if _is_private(name):
            raise AttributeError(f"{self.__module.__name__}.{name} is private")
        found = getattr(self.__module, name)
        return _PublicPart(found) if isinstance(found, ModuleType) else found


def _public_import(name, globals=None, locals=None, fromlist=(), level=0):
    ours = (globals or {}).get("__name__", "").startswith("hoststep")
    if not ours or name.partition(".")[0] != "torch":
        return _real_import(name, globals, locals, fromlist, level)
    if any(map(_is_private, [*name.split("."), *(fromlist or ())])):
        raise ImportError(f"{name} {fromlist} is private")
    return _PublicPart(_real_import(name, globals, locals, fromlist, level))


def test_hoststep_imports_without_torchs_private_names():
    subprocess.run([sys.executable, __file__], check=True, timeout=300)


@pytest.mark.parametrize(
    "source",
    ["from torch._C import Graph", "from torch import _C", "import torch; torch.ops.aten._to_copy"],
)
def test_the_check_hides_a_private_name(source):
    scope = {"__name__": "hoststep.x", "__builtins__": {"__import__": _public_import}}
    with pytest.raises((ImportError, AttributeError), match="is private"):
        exec(source, scope)


if __name__ == "__main__":
    builtins.__import__ = _public_import
    import hoststep

    assert issubclass(hoststep.AdamW, torch.optim.Optimizer)
