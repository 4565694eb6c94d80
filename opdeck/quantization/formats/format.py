"""The interface of a safetensors format. Every module of this package that has it is registered."""

import functools
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from opdeck._utils.imports import import_submodules
from opdeck.quantization.weight import QuantizedWeight

Settings = dict[str, Any]  # a checkpoint's `quantization_config`, as JSON
Parts = dict[str, Tensor]  # one weight's tensors, by their names in `PARTS`


@runtime_checkable
class Format(Protocol):
    METHOD: str  # its `quant_method`
    PARTS: tuple[str, ...]  # the names of a weight's tensors, with `{}` for the parameter's

    def check(self, settings: Settings) -> None:
        """Raises `ValueError` for a setting that `read` would not apply."""

    def read(self, parts: Parts, settings: Settings) -> QuantizedWeight:
        """Raises `ValueError` for parts that do not fit each other or the settings."""


@functools.cache
def formats() -> dict[str, Format]:
    """The format modules, by their `quant_method`."""
    modules = import_submodules(__package__)
    return {module.METHOD: module for module in modules if isinstance(module, Format)}
