"""Paged attention in plain torch."""

import torch
from torch import Tensor

from opdeck.ops.attention.reference import attention


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    starts: Tensor,
    ends: Tensor,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    tokens = torch.arange(table.shape[1] * keys.shape[2], device=query.device)
    is_seen = (tokens >= starts[..., None]) & (tokens < ends[..., None])
    is_unused = ~is_seen.any(1)[:, None, :, None]  # such a place may hold anything, even NaN

    def gathered(pages: Tensor) -> Tensor:
        return pages[table].transpose(1, 2).flatten(2, 3).masked_fill(is_unused, 0)

    mask = is_seen[:, None]
    return attention(
        query, gathered(keys), gathered(values), mask, None, scale, False, 0, softcap, sinks
    )


def write_pages_(
    keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, slots: Tensor
) -> None:
    size = keys.shape[2]
    for pages, new in ((keys, new_keys), (values, new_values)):
        pages[slots // size, :, slots % size] = new.transpose(1, 2)
