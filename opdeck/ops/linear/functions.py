"""The linear op as two functions, for use without a module."""

from typing import TYPE_CHECKING

from torch import Tensor

from opdeck.op_builder.checks import refusal, require

if TYPE_CHECKING:
    from opdeck.quantization.weight import QuantizedWeight


def pack_weight(weight: Tensor, bits: int = 8, group_size: int | None = None) -> "QuantizedWeight":
    """Quantizes a weight for `quantized_linear`, and packs it for its device.

    Args:
        weight: A finite float matrix, `[out_features, in_features]`.
        bits: 8 or 4. An int8 group has an fp32 scale, which comes from its largest magnitude. An
            int4 group has a bf16 scale and offset, which come from a search for the least weighted
            squared error.
        group_size: The default is the whole row for int8, and 32 for int4. Groups are stored in
            whole blocks of 32 values, so a size that is no multiple of 32 wastes space.

    Returns:
        An `opdeck.nn.QuantizedWeight`.
    """
    from opdeck.quantization.weight import QuantizedWeight  # it imports this op

    is_matrix = weight.dim() == 2 and weight.is_floating_point()
    require(is_matrix, "weight must be a float matrix, not ", weight.dtype, " ", weight.shape)
    try:
        return QuantizedWeight.from_float(weight, bits, group_size)
    except ValueError as error:
        raise refusal(error) from None


def quantized_linear(x: Tensor, weight: "QuantizedWeight", bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight from `pack_weight`.

    The CPU quantizes `x` to int8 too, with a scale for each 32 values, so that it can use integer
    dot products. That adds about as much error as int8 weights do. The GPU kernels take a 16-bit
    `x` as it is, and a device without opdeck's kernels takes any `x` as it is.

    The weight is frozen. Gradients reach `x` and `bias`.
    """
    if not hasattr(weight, "code_layout"):
        raise refusal("weight must come from pack_weight, not be a ", type(weight).__name__)
    return weight.linear(x, bias)
