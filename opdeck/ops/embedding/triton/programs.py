"""The embedding programs. One takes BLOCK columns of one feature, and ROWS indices at a time.

Tiles are [ROWS, words, values in a word], so a thread unpacks the word that it loaded. `tables` is
(weights, layout, remapping, bytes of weights, length of remapping, max_width), and `request` is
(indices, offsets, per_sample_weights, number of indices, number of bags, batch).
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, program, store
from opdeck.ops.embedding import bounds, layout

_BAD_INDICES = tl.constexpr(layout.BAD_INDICES)
_BAD_BAGS = tl.constexpr(layout.BAD_BAGS)
_MEAN = tl.constexpr(layout.MEAN)
_NONE = tl.constexpr(layout.NONE)
_PRUNED = tl.constexpr(bounds.PRUNED)
_NO_REMAPPING = tl.constexpr(layout.NO_REMAPPING)
_HEADER_BYTES = tl.constexpr(layout.HEADER_BYTES)
_SLACK_BYTES = tl.constexpr(layout.SLACK_BYTES)


@triton.jit
def _count(status, entry: tl.constexpr, faults):
    tl.atomic_add(status + entry, faults.to(tl.int64), faults > 0, sem="relaxed")


@triton.jit
def _read_bag(request, bag):
    _, offsets, _, count, bags, _ = request
    start = tl.load(offsets + bag).to(tl.int64)
    end = tl.load(offsets + bag + 1).to(tl.int64)
    good = (start >= 0) & (start <= end) & (end <= count)
    return start, end, good & ((bag > 0) | (start == 0)) & ((bag < bags - 1) | (end == count))


@triton.jit
def _read_feature(tables, number, output_width, POOLING: tl.constexpr):
    """The host does not read the layout, so it is checked against the tensors here."""
    _, layout, _, weight_bytes, remap_size, max_width = tables
    fields = layout + 8 * number
    start = tl.load(fields + 1)
    rows = tl.load(fields + 2)
    width = tl.load(fields + 3)
    bits = tl.load(fields + 4)
    column = tl.load(fields + 5) * (0 if POOLING == _NONE else 1)
    remap_start = tl.load(fields + 6)
    limit = tl.load(fields + 7)
    row_bytes = (width * bits + 7) // 8 + tl.where(bits <= 8, _HEADER_BYTES, 0)
    fits = (bits >= 2) & (bits <= 32) & ((bits & (bits - 1)) == 0)
    fits &= (width > 0) & (width <= max_width) & (column >= 0) & (column <= output_width - width)
    fits &= (start >= 0) & (start <= weight_bytes) & (rows >= 0) & (rows < 2**36) & (limit >= 0)
    fits &= rows * row_bytes <= weight_bytes - start - _SLACK_BYTES
    remaps = (remap_start >= 0) & (remap_start <= remap_size - limit)
    fits &= tl.where(remap_start == _NO_REMAPPING, limit == rows, remaps)
    return (start, row_bytes, rows, remap_start, limit, width), bits, column, fits


@triton.jit
def _find_rows(remapping, feature, indices, present):
    """Each row's first byte, which rows are there, and which indices are bad."""
    start, row_bytes, rows, remap_start, limit, _ = feature
    row = tl.load(indices, present, other=0).to(tl.int64)
    found = present & (row >= 0) & (row < limit)
    if remapping is not None:
        remaps = tl.where(found, remap_start, _NO_REMAPPING) != _NO_REMAPPING
        row = tl.where(remaps, tl.load(remapping + remap_start + row, remaps, other=0), row)
        found &= (row >= _PRUNED) & (row < rows)
    return start + row * row_bytes, found & (row >= 0), present & ~found


@triton.jit
def _read_words(weights, at, word, mask):
    """Words that start at any byte `at`, from aligned loads. A table's slack covers the second."""
    pointers = weights.to(tl.pointer_type(tl.uint32)) + (at >> 2) + word
    shift = (at & 3).to(tl.uint32) * 8
    low = tl.load(pointers, mask, other=0)
    high = tl.load(pointers + 1, mask & (shift != 0), other=0)
    return (low >> shift) | (high << ((32 - shift) & 31))


