"""DeepSpeed's own accelerator for the current device, for what opdeck does not implement."""

import functools
import importlib
import importlib.util
from typing import TYPE_CHECKING

from opdeck.accelerator import get_accelerator

if TYPE_CHECKING:
    from deepspeed.accelerator import DeepSpeedAccelerator
    from deepspeed.ops.op_builder import OpBuilder


def own_accelerator() -> "DeepSpeedAccelerator":
    return _for_device(get_accelerator().device_type)


def own_builder(class_name: str) -> "type[OpBuilder] | None":
    """None if DeepSpeed has only a placeholder for the device."""
    builder = own_accelerator().get_op_builder(class_name)
    return None if builder is None or builder.__name__ == "NotImplementedBuilder" else builder


@functools.cache
def _for_device(device_type: str) -> "DeepSpeedAccelerator":
    """An unknown device gets DeepSpeed's CPU accelerator, for its host ops and its clear errors."""
    path = f"deepspeed.accelerator.{device_type}_accelerator"
    if importlib.util.find_spec(path) is None:
        return _for_device("cpu")
    return getattr(importlib.import_module(path), f"{device_type.upper()}_Accelerator")()
