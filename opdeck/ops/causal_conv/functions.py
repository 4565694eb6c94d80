"""The causal convolution's public function."""

from torch import Tensor

from opdeck.ops._common.in_place import call_in_place

from . import operators


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    state: Tensor | None = None,
    silu: bool = False,
) -> Tensor:
    """The causal depthwise convolution of Mamba and Gated DeltaNet layers.

    All tensors have one dtype. On opdeck's kernels, the results are bitwise the same however the
    tokens are divided among calls.

    Args:
        x: `[batch, tokens, channels]`, which is also the result's shape.
        weight: `[channels, taps]`, with up to 16 taps. The last tap multiplies the current token.
        bias: `[channels]`.
        state: The inputs before `x`, as `[batch, channels, taps - 1 or more]`. It is updated in
            place. Without it, they are zeros.
        silu: Apply SiLU to the result.
    """
    if state is None:
        operators.check_dimensions(x, weight)
        state = x.new_zeros(x.shape[0], x.shape[2], weight.shape[1])
    return call_in_place(operators.causal_conv_, x, weight, bias, silu, state, written=(state,))
