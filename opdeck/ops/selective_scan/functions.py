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
    """For each token, `state = exp(dt * A) * state + dt * x * B`, and then `state @ C + D * x`.

    `x` and the result are `[batch, tokens, channels]`. The channels fall evenly into heads, and the
    heads into groups. `dt` is `[batch, tokens, heads]`; `B` and `C` are
    `[batch, tokens, groups, size]`; `D` and `dt_bias` are `[heads]`. So is `A` in Mamba-2. In Mamba
    it is `[heads, size]`, and each channel is a head.

    `dt` first gets its bias, its softplus and its limits, in that order. The result is multiplied
    by `silu(gate)`. `state` is `[batch, channels, size]` and is updated in place; without it, the
    scan starts from zeros.
    """
    require(len(dt_limit) == 2, "dt_limit must be two numbers, not ", dt_limit)
    if state is None:
        operators.check_dimensions(x, dt, B)
        wide = torch.promote_types(x.dtype, torch.float32)
        state = x.new_zeros(x.shape[0], x.shape[2], B.shape[3], dtype=wide)
    args = (x, dt, A, B, C, D, gate, dt_bias, dt_softplus, *dt_limit, state)
    return call_in_place(operators.selective_scan_, *args, written=(state,))
