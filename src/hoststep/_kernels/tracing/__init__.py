"""Turns a rule's function into graphs, by running it on stand-ins for tensors and numbers."""

from hoststep._kernels.tracing import functions, operations, random_numbers, reductions

# Importing them fills the table of what a rule may call.
__all__ = ["functions", "operations", "random_numbers", "reductions"]
