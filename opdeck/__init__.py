"""opdeck: a hardware-abstraction accelerator runtime for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from opdeck import integrations
from opdeck._migrations import old_modules
from opdeck._version import __version__ as __version__
from opdeck.accelerator import get_accelerator, init_distributed, set_accelerator

if TYPE_CHECKING:
    from opdeck import io as io
    from opdeck import nn as nn
    from opdeck import ops as ops
    from opdeck import optim as optim
    from opdeck import parallel as parallel
    from opdeck.inject import dequantize_model, inject_model
    from opdeck.integrations.transformers import (
        QuantizationConfig,
        kernelize,
        load_model,
        load_tokenizer,
        save_model,
    )

__all__ = [
    "QuantizationConfig",
    "dequantize_model",
    "get_accelerator",
    "init_distributed",
    "inject_model",
    "kernelize",
    "load_model",
    "load_tokenizer",
    "save_model",
    "set_accelerator",
]

# Everything past the accelerator is imported on first use, to keep `import opdeck` cheap.
_SUBPACKAGES = ("backends", "inject", "io", "nn", "ops", "optim", "parallel", "testing")
_LAZY_NAMES = {
    "QuantizationConfig": "opdeck.integrations.transformers",
    "dequantize_model": "opdeck.inject",
    "inject_model": "opdeck.inject",
    "kernelize": "opdeck.integrations.transformers",
    "load_model": "opdeck.integrations.transformers",
    "load_tokenizer": "opdeck.integrations.transformers",
    "save_model": "opdeck.integrations.transformers",
}


def __getattr__(name: str) -> object:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"opdeck.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(_LAZY_NAMES[name]), name)
    raise AttributeError(f"module 'opdeck' has no attribute {name!r}")


old_modules.register()
integrations.register()