@triton.jit
def _half(fields):
    return fields.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _read_rows(weights, at, found, word, width, BITS: tl.constexpr):
    PER_WORD: tl.constexpr = 32 // BITS
    first = word + (1 if BITS <= 8 else 0)
    words = _read_words(weights, at, first, found & (word * PER_WORD < width))
    fields = words >> (tl.arange(0, PER_WORD) * BITS).to(tl.uint32)[None, None, :]
    if BITS == 32:
        return fields.to(tl.float32, bitcast=True)
    elif BITS == 16:
        return _half(fields)
    else:
        header = _read_words(weights, at, 0, found)
        # Through the bits of 2**23, since a GPU converts integers slowly.
        codes = ((fields & (2**BITS - 1)) | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
        return codes * _half(header) + _half(header >> 16)


@triton.jit
def _look_up(
    tables,
    request,
    feature,
    span,
    output,
    output_width,
    block,
    POOLING: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Returns the count of bad indices. Unless `trusted`, it writes zeros and reads none."""
    PER_WORD: tl.constexpr = 32 // BITS
    start, end, stride, trusted = span
    width = feature[5].to(tl.int32)  # it fits, and in 64 bits it makes sm_80 spill registers
    word = block * (BLOCK // PER_WORD) + tl.arange(0, BLOCK // PER_WORD)[None, :, None]
    column = word * PER_WORD + tl.arange(0, PER_WORD)[None, None, :]
    sums = tl.zeros((ROWS, BLOCK // PER_WORD, PER_WORD), tl.float32)
    faults = tl.zeros((ROWS, 1, 1), tl.int32)
    for first in range(start, end, stride):
        position = first + tl.arange(0, ROWS).to(tl.int64)[:, None, None]
        present = position < tl.where(trusted, end, 0)
        at, found, bad = _find_rows(tables[2], feature, request[0] + position, present)
        faults += bad.to(tl.int32)
        values = _read_rows(tables[0], at, found, word, width, BITS)
        if POOLING == _NONE:
            mask = (position < end) & (column < width)
            store(output + position * output_width + column, values, mask)
        elif request[2] is None:
            sums += values
        else:
            sums += values * load(request[2] + position, found)
    if POOLING != _NONE:
        pooled = tl.sum(sums, 0, keep_dims=True)
        if POOLING == _MEAN:
            pooled /= tl.maximum(end - start, 1).to(tl.float32)
        store(output + column, pooled, column < width)
    return tl.sum(faults)


# It takes seconds to compile, so no size that may vary is made a constant.
@triton.jit(
    do_not_specialize=["weight_bytes", "remap_size", "max_width", "count", "bags", "batch", "slots"]
)
def look_up(
    weights,
    layout,
    remapping,
    weight_bytes,
    remap_size,
    max_width,
    indices,
    offsets,
    per_sample_weights,
    count,
    bags,
    batch,
    slots,
    dropped,
    status,
    output,
    output_width,
    POOLING: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A feature has `slots` programs for each block of columns. Pooled, a slot is a bag.

    Unpooled, the slots stride over the feature's indices, and `dropped` counts the bad bags.
    """
    tables = (weights, layout, remapping, weight_bytes, remap_size, max_width)
    request = (indices, offsets, per_sample_weights, count, bags, batch)
    blocks = (max_width + BLOCK - 1) // BLOCK
    block = tl.program_id(0) % blocks
    number = (tl.program_id(0) // blocks // slots).to(tl.int64)
    slot = (tl.program_id(0) // blocks % slots).to(tl.int64)
    feature, bits, column, fits = _read_feature(tables, number, output_width, POOLING)
    if POOLING == _NONE:
        trusted = tl.load(dropped) == 0
        features = bags // batch
        start = tl.where(trusted, tl.load(offsets + number * batch), count * number // features)
        end = tl.load(offsets + (number + 1) * batch)
        end = tl.where(trusted, end, count * (number + 1) // features)
        span = (start + slot * ROWS, end, slots.to(tl.int64) * ROWS, trusted)
        _count(status, _BAD_BAGS, (block == 0) & ~fits)
    else:
        start, end, trusted = _read_bag(request, number * batch + slot)
        span = (tl.where(trusted, start, 0), tl.where(trusted, end, 0), ROWS, trusted)
        output += slot * output_width + column
        _count(status, _BAD_BAGS, (block == 0) & ~(fits & trusted))
    for power in tl.static_range(1, 6):
        if fits & (bits == 2**power) & (block * BLOCK < feature[5]):
            faults = _look_up(
                tables, request, feature, span, output, output_width, block,
                POOLING, 2**power, ROWS, BLOCK,
            )  # fmt: skip
            _count(status, _BAD_INDICES, tl.where(block == 0, faults, 0))


@triton.jit(do_not_specialize=["count", "bags"])
def count_bad_bags(offsets, count, bags, dropped, status, BLOCK: tl.constexpr):
    bag = program() * BLOCK + tl.arange(0, BLOCK)
    _, _, good = _read_bag((0, offsets, 0, count, bags, 0), tl.minimum(bag, bags - 1))
    faults = tl.sum((~good & (bag < bags)).to(tl.int32))
    _count(dropped, 0, faults)
    _count(status, _BAD_BAGS, faults)
