"""The accelerator interface, and the choice of the backend that serves it."""

from opdeck.accelerator._abstract import CAPABILITIES, INTERFACE_VERSION, Accelerator
from opdeck.accelerator._discovery import find_backends as find_backends
from opdeck.accelerator._distributed import init_distributed
from opdeck.accelerator._errors import BackendUnavailableError, UnsupportedError
from opdeck.accelerator._errors import describe as describe
from opdeck.accelerator._selection import (
    BackendStatus,
    backend_report,
    get_accelerator,
    set_accelerator,
)
from opdeck.accelerator._selection import accelerator_for as accelerator_for
from opdeck.accelerator._selection import mark_step as mark_step
from opdeck.accelerator._torch_device import TorchAccelerator

__all__ = [
    "CAPABILITIES",
    "INTERFACE_VERSION",
    "Accelerator",
    "BackendStatus",
    "BackendUnavailableError",
    "TorchAccelerator",
    "UnsupportedError",
    "backend_report",
    "get_accelerator",
    "init_distributed",
    "set_accelerator",
]
