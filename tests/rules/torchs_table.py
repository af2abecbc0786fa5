"""Writes torch's own table of optimizer configurations to a file.

It runs in a process of its own, since importing torch's test helpers freezes torch.backends.
"""

import sys
import unittest

import torch

if __name__ == "__main__":
    sys.modules.setdefault("expecttest", unittest)  # They take only a base class from it.
    from torch.testing._internal.common_optimizers import optim_db

    table = {}
    for info in optim_db:
        errors = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
        table[info.optim_cls.__name__] = {
            "complex": info.supports_complex,
            "good": [case.kwargs for case in info.optim_inputs_func(device="cpu")],
            "bad": [error.optimizer_error_input.kwargs for error in errors],
        }
    torch.save(table, sys.argv[1])
