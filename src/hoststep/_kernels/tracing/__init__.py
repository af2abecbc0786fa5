"""Turns a rule's function into graphs, by running it on stand-ins for tensors and numbers."""

from hoststep._kernels.tracing import operations, reductions

__all__ = ["operations", "reductions"]  # Importing them fills the table of what a rule may call.
