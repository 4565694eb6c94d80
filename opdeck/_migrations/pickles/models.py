"""What earlier releases left on a transformers model that they had loaded or quantized."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedModel

from opdeck.integrations.transformers.config import QuantizationConfig
from opdeck.integrations.transformers.quantizer import OpdeckQuantizer


class OldQuantizationConfig(QuantizationConfig):
    def __setstate__(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        self.__class__ = QuantizationConfig
        self._fill(state["quantize"], state["exclude"], state.get("_stored"))


class OldQuantizer(OpdeckQuantizer):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = OpdeckQuantizer
        OpdeckQuantizer.__init__(self, state["quantization_config"])


# Release bcdf629 gave a quantized model these two as its methods.


def _keep_ties(*args: Any, **kwargs: Any) -> None:
    """Quantizing kept every tie."""


def _save_pretrained(model: "PreTrainedModel", *args: Any, **kwargs: Any) -> None:
    type(model).save_pretrained(model, *args, **kwargs)


# Pickled again, they go by the names that the table will always serve.
_keep_ties.__module__ = _save_pretrained.__module__ = "opdeck.inject._inject"
