"""The accelerator interface, and the choice of the backend that implements it.

This package, `op_builder` and `backends` are not top-level import names, because DeepSpeed runs
`import accelerator` and `import op_builder`, and its `env_report` crashes on another project's.
"""

from opdeck._utils.devices import DeviceTraits
from opdeck._utils.pickles import pin_module

from .abstract import INTERFACE_VERSION, Accelerator
from .distributed import init_distributed
from .errors import BackendUnavailableError, UnsupportedError
from .members.devices import CAPABILITIES
from .properties import DeviceProperties
from .selection import BackendStatus, backend_report, get_accelerator, set_accelerator
from .tensor_type import DeviceTensorType
from .torch_device import TorchAccelerator

__all__ = [
    "CAPABILITIES",
    "INTERFACE_VERSION",
    "Accelerator",
    "BackendStatus",
    "BackendUnavailableError",
    "DeviceProperties",
    "DeviceTensorType",
    "DeviceTraits",
    "TorchAccelerator",
    "UnsupportedError",
    "backend_report",
    "get_accelerator",
    "init_distributed",
    "set_accelerator",
]

pin_module(__name__)
