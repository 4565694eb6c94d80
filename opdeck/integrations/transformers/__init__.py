"""Loads, saves and speeds up transformers' models, and serves its kernel hooks."""

import functools
import importlib
from typing import TYPE_CHECKING, Any, NoReturn

from . import release

if TYPE_CHECKING:
    from .attachment import load_state_dict_hook
    from .config import QuantizationConfig
    from .experts.quantized import QuantizedExperts
    from .generation.kv_cache.low_precision import LowPrecisionCache
    from .kernel_hooks.layers import KernelRepository, kernel_mapping
    from .kernel_hooks.models import KernelConfig, kernelize
    from .kernel_hooks.report import kernel_report
    from .pretrained import load_model, load_tokenizer
    from .saving.by_name import save_model
    from .unnamed_tokenizer import UnnamedTokenizer

__all__ = [
    "KernelConfig",
    "KernelRepository",
    "LowPrecisionCache",
    "QuantizationConfig",
    "QuantizedExperts",
    "UnnamedTokenizer",
    "kernel_mapping",
    "kernel_report",
    "kernelize",
    "load_model",
    "load_state_dict_hook",
    "load_tokenizer",
    "save_model",
]

_HOMES = {
    "KernelConfig": "kernel_hooks.models",
    "KernelRepository": "kernel_hooks.layers",
    "LowPrecisionCache": "generation.kv_cache.low_precision",
    "QuantizationConfig": "config",
    "QuantizedExperts": "experts.quantized",
    "UnnamedTokenizer": "unnamed_tokenizer",
    "kernel_mapping": "kernel_hooks.layers",
    "kernel_report": "kernel_hooks.report",
    "kernelize": "kernel_hooks.models",
    "load_model": "pretrained",
    "load_state_dict_hook": "attachment",
    "load_tokenizer": "pretrained",
    "save_model": "saving.by_name",
}


def register() -> None:
    """Register opdeck's quantizer, once transformers has its registries. It never raises."""
    with release.registering():
        # The module registers itself, since it may be the one that is importing transformers.
        from . import quantizer  # noqa: F401


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ImportError as error:  # a base class is missing, which `import *` must survive
        return functools.partial(_refuse, name, error)


def _refuse(name: str, error: ImportError, *args: Any, **kwargs: Any) -> NoReturn:
    with release.using_internals(name):
        raise error
