"""torch's TorchScript lazy device as an outside backend. It uses only opdeck's public names."""

import torch

from opdeck.accelerator import DeviceTraits, TorchAccelerator


class LazyAccelerator(TorchAccelerator):
    """There is no `torch.lazy`, so its streams, events, waiting and generator are fallbacks."""

    name = "torchscript"
    device_type = "lazy"
    interface_version = 1
    priority = None
    traits = DeviceTraits(compiles_steps=True, packages=("lazy_driver",))

    @classmethod
    def probe(cls):
        import lazy_driver  # noqa: F401 (it gives torch the device)

        return "TorchScript, on the host"

    def mark_step(self):
        torch._lazy.mark_step()
