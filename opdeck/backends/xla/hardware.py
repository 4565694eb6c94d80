"""What PyTorch/XLA would run on, found without importing it."""

import os
from pathlib import Path

_GOOGLE = "0x1ae0"
_TPUS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # from v2 to v7


def real_device() -> str | None:
    """The PJRT name of the device, or None if XLA would run on the CPU."""
    if chosen := os.environ.get("PJRT_DEVICE"):
        return None if chosen.startswith("CPU") else chosen
    if has_tpu():
        return "TPU"
    return "NEURON" if Path("/dev/neuron0").exists() else None


def has_tpu() -> bool:
    return any(
        vendor.read_text(encoding="utf-8").strip() == _GOOGLE
        and vendor.with_name("device").read_text(encoding="utf-8").strip() in _TPUS
        for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
    )
