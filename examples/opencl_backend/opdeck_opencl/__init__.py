"""A backend that brings its own compiler. Tensors stay on the host, and OpenCL computes on them."""

from opdeck.backends.cpu import CPUAccelerator

from .runtime import device
from .technology import OpenCL

__all__ = ["OpenCL", "OpenCLAccelerator"]


class OpenCLAccelerator(CPUAccelerator):
    name = "opencl"
    interface_version = 1
    priority = None  # only when asked for, with DS_ACCELERATOR=opencl
    technologies = (OpenCL(), "reference")

    @classmethod
    def probe(cls):
        return f"{device().name}, through {device().platform.name}"
