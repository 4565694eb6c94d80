"""opdeck: a hardware-abstraction accelerator runtime for PyTorch."""

__version__ = "0.1.0"
