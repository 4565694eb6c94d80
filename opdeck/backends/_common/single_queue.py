"""The names that the backends have not yet taken from `opdeck.accelerator`."""

from opdeck.accelerator import TorchAccelerator as SingleQueueAccelerator
from opdeck.accelerator.events import HostEvent

__all__ = ["HostEvent", "SingleQueueAccelerator"]
