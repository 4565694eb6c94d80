"""opdeck: a hardware-abstraction accelerator runtime for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from opdeck._version import __version__ as __version__
from opdeck.accelerator import get_accelerator, init_distributed, set_accelerator

if TYPE_CHECKING:
    from opdeck import integrations as integrations
    from opdeck import nn as nn
    from opdeck import ops as ops
    from opdeck import optim as optim
    from opdeck import parallel as parallel
    from opdeck.inject import inject_model, load_model, save_model

__all__ = [
    "get_accelerator",
    "init_distributed",
    "inject_model",
    "load_model",
    "save_model",
    "set_accelerator",
]

# Everything past the accelerator is imported on first use, to keep `import opdeck` cheap.
_SUBPACKAGES = ("backends", "inject", "integrations", "nn", "ops", "optim", "parallel", "testing")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"opdeck.{name}")
    if name in __all__:
        return getattr(importlib.import_module("opdeck.inject"), name)
    raise AttributeError(f"module 'opdeck' has no attribute {name!r}")
