"""Tells a rule's own code from that of the libraries which it is made of."""

import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

TRACER = str(Path(__file__).parent)
LIBRARY_FILES = (TRACER, str(Path(torch.__file__).parent))


def home_of(thing: FunctionType | ModuleType | type) -> str:
    """The name of the module that defines it."""
    if isinstance(thing, FunctionType):
        return str(thing.__globals__.get("__name__", ""))
    return str(thing.__module__ if isinstance(thing, type) else vars(thing).get("__name__"))


def is_of_library(thing: FunctionType | ModuleType | type) -> bool:
    home = home_of(thing)
    package = home.partition(".")[0]
    if package in sys.stdlib_module_names:  # Unless a user's file has taken that name.
        file = getattr(sys.modules.get(package), "__file__", None) or sys.base_prefix
        return file.startswith((sys.base_prefix, sys.base_exec_prefix))
    return package in ("torch", "numpy") or home.startswith(__package__)


def undecorated(thing: Any) -> Any:
    """Without torch's decorators, such as no_grad and compile, which mean nothing to a trace."""
    while isinstance(thing, FunctionType) and home_of(thing).startswith("torch."):
        inner = getattr(thing, "__wrapped__", None)
        if not isinstance(inner, FunctionType) or home_of(inner).startswith("torch."):
            break
        thing = inner
    return thing
