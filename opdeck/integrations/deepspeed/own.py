"""DeepSpeed's own accelerator for the current device, which keeps what opdeck does not serve."""

import functools
import importlib
import importlib.util
from typing import Any

from opdeck.accelerator import get_accelerator


def own_accelerator() -> Any:
    return _for_device(get_accelerator().device_type)


@functools.cache
def _for_device(device_type: str) -> Any:
    """A device that DeepSpeed does not know gets its CPU builders: host ops, and clear refusals."""
    path = f"deepspeed.accelerator.{device_type}_accelerator"
    if importlib.util.find_spec(path) is None:
        return _for_device("cpu")
    return getattr(importlib.import_module(path), f"{device_type.upper()}_Accelerator")()
