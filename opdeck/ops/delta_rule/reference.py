"""The gated delta rule in plain torch, a token at a time."""

import torch
from torch import Tensor

EPSILON = 1e-6  # under the root of a query's or key's length


def gated_delta_rule_(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    scale: float,
    normalize: bool,
    state: Tensor,
) -> Tensor:
    dtype, wide = query.dtype, state.dtype
    query, key = (_for_each_head(x.to(wide), value.shape[2], normalize) for x in (query, key))
    query, decay = query * scale, log_decay.to(wide).exp()
    value, beta = value.to(wide), beta.to(wide)
    current, outputs = state.clone(), [value[:, :0]]
    for token in range(value.shape[1]):
        column = key[:, token, :, :, None]
        current = current * decay[:, token, :, None, None]
        change = (value[:, token] - (column * current).sum(2)) * beta[:, token, :, None]
        current = current + column * change[:, :, None]
        outputs.append((query[:, token, :, :, None] * current).sum(2)[:, None])
    state.copy_(current)
    return torch.cat(outputs, 1).to(dtype)


def _for_each_head(x: Tensor, heads: int, normalize: bool) -> Tensor:
    if normalize:
        x = x * torch.rsqrt(x.square().sum(3, keepdim=True) + EPSILON)
    return x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)
