"""torch's TorchScript lazy device as an outside backend. It uses only opdeck's public names."""

import torch

from opdeck.accelerator import Accelerator, DeviceTraits
from opdeck.backends.cpu import CPUAccelerator

LACKS = ("graphs", "graph_pools", "collectives")


class LazyAccelerator(CPUAccelerator):
    """Its programs run on the host, whose streams, memory and random numbers serve for it."""

    name = "torchscript"
    device_type = "lazy"
    interface_version = 1
    priority = None
    technologies = ("reference",)
    traits = DeviceTraits(compiles_steps=True, packages=("lazy_driver",))
    capabilities = CPUAccelerator.capabilities | dict.fromkeys(LACKS, False)
    module = torch.cpu  # there is no torch.lazy
    create_graph = Accelerator.create_graph
    capture_to_graph = Accelerator.capture_to_graph

    @classmethod
    def probe(cls):
        import lazy_driver  # noqa: F401 (it gives torch the device)

        return "TorchScript, on the host"

    def device(self, device_index=None):
        return torch.device("lazy", device_index)

    def mark_step(self):
        torch._lazy.mark_step()

    def synchronize(self, device_index=None):
        torch._lazy.mark_step(wait=True)
        torch._lazy.wait_device_ops()
