"""`QuantizationConfig`."""

import copy
from collections.abc import Iterable
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from opdeck.inject.quantize.planning import MODES
from opdeck.parallel.parallelize import ParallelConfig

from .release import recent_transformers

METHOD = "opdeck"


class QuantizationConfig(QuantizationConfigMixin):
    """For `from_pretrained(name, quantization_config=...)`, which then quantizes as it loads.

    The arguments are `inject_model`'s.
    """

    # A checkpoint's own `quantization_config`, if its weights are quantized already.
    _stored: dict[str, Any] | None = None
    # For `load_model`: how to split the model, and a function to show each layer to.
    _split: ParallelConfig = ParallelConfig()
    _observer: Any = None

    def __init__(self, quantize: str = "int8", exclude: str | Iterable[str] = ()) -> None:
        recent_transformers()
        if quantize not in tuple(MODES):
            raise ValueError(f"quantize must be 'int8' or 'int4', not {quantize!r}")
        self.quant_method = METHOD
        self.quantize: str | None = quantize
        self.exclude = [exclude] if isinstance(exclude, str) else list(exclude)

    @classmethod
    def _for_stored(cls, settings: dict[str, Any]) -> "QuantizationConfig":
        config = cls()
        config.quantize, config._stored = None, settings
        return config

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        if "stored" in config_dict:
            config = cls._for_stored(config_dict["stored"])
            if isinstance(split := config_dict.get("split"), ParallelConfig):
                config._split = split
        else:
            config = cls(config_dict.get("quantize", "int8"), config_dict.get("exclude", ()))
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        if self._stored is not None:
            return copy.deepcopy(self._stored)
        return {"quant_method": METHOD, "quantize": self.quantize, "exclude": list(self.exclude)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizationConfig) and self.to_dict() == other.to_dict()

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())
