"""What earlier releases left on the config and the quantizer of a model that they had loaded."""

from opdeck._utils.pickles import State
from opdeck.integrations.transformers.config import QuantizationConfig
from opdeck.integrations.transformers.quantizer import OpdeckQuantizer


class OldQuantizationConfig(QuantizationConfig):
    def __setstate__(self, state: State) -> None:  # type: ignore[override]
        self.__class__ = QuantizationConfig
        self._fill(state["quantize"], state["exclude"], state.get("_stored"))


class OldQuantizer(OpdeckQuantizer):
    def __setstate__(self, state: State) -> None:
        self.__class__ = OpdeckQuantizer
        OpdeckQuantizer.__init__(self, state["quantization_config"])
