"""`QuantizationConfig`."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers.utils.quantization_config import QuantizationConfigMixin

from opdeck._utils.patching import Need, install_patches

from .release import require_registration

if TYPE_CHECKING:
    from opdeck.parallel.parallelize import ParallelConfig
    from opdeck.quantization.formats.format import Settings
    from opdeck.quantization.weight import QuantizedWeight

METHOD = "opdeck"
_PICKLE_VERSION = 1

# Called with a layer's name, its float and quantized weights, and the number of layers to quantize.
Observer = Callable[[str, Tensor, "QuantizedWeight", int], None]


@dataclass(frozen=True)
class LoadOptions:
    """What `load_model` asks of one load. A copy or a pickle of a configuration has none."""

    parallel: "ParallelConfig | None" = None
    observer: Observer | None = None
    for_gguf: bool = False  # it quantizes to that format's block types


class QuantizationConfig(QuantizationConfigMixin):
    """Makes `from_pretrained(name, quantization_config=...)` quantize each layer as it is read.

    The model is injected as by `inject_model`, and is never whole in float. These stay in float:

    - a head that the checkpoint lacks, so that it can be trained;
    - modules that the model keeps in fp32 under the chosen `dtype`;
    - modules that a `device_map` offloads. A folder that is quantized already cannot be offloaded.

    transformers refuses `half()` and `float()` on the result, so use `to(dtype)`.

    Args:
        quantize: `"int8"` or `"int4"`.
        exclude: Patterns of the modules to leave in float, as for `inject_model`.
    """

    __module__ = "opdeck"

    quant_method = METHOD
    quantize: str | None
    exclude: list[str]
    # A checkpoint's own `quantization_config`, if its weights are quantized already.
    stored: "Settings | None"
    load_options = LoadOptions()

    def __init__(self, quantize: str = "int8", exclude: str | Iterable[str] = ()) -> None:
        from opdeck.inject.quantize.planning import MODES

        require_registration("QuantizationConfig")
        if quantize not in tuple(MODES):
            raise ValueError(f"quantize must be 'int8' or 'int4', not {quantize!r}")
        self._fill(quantize, [exclude] if isinstance(exclude, str) else list(exclude), None)

    @classmethod
    def of_checkpoint(cls, settings: "Settings | None") -> "QuantizationConfig":
        """A configuration that loads a checkpoint as it is. `settings` is None for a float one."""
        config = cls.__new__(cls)
        config._fill(None, [], settings)
        return config

    def _fill(self, quantize: str | None, exclude: list[str], stored: "Settings | None") -> None:
        self.quantize, self.exclude, self.stored = quantize, exclude, stored
        install_patches(Need.LOADED_MODEL)

    @classmethod
    def from_dict(
        cls, config_dict: "Settings", return_unused_kwargs: bool = False, **kwargs: Any
    ) -> "QuantizationConfig | tuple[QuantizationConfig, dict[str, Any]]":
        if config_dict.get("quant_method", METHOD) == METHOD:
            config = cls(config_dict.get("quantize", "int8"), config_dict.get("exclude", ()))
        else:
            require_registration("loading of a quantized folder")
            config = cls.of_checkpoint(config_dict)
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> "Settings":
        if self.stored is not None:
            return copy.deepcopy(self.stored)
        return {"quant_method": METHOD, "quantize": self.quantize, "exclude": list(self.exclude)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizationConfig) and self.to_dict() == other.to_dict()

    def __iter__(self) -> Iterator[tuple[str, object]]:
        return iter(self.to_dict().items())

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_VERSION, self.quantize, self.exclude, self.stored

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, *fields = state
        if version != _PICKLE_VERSION:
            raise ValueError(
                f"a pickled QuantizationConfig has version {version}, "
                f"and this opdeck reads {_PICKLE_VERSION}"
            )
        self._fill(*fields)
