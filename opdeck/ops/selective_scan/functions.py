"""The selective scan's public function."""

import math

import torch
from torch import Tensor

from opdeck.op_builder.checks import require
from opdeck.ops._common.in_place import call_in_place

from . import operators


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    state: Tensor | None = None,
    gate: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (-math.inf, math.inf),
) -> Tensor:
    """The selective scan of Mamba and Mamba-2.

    For each token, `state = exp(dt * A) * state + dt * x * B`, and the output is
    `(state @ C + D * x) * silu(gate)`. The channels divide evenly into heads, and the heads into
    groups. On opdeck's kernels, and with an fp32 state, the results are bitwise the same however
    the tokens are divided among calls.

    Args:
        x: `[batch, tokens, channels]`, which is also the result's shape.
        dt: The step sizes, `[batch, tokens, heads]`.
        A: `[heads]` for Mamba-2. For Mamba it is `[channels, size]`, and each channel is a head.
        B: `[batch, tokens, groups, size]`.
        C: Like `B`.
        D: `[heads]`.
        state: `[batch, channels, size]`, which is updated in place. Without it, the scan starts
            from zeros.
        gate: Like `x`.
        dt_bias: `[heads]`, which is added to `dt` first.
        dt_softplus: Then apply softplus to `dt`.
        dt_limit: Then clamp `dt` to this range.
    """
    require(len(dt_limit) == 2, "dt_limit must be two numbers, not ", dt_limit)
    if state is None:
        operators.check_dimensions(x, dt, B)
        wide = torch.promote_types(x.dtype, torch.float32)
        state = x.new_zeros(x.shape[0], x.shape[2], B.shape[3], dtype=wide)
    args = (x, dt, A, B, C, D, gate, dt_bias, dt_softplus, *dt_limit, state)
    return call_in_place(operators.selective_scan_, *args, written=(state,))
