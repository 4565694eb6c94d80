"""Paged attention's programs. An index that is out of range touches nothing, and clears a flag."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, program, widen
from opdeck.ops.attention.triton.programs import (
    add_by_dots,
    add_by_lanes,
    add_sink,
    empty_softmax,
    merge,
    read_heads,
    store_output,
)


@triton.jit
def _read(cache, token, is_seen, column, value_column, PAGE: tl.constexpr):
    """The keys and values of the tokens that are seen, and which of those have a bad page index."""
    keys, key_strides, values, value_strides, table, table_stride, pages, size, value_size = cache
    page, place = tl.load(table + token // PAGE * table_stride, is_seen, other=0), token % PAGE
    exists = (page >= 0) & (page < pages)
    keys += page * key_strides[0] + place * key_strides[2]
    values += page * value_strides[0] + place * value_strides[2]
    keys, values = read_heads(
        keys, values, is_seen & exists, column, value_column, size, value_size
    )
    return keys, values, ~exists


@triton.jit
def _by_dots(
    queries,
    cache,
    starts,
    ends,
    token_range,
    scale,
    cap,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ALIKE: tl.constexpr,
):
    ROWS: tl.constexpr = queries.shape[0]
    column, value_column = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, WIDTH)[None, :]
    row_max, total, sums = empty_softmax((ROWS, 1), (ROWS, WIDTH))
    has_bad_page = tl.zeros((TOKENS, 1), tl.int1)
    for first in range(token_range[0], token_range[1], token_range[2]):
        token = first + tl.arange(0, TOKENS).to(tl.int64)
        if ALIKE:
            visible, is_seen = token[None, :] < token_range[1], token[:, None] < token_range[1]
        else:
            visible = (token[None, :] >= starts) & (token[None, :] < ends)
            is_seen = tl.max(visible.to(tl.int32), 0)[:, None] != 0
        keys, values, is_bad = _read(cache, token[:, None], is_seen, column, value_column, PAGE)
        row_max, total, sums = add_by_dots(
            row_max, total, sums, queries, keys, values, visible, 0.0, scale, cap
        )
        has_bad_page |= is_bad
    return row_max, total, sums, tl.max(has_bad_page.to(tl.int32))


@triton.jit
def _by_lanes(
    queries,
    cache,
    token_range,
    scale,
    cap,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
):
    """The rows are heads of one token, so they all see what `token_range` covers."""
    ROWS: tl.constexpr = queries.shape[0]
    q, column = widen(queries)[None, :, :], tl.arange(0, queries.shape[1])[None, None, :]
    value_column = tl.arange(0, WIDTH)[None, None, :]
    row_max, total, sums = empty_softmax((TOKENS, ROWS, 1), (TOKENS, ROWS, WIDTH))
    has_bad_page = tl.zeros((TOKENS, 1, 1), tl.int1)
    for first in range(token_range[0], token_range[1], token_range[2]):
        token = first + tl.arange(0, TOKENS).to(tl.int64)[:, None, None]
        visible = token < token_range[1]
        keys, values, is_bad = _read(cache, token, visible, column, value_column, PAGE)
        row_max, total, sums = add_by_lanes(
            row_max, total, sums, q, keys, values, visible, 0.0, scale, cap
        )
        has_bad_page |= is_bad
    row_max, total, sums = merge(row_max, total, sums)
    return row_max, total, sums, tl.max(has_bad_page.to(tl.int32))


@triton.jit(do_not_specialize=["pages", "columns", "length", "tiles", "splits"])
def attend(
    query,
    query_strides,
    keys,
    key_strides,
    values,
    value_strides,
    table,
    table_strides,
    starts,
    start_strides,
    ends,
    end_strides,
    sinks,
    sink_strides,
    y,
    partials,
    statistics,
    in_range,
    pages,
    columns,
    kv_heads,
    group_size,
    length,
    size,
    value_size,
    tiles,
    splits,
    scale,
    cap,
    STEPS: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    DOTS: tl.constexpr,
):
    """One split of a KV head's tokens, for STEPS queries of each of HEADS query heads of its group.

    With one step, all rows attend to the same tokens, which saves the masks of a prefill.
    """
    head_tiles = (group_size + HEADS - 1) // HEADS
    tile, split = program() % tiles, program() // tiles % splits
    owner = program() // tiles // splits
    sequence, kv_head = owner // kv_heads, owner % kv_heads
    number, column = tl.arange(0, STEPS * HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    in_group = tile % head_tiles * HEADS + number % HEADS
    step = tile // head_tiles * STEPS + number // HEADS
    head, exists = kv_head * group_size + in_group, (in_group < group_size) & (step < length)
    query += sequence * query_strides[0] + head * query_strides[1] + step * query_strides[2]
    queries = tl.load(query + column * query_strides[3], exists & (column < size), other=0.0)
    if keys.dtype.element_ty != queries.dtype:  # or the cache would be rounded to theirs
        queries = widen(queries)

    count = columns.to(tl.int64) * PAGE
    starts = tl.load(
        starts + sequence * start_strides[0] + step * start_strides[1], exists, other=0
    )
    ends = tl.load(ends + sequence * end_strides[0] + step * end_strides[1], exists, other=0)
    starts = tl.maximum(starts, 0)
    sees = starts < ends
    is_too_long = tl.max((sees & (ends > count)).to(tl.int32))
    starts = tl.where(sees, tl.minimum(starts, count), count)
    ends = tl.where(sees, tl.minimum(ends, count), 0)
    token_range = (tl.min(starts) + split * TOKENS, tl.max(ends), splits * TOKENS)

    keys += kv_head * key_strides[1]
    values += kv_head * value_strides[1]
    table += sequence * table_strides[0]
    cache = (
        keys,
        key_strides,
        values,
        value_strides,
        table,
        table_strides[1],
        pages,
        size,
        value_size,
    )
    if DOTS:
        row_max, total, sums, has_bad_page = _by_dots(
            queries, cache, starts, ends, token_range, scale, cap, TOKENS, WIDTH, PAGE, STEPS == 1
        )
    else:
        row_max, total, sums, has_bad_page = _by_lanes(
            queries, cache, token_range, scale, cap, TOKENS, WIDTH, PAGE
        )
    tl.store(in_range, 0, (is_too_long | has_bad_page) != 0)
    if sinks is not None:
        sinks += sequence * sink_strides[0] + head * sink_strides[1] + step * sink_strides[2]
        row_max, total, sums = add_sink(row_max, total, sums, load(sinks, exists), split)
    row = (sequence * length + step) * kv_heads * group_size + head
    sums = tl.where(sees, sums, 0.0)
    store_output(
        row_max, total, sums, y, partials, statistics, row, exists, value_size, split, splits
    )


@triton.jit
def _copy(pages, strides, new, new_strides, where, width, exists, BLOCK: tl.constexpr):
    sequence, head, step, page, place = where
    pages += page * strides[0] + head * strides[1] + place * strides[2]
    new += sequence * new_strides[0] + head * new_strides[1] + step * new_strides[2]
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK).to(tl.int64)[None, :]
        mask = exists & (column < width)
        tl.store(pages + column * strides[3], tl.load(new + column * new_strides[3], mask), mask)


@triton.jit(do_not_specialize=["pages", "length", "count"])
def write(
    keys,
    key_strides,
    values,
    value_strides,
    new_keys,
    new_key_strides,
    new_values,
    new_value_strides,
    slots,
    slot_strides,
    in_range,
    pages,
    heads,
    length,
    count,
    width,
    value_width,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
):
    """ROWS of the `count` heads of new tokens."""
    number = program() * ROWS + tl.arange(0, ROWS)[:, None]
    head, step, sequence = number % heads, number // heads % length, number // heads // length
    slot = tl.load(
        slots + sequence * slot_strides[0] + step * slot_strides[1], number < count, other=0
    )
    is_known = (slot >= 0) & (slot // PAGE < pages)
    tl.store(in_range, 0, tl.min(is_known.to(tl.int32)) == 0)
    where, exists = (sequence, head, step, slot // PAGE, slot % PAGE), is_known & (number < count)
    _copy(keys, key_strides, new_keys, new_key_strides, where, width, exists, BLOCK)
    _copy(values, value_strides, new_values, new_value_strides, where, value_width, exists, BLOCK)
