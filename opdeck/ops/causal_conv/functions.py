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
    """Each channel's weighted sum of its latest tokens, plus `bias`, and with `silu` its SiLU.

    `x` and the result are `[batch, tokens, channels]`. `weight` is `[channels, taps]`, and its last
    tap is for the token itself. `state` is `[batch, channels, taps - 1 or more]`: it holds the
    inputs before `x`, and is moved on in place. Without it, those are zeros.
    """
    if state is None:
        operators.check_dimensions(x, weight)
        state = x.new_zeros(x.shape[0], x.shape[2], weight.shape[1])
    return call_in_place(operators.causal_conv_, x, weight, bias, silu, state, written=(state,))
