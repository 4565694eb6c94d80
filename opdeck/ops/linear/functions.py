"""The linear op as two functions, for use without a module."""

from typing import TYPE_CHECKING

from torch import Tensor

from opdeck.op_builder.checks import refusal, require

if TYPE_CHECKING:
    from opdeck.quantization.weight import QuantizedWeight


def pack_weight(weight: Tensor, bits: int = 8, group_size: int | None = None) -> "QuantizedWeight":
    """Quantize an `[out_features, in_features]` weight, in its device's packing.

    With no `group_size`, int8 has a scale for each row and int4 one for each 32 values.
    """
    from opdeck.quantization.weight import QuantizedWeight  # it stands on this op's operators

    is_matrix = weight.dim() == 2 and weight.is_floating_point()
    require(is_matrix, "weight must be a float matrix, not ", weight.dtype, " ", weight.shape)
    try:
        return QuantizedWeight.from_float(weight, bits, group_size)
    except ValueError as error:
        raise refusal(error) from None


def quantized_linear(x: Tensor, weight: "QuantizedWeight", bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. The CPU rounds `x` to int8 in blocks of 32 on the way."""
    if not hasattr(weight, "code_layout"):
        raise refusal("weight must come from pack_weight, not be a ", type(weight).__name__)
    return weight.linear(x, bias)
