"""The selective scan in plain torch, one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor


def selective_scan_(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    gate: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float,
    state: Tensor,
) -> Tensor:
    wide = torch.promote_types(torch.promote_types(x.dtype, state.dtype), torch.float32)
    (_, tokens, channels), heads, groups = x.shape, dt.shape[2], B.shape[2]
    by_head = (groups, heads // groups, channels // heads)

    steps = dt.to(wide) if dt_bias is None else dt.to(wide) + dt_bias
    if dt_softplus:
        steps = F.softplus(steps)
    steps = steps.clamp(_representable(dt_min, wide), _representable(dt_max, wide))
    steps = steps.unflatten(2, (*by_head[:2], 1, 1))
    rates = (A if A.dim() == 2 else A[:, None]).to(wide).unflatten(0, (*by_head[:2], 1))
    inputs = x.to(wide).unflatten(2, by_head)
    B, C = (each.to(wide)[:, :, :, None, None] for each in (B, C))

    current = state.to(wide, copy=True).unflatten(1, by_head)
    results = [inputs[:, :0]]
    for token in range(tokens):
        step = steps[:, token]
        added = step * inputs[:, token, ..., None] * B[:, token]
        current = current * (step * rates).exp() + added
        results.append((current * C[:, token]).sum(-1)[:, None])
    state.copy_(current.flatten(1, 3))

    y = torch.cat(results, 1)
    if D is not None:
        y = y + inputs * D.unflatten(0, (*by_head[:2], 1))
    y = y.flatten(2)
    return (y if gate is None else y * F.silu(gate.to(wide))).to(x.dtype)


def _representable(limit: float, dtype: torch.dtype) -> float:
    """A limit that overflows the dtype becomes infinite, as in the kernels. `clamp` would raise."""
    return limit if abs(limit) <= torch.finfo(dtype).max else limit * torch.inf
