"""A script that turns LLVM IR on standard input into SPIR-V on standard output.

It needs a new process for each module. LLVM's SPIR-V target keeps its labels in a static table,
by their function's address, so a later module can inherit an earlier one's and crash the driver
(github.com/llvm/llvm-project/pull/160956). It must not import hoststep, which would load torch.
"""

import sys

import llvmlite.binding as llvm

_TRIPLE = "spirv64v1.2-unknown-unknown"


def main() -> None:
    """Does not optimise: the driver does, and LLVM's passes can make what SPIR-V cannot say."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(opt=0)
    module = llvm.parse_assembly(sys.stdin.read())
    module.triple = _TRIPLE
    module.data_layout = str(machine.target_data)
    module.verify()
    sys.stdout.buffer.write(machine.emit_object(module))


if __name__ == "__main__":
    main()
