"""Loads and saves quantized models through transformers. `import opdeck` installs it."""

import functools
import importlib.util
from typing import TYPE_CHECKING, Any

from opdeck._optional import require

from . import _release

if TYPE_CHECKING:
    from ._companions import save_with_companions as save_with_companions
    from ._config import QuantizationConfig as QuantizationConfig
    from ._files import is_damaged as is_damaged
    from ._loading import is_quantized as is_quantized
    from ._loading import load_model as load_model
    from ._loading import load_with as load_with
    from ._loading import save_model as save_model
    from ._source import Source as Source
    from ._source import load_tokenizer as load_tokenizer

_HOMES = {
    "QuantizationConfig": "_config",
    "is_damaged": "_files",
    "save_with_companions": "_companions",
    **dict.fromkeys(("is_quantized", "load_model", "load_with", "save_model"), "_loading"),
    **dict.fromkeys(("Source", "load_tokenizer"), "_source"),
}


@functools.cache
def install() -> None:
    if _release.is_too_old():
        _release.refuse_to_save()
    else:
        from . import _methods, _quantizer

        _quantizer.register()
        _methods.install()


@functools.cache
def install_in_trainer() -> None:
    from . import _trainer

    _trainer.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "QuantizationConfig" and not importlib.util.find_spec("transformers"):
        # Its base class is missing, which `from opdeck import *` must survive.
        return lambda *args, **kwargs: require("transformers", "transformers")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
