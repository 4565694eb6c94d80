"""The causal convolution of state-space, linear-attention and short-convolution layers.

The models transpose their projections for it, and its result back. So ours has channels last in
memory, and nothing is copied.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.tensors import Randn
from opdeck.op_builder.checks import ArgumentError
from opdeck.ops.causal_conv import CausalConvBuilder, causal_conv
from opdeck.ops.causal_conv.operators import causal_conv_

from .substitute import Arguments, Substitute

_ACTIVATIONS = (None, "silu", "swish")


def _convolved(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    conv_state: Tensor | None = None,
) -> Tensor | None:
    if activation not in _ACTIVATIONS:
        return None
    try:
        x = hidden_states.mT.to(weight.dtype)
        y = causal_conv(x, weight, bias, state=conv_state, silu=activation is not None)
    except ArgumentError:
        return None
    return y.mT.to(hidden_states.dtype)


def _prompts(random: Randn) -> Iterator[Arguments]:
    shapes = ((1, 4, torch.float32), (7, 3, torch.float32), (2, 4, torch.bfloat16))
    for activation, (tokens, taps, dtype) in zip(_ACTIVATIONS, shapes, strict=True):
        yield {
            "hidden_states": random(2, tokens, 8).to(dtype).mT,
            "weight": random(8, taps).to(dtype),
            "bias": activation and random(8).to(dtype),
            "activation": activation,
        }


def _steps(random: Randn) -> Iterator[Arguments]:
    for call in _prompts(random):
        weight = call["weight"]
        assert isinstance(weight, Tensor)
        yield {**call, "conv_state": random(2, *weight.shape).to(weight.dtype)}


SUBSTITUTES = (
    Substitute("causal_conv1d_fn", _convolved, CausalConvBuilder, causal_conv_, _prompts),
    Substitute("causal_conv1d_update", _convolved, CausalConvBuilder, causal_conv_, _steps),
)
