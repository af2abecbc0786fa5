"""Imports torch without its warning that NumPy is absent: hoststep does not need NumPy."""

import warnings
from importlib import import_module

# Not catch_warnings, which would also drop the filters that torch adds.
_before = list(warnings.filters)
warnings.filterwarnings("ignore", "Failed to initialize NumPy: No module named", UserWarning)
_ours = warnings.filters[0]
try:
    import_module("torch")
finally:
    if _ours not in _before:
        warnings.filters.remove(_ours)  # type: ignore[attr-defined]
