"""The gated delta rule in plain torch, a token at a time."""

import torch
from torch import Tensor

EPSILON = 1e-6  # under the root of a query's or key's length


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    scale: float,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    batch, tokens, heads, width = value.shape
    query, key = (_for_each_head(x.to(wide), heads, normalize) for x in (query, key))
    query, decay = query * scale, log_decay.to(wide).exp()
    value, beta = value.to(wide), beta.to(wide)
    state = value.new_zeros(batch, heads, key.shape[3], width) if state is None else state.clone()
    outputs = [value[:, :0]]
    for token in range(tokens):
        column = key[:, token, :, :, None]
        state = state * decay[:, token, :, None, None]
        change = (value[:, token] - (column * state).sum(2)) * beta[:, token, :, None]
        state = state + column * change[:, :, None]
        outputs.append((query[:, token, :, :, None] * state).sum(2)[:, None])
    return torch.cat(outputs, 1).to(dtype), state


def gated_delta_rule_(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    scale: float,
    normalize: bool,
) -> Tensor:
    output, final = gated_delta_rule(query, key, value, log_decay, beta, state, scale, normalize)
    state.copy_(final)
    return output


def _for_each_head(x: Tensor, heads: int, normalize: bool) -> Tensor:
    if normalize:
        x = x * torch.rsqrt(x.square().sum(3, keepdim=True) + EPSILON)
    return x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)
