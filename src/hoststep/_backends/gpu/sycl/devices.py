"""Finds SYCL devices. Importing this module needs no dpctl."""

from typing import Any


def import_dpctl() -> Any:
    try:
        import dpctl
        import dpctl.memory
        import dpctl.program
    except ImportError as error:
        raise ImportError(
            f"hoststep's SYCL kernels need dpctl, which did not load ({error}). "
            "Install it with: pip install 'dpctl>=0.22'"
        ) from error
    return dpctl


def list_devices() -> list[str]:
    """A line for each SYCL device. Empty without dpctl, or without a runtime."""
    try:
        dpctl = import_dpctl()
    except ImportError:
        return []
    return [
        f"{device.name} ({device.filter_string}{'' if device.has_aspect_fp64 else ', no float64'})"
        for device in dpctl.get_devices()
    ]
