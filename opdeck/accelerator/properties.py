"""What `get_device_properties()` gives on every backend."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class DeviceProperties:
    """The fields of `torch.cuda.get_device_properties()`, for any device. Sizes are in bytes.

    `name` and `total_memory` are always set. Any other field keeps its default if the device does
    not report it. On the CPU, `multi_processor_count` is the number of logical processors that
    the process may use. Further fields of the vendor's own record can be read as attributes too.
    """

    name: str
    total_memory: int
    major: int = 0
    minor: int = 0
    multi_processor_count: int = 0
    max_threads_per_multi_processor: int = 0
    regs_per_multiprocessor: int = 0
    warp_size: int = 0
    shared_memory_per_block: int = 0
    shared_memory_per_multiprocessor: int = 0
    L2_cache_size: int = 0
    is_integrated: bool = False
    is_multi_gpu_board: bool = False
    gcnArchName: str = ""
    uuid: object = None
    vendor_properties: object = field(default=None, repr=False, compare=False)
    """The vendor's own record. Its further fields can be read from this one."""

    @classmethod
    def from_vendor(cls, record: object, default_name: str) -> "DeviceProperties":
        """From any object that has `total_memory`."""
        known: dict[str, Any] = {"name": default_name}
        for name in cls.__dataclass_fields__:
            if hasattr(record, name):
                known[name] = getattr(record, name)
        known["vendor_properties"] = record
        return cls(**known)

    def __hash__(self) -> int:
        """CUDA's own record can be a cache's key."""
        return hash((self.name, self.total_memory))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.vendor_properties, name):
            raise AttributeError(f"this device's properties have no field {name!r}")
        return getattr(self.vendor_properties, name)
