"""The causal convolution on a GPU: one launch, which also updates the state."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.triton import contiguous, divide_up, launch, power_of_two
from opdeck.ops.causal_conv.operators import MAX_TAPS

from . import programs

_CHANNELS = 128
_TOKENS = MAX_TAPS  # so that only the first tile of tokens sees the state


@planned
def causal_conv_(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor
) -> Tensor:
    y, (batch, tokens, channels) = allocate(x, x.shape), x.shape
    if x.numel():
        tile, kept = 1 if tokens == 1 else _TOKENS, state.shape[2]
        tiles, blocks = divide_up(tokens, tile), divide_up(channels, _CHANNELS)
        launch(
            *(programs.convolve, x.device, batch * tiles * blocks),
            *(x, *x.stride(), weight.contiguous(), contiguous(bias), state, *state.stride(), y),
            *(tokens, channels, kept, tiles, blocks, weight.shape[1], silu),
            *(tile, _CHANNELS, min(power_of_two(kept), _TOKENS)),
            num_warps=4 if tile == 1 else 8,
        )
    return y


def typical_calls() -> Iterator[Sample]:
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        weight, state = torch.empty(6144, 4, dtype=dtype), torch.empty(2, 6144, 4, dtype=dtype)
        for label, tokens in (("step", 1), ("prompt", 64)):
            x = torch.empty(2, tokens, 6144, dtype=dtype)
            yield Sample("causal_conv_", (x, weight, x[0, 0], True, state), f"{name} {label}")
