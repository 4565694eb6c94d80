"""How a device differs from an eager one with strided memory, as its backend declares."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceTraits:
    compiles_steps: bool = False
    """It keeps a program for each step's shapes, in place of graphs."""
