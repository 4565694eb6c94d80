"""The causal convolution in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_conv_(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor
) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    tokens, taps = x.shape[1], weight.shape[1]
    inputs = torch.cat([state.transpose(1, 2), x], 1)
    state.copy_(inputs[:, tokens:].transpose(1, 2))
    seen = inputs[:, state.shape[2] - (taps - 1) :].to(wide)
    y = seen[:, :tokens] * weight[:, 0]
    for tap in range(1, taps):
        y = y + seen[:, tap : tap + tokens] * weight[:, tap]
    if bias is not None:
        y = y + bias
    return (F.silu(y) if silu else y).to(x.dtype)
