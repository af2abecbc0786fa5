"""Compiles LLVM IR for a target: into this process, or into assembly or an object file."""

import ctypes
import os
import threading
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from hoststep._backends.cpu.targets import Target

ATTRIBUTES = 'nounwind "no-builtins" "min-legal-vector-width"="512"'
"""For every function: full-width vectors, and no loop turned into a call to the C library."""

_lock = threading.Lock()
_engines: list[Any] = []  # An engine owns its machine code.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Effort(Enum):
    """How hard LLVM tries. Compiling is most of the first step's time."""

    FULL = auto()
    SOME = auto()
    """For code with no arithmetic to speak of. It gets few passes, and compiles twice as fast."""
    LEAST = auto()
    """For code that takes no measurable part of a step. It compiles three times as fast again."""


def header(result: str, name: str, parameters: str) -> str:
    return f"define {result} @{name}({parameters}) {ATTRIBUTES}"


def _optimise(
    source: str, target: Target, effort: Effort = Effort.FULL, **machine_options: Any
) -> tuple[Any, Any]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, opt=0 if effort is Effort.LEAST else 2, **machine_options
    )
    module = llvm.parse_assembly(source)
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    if effort is Effort.FULL:
        manager = passes.getModulePassManager()
    else:
        manager = llvm.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
    manager.run(module, passes)
    return module, machine


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def link(library: ctypes.CDLL, names: Iterable[str]) -> None:
    """Lets code that is loaded later call these functions."""
    for name in names:
        llvm.add_symbol(name, address_of(getattr(library, name)))


@cache
def load(source: str, target: Target, effort: Effort = Effort.FULL) -> dict[str, int]:
    """The address of each exported function. They stay valid until the process ends."""
    with _lock:
        module, machine = _optimise(source, target, effort, jit=True)
        defined = [function for function in module.functions if not function.is_declaration]
        names = [f.name for f in defined if f.linkage is llvm.Linkage.external]
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _engines.append(engine)
        return {name: engine.get_function_address(name) for name in names}


def assembly(source: str, target: Target) -> str:
    with _lock:
        module, machine = _optimise(source, target, reloc="pic", codemodel="small")
        return str(machine.emit_assembly(module))


def object_file(source: str, target: Target) -> bytes:
    with _lock:
        module, machine = _optimise(source, target, reloc="pic", codemodel="small")
        return bytes(machine.emit_object(module))
