"""Loads and saves quantized models through transformers. `import opdeck` installs it."""

import functools
import importlib.util
from typing import TYPE_CHECKING, Any

from opdeck._utils.optional import require

from . import release as _release

if TYPE_CHECKING:
    from .config import QuantizationConfig
    from .loading.load_model import load_model, save_model
    from .loading.source import load_tokenizer

_HOMES = {
    "QuantizationConfig": "config",
    "load_model": "loading.load_model",
    "load_tokenizer": "loading.source",
    "save_model": "loading.load_model",
}

__all__ = ["QuantizationConfig", "load_model", "load_tokenizer", "save_model"]


@functools.cache
def install() -> None:
    if _release.is_too_old():
        _release.refuse_to_save()
    else:
        from . import methods as _methods
        from . import quantizer as _quantizer

        _quantizer.register()
        _methods.install()


@functools.cache
def install_in_trainer() -> None:
    from .training import trainer as _trainer

    _trainer.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "QuantizationConfig" and not importlib.util.find_spec("transformers"):
        # Its base class is missing, which `from opdeck import *` must survive.
        return lambda *args, **kwargs: require("transformers", "transformers")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
