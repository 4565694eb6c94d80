"""A quantized weight's entries in a state dict."""

from torch import Tensor, nn

from opdeck.quantization.weight import QuantizedWeight

from .quantized_module import QuantizedModule
from .quantized_module import state_keys as state_keys
from .quantized_module import with_weights as with_weights


def stored_entries(key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    """`packed` and `format` under their keys, or the weight itself if tiles cannot hold it."""
    holder = QuantizedModule()
    holder.weight = nn.Parameter(weight)
    if "weight" in (stored := holder.state_dict()):
        return {key: weight}
    return dict(zip(state_keys(key), (stored["packed"], stored["format"]), strict=True))
