"""Paged attention in plain torch. No shape depends on the lengths, so it reads the whole table."""

import torch
from torch import Tensor

from opdeck.op_builder.checks import refusal
from opdeck.ops.attention import narrow
from opdeck.ops.attention import reference as unpaged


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
    (batch, heads, length, _), (pages, kv_heads, page_size, _) = query.shape, keys.shape
    count = table.shape[1] * page_size
    tokens = torch.arange(count, device=query.device)
    starts, ends = _checked_limits(starts, ends, count)
    is_unused = _queries_per_token(starts, ends, count) == 0  # such a slot may hold even NaN
    is_spare = is_unused.unflatten(1, (table.shape[1], page_size)).all(2)
    table = _looked_up(torch.arange(pages, device=table.device), table.masked_fill(is_spare, 0))
    if not (batch and length):
        return query.new_zeros(batch, length, heads * narrow.head_size(values))

    # A few sequences are gathered at a time, and a few of their queries scored.
    by_token = heads * length + kv_heads * (keys.shape[3] + values.shape[3])
    sequences = max(unpaged.MAX_SCORES // max(by_token * count, 1), 1)
    queries = max(unpaged.MAX_SCORES // max(heads * count, 1), 1)
    results = []
    for own in _slices(batch, sequences):
        key, value = (_gathered(part, table[own], is_unused[own]) for part in (keys, values))
        parts = []
        for rows in _slices(length, queries):
            is_seen = (tokens >= starts[own, rows, None]) & (tokens < ends[own, rows, None])
            own_sinks = sinks if sinks is None or sinks.dim() == 1 else sinks[own, :, rows]
            options = (is_seen[:, None], None, scale, False, 0, softcap, own_sinks)
            parts.append(unpaged.attention(query[own, :, rows], key, value, *options))
        results.append(torch.cat(parts, 1))
    return torch.cat(results)


def write_pages_(
    keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, slots: Tensor
) -> None:
    count, _, page_size, _ = keys.shape
    page_of_slot = torch.arange(count, device=slots.device).repeat_interleave(page_size)
    page = _looked_up(page_of_slot, slots, "slots")
    place = slots - page * page_size
    for pages, new in ((keys, new_keys.clone()), (values, new_values.clone())):  # may alias
        pages[page, :, place] = new.transpose(1, 2)


def _slices(count: int, step: int) -> list[slice]:
    return [slice(first, first + step) for first in range(0, count, step)]


def _checked_limits(starts: Tensor, ends: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Both are zero for a query that sees nothing."""
    starts = starts.clamp(min=0)
    is_empty = ends <= starts
    starts, ends = starts.masked_fill(is_empty, 0), ends.masked_fill(is_empty, 0)
    try:
        ends = torch.arange(count + 1, device=ends.device).index_select(0, ends.flatten())
    except IndexError:
        last = int(ends[ends > count][0]) - 1
        message = f"index {last} is out of range for {count} tokens in a row of table"
        raise refusal(message) from None
    return starts, ends.view(starts.shape)


def _queries_per_token(starts: Tensor, ends: Tensor, count: int) -> Tensor:
    """How many queries see each token of each sequence."""
    ones = torch.ones_like(starts)
    changes = starts.new_zeros(len(starts), count + 1)
    changes = changes.scatter_add(1, starts, ones).scatter_add(1, ends, -ones)
    return changes.cumsum(1)[:, :count]


def _looked_up(entries: Tensor, indices: Tensor, unit: str = "pages") -> Tensor:
    try:  # unlike indexing, this refuses a negative one
        return entries.index_select(0, indices.flatten()).view(indices.shape)
    except IndexError:  # only the host raises it, so looking for the cause waits for nothing
        index = int(indices[(indices < 0) | (indices >= len(entries))][0])
        raise refusal(f"index {index} is out of range for {len(entries)} {unit}") from None


def _gathered(pages: Tensor, table: Tensor, is_unused: Tensor) -> Tensor:
    heads = pages[table].transpose(1, 2).flatten(2, 3)
    return heads.masked_fill(is_unused[:, None, :, None], 0)
