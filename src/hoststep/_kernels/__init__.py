"""Builds kernels out of rules and formats."""

from hoststep._kernels.around import conversion_kernel, square_sum_kernel
from hoststep._kernels.noise import noise_scalars
from hoststep._kernels.rule import Rule, form_of, numbers_in, numbers_of
from hoststep._kernels.state import State
from hoststep._kernels.tracing.calls import torch_call
from hoststep._kernels.tracing.trace import COUNT_BEFORE, Trace
from hoststep._kernels.tracing.traced import RuleError
from hoststep._kernels.update import AVERAGE, Update, formula_for, update_kernel

__all__ = [
    "AVERAGE",
    "COUNT_BEFORE",
    "Rule",
    "RuleError",
    "State",
    "Trace",
    "Update",
    "conversion_kernel",
    "form_of",
    "formula_for",
    "noise_scalars",
    "numbers_in",
    "numbers_of",
    "square_sum_kernel",
    "torch_call",
    "update_kernel",
]
