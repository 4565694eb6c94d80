"""The linear op's programs, which read a weight as layout.py stores it, in words of 4 bytes.

A row has `blocks` blocks of 32 columns, `per_group` in each group. Its rounded input is int8
`codes` [blocks, 32] and `factors` [blocks, 2]: the step, and the sum of the block's values.
A header has one line of 16 words, or two `LINES` if it is wide.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, program, store
from opdeck.ops.quantizer.triton.programs import find_grid, round_to_codes


@triton.jit
def _locate(weight, row, block, blocks, per_group, BITS: tl.constexpr, LINES: tl.constexpr):
    """The words of a weight row's header, and of its first quad in a block."""
    BLOCK_WORDS: tl.constexpr = 16 * BITS
    headers = tl.cast(blocks // per_group, tl.int64) * (16 * LINES)
    tile_words = headers + tl.cast(blocks, tl.int64) * BLOCK_WORDS
    first = weight.to(tl.pointer_type(tl.int32)) + (row // 16 * tile_words + row % 16)
    group = tl.cast(block // per_group, tl.int64)
    header = first + group * (per_group * BITS + LINES) * 16
    return header, first + ((group + 1) * (16 * LINES) + tl.cast(block, tl.int64) * BLOCK_WORDS)


@triton.jit
def _scale_and_offset(at, mask, BITS: tl.constexpr, LINES: tl.constexpr):
    header = tl.load(at, mask, other=0)
    if BITS == 8:
        return header.to(tl.float32, bitcast=True), 0.0
    elif LINES == 2:
        offset = tl.load(at + 16, mask, other=0).to(tl.float32, bitcast=True)
        return header.to(tl.float32, bitcast=True), offset
    else:
        scale = (header << 16).to(tl.float32, bitcast=True)
        return scale, (header & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _code(words, column, BITS: tl.constexpr):
    """The code that a word holds for that column of its block."""
    if BITS == 8:
        return (words << (24 - column % 4 * 8)) >> 24
    else:
        return (words >> (column % 4 * 8 + column // 16 * 4)) & 15


@triton.jit
def _finish(y, sums, bias, row, present, mask):
    if bias is not None:
        sums += load(bias + row, present)
    store(y + row, sums, mask)


@triton.jit(do_not_specialize=["count"])
def round_input(
    x, x_stride, codes, factors, count, width, group_size, blocks, per_group, TILE: tl.constexpr
):
    each = program() * TILE + tl.arange(0, TILE)
    lane = tl.arange(0, 32)[None, :]
    group_start = each % blocks // per_group * group_size
    end = tl.minimum(group_start + group_size, width)
    column = (group_start + each % per_group * 32)[:, None] + lane
    mask = (each < count)[:, None] & (column < end[:, None])
    values = load(x + (each // blocks * x_stride)[:, None] + column, mask)
    steps, offsets = find_grid(values, mask, -127, 127)
    rounded = round_to_codes(values, steps, offsets, None, 0, -127, 127)
    tl.store(codes + each[:, None] * 32 + lane, rounded.to(tl.int8), (each < count)[:, None])
    tl.store(factors + 2 * each, steps, each < count)
    tl.store(factors + 2 * each + 1, steps * tl.sum(rounded, 1), each < count)


@triton.jit(do_not_specialize=["inputs"])
def few_inputs(
    codes,
    factors,
    weight,
    bias,
    y,
    y_stride,
    inputs,
    rows,
    blocks,
    per_group,
    BITS: tl.constexpr,
    LINES: tl.constexpr,
    BLOCKS: tl.constexpr,
    choices,
    expert_bytes,
):
    """One input row times 16 weight rows, in integers. Memory bounds it, so it uses no dot."""
    which = program() % inputs  # varies fastest, so that the cache serves a tile's other readers
    if choices is not None:
        weight += tl.load(choices + which).to(tl.int64) * expert_bytes
    row = program() // inputs * 16 + tl.arange(0, 16)[None, None, :]
    quad = tl.arange(0, 4)[None, :, None]
    quads_of_x = codes.to(tl.pointer_type(tl.int32)) + quad
    sums = tl.zeros((BLOCKS, 4, 16), tl.float32)
    for first in range(0, blocks, BLOCKS):
        block = first + tl.arange(0, BLOCKS)[:, None, None]
        present = block < blocks
        at = which * blocks + block
        header, quads = _locate(weight, row, block, blocks, per_group, BITS, LINES)
        # Read once for each quad, the header needs no exchange between threads.
        header = tl.broadcast_to(header, (BLOCKS, 4, 16))
        scale, offset = _scale_and_offset(header, present, BITS, LINES)
        dots = tl.zeros((BLOCKS, 4, 16), tl.int32)
        for half in tl.static_range(2):
            if half == 0 or BITS == 8:
                words = tl.load(quads + (half * 4 + quad) * 16, present, other=0)
            x = tl.load(quads_of_x + at * 8 + half * 4, present, other=0)
            for column in tl.static_range(4):
                dots += _code(words, half * 16 + column, BITS) * _code(x, column, 8)
        sums += dots.to(tl.float32) * (scale * load(factors + 2 * at, present))
        if BITS == 4:
            sums += offset * (load(factors + 2 * at + 1, present) * 0.25)  # a share for each quad
    total = tl.sum(tl.sum(sums, 0, keep_dims=True), 1, keep_dims=True)
    _finish(y + which * y_stride, total, bias, row, row < rows, row < rows)


@triton.jit(do_not_specialize=["inputs"])
def many_inputs(
    codes,
    factors,
    weight,
    bias,
    y,
    y_stride,
    inputs,
    rows,
    blocks,
    per_group,
    BITS: tl.constexpr,
    LINES: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    runs,
    expert_bytes,
):
    """A tile of the product. fp16 holds the codes exactly, and fp32 a block's dot product.

    `runs`, unless None, has each tile of inputs' expert, its first row and its expert's end.
    """
    QUADS: tl.constexpr = BITS
    tiles = (inputs + INPUTS - 1) // INPUTS
    which = program() % tiles * INPUTS + tl.arange(0, INPUTS)
    row = program() // tiles * ROWS + tl.arange(0, ROWS)
    present = which < inputs
    if runs is not None:
        run = runs + program() % tiles * 3
        weight += tl.load(run) * expert_bytes
        which = tl.load(run + 1) + tl.arange(0, INPUTS)
        present = which < tl.load(run + 2)
    stored = row < (rows + 15) // 16 * 16
    column = tl.reshape(tl.arange(0, 32), (8 // BITS, QUADS, 4, 1))
    sums = tl.zeros((INPUTS, ROWS), tl.float32)
    for block in range(blocks):
        header, quads = _locate(weight, row, block, blocks, per_group, BITS, LINES)
        words = tl.load(
            quads[None, :] + tl.arange(0, QUADS)[:, None] * 16, stored[None, :], other=0
        )
        w = tl.reshape(_code(words[None, :, None, :], column, BITS), (32, ROWS))
        at = which * blocks + block
        x = tl.load(codes + at[:, None] * 32 + tl.arange(0, 32)[None, :], present[:, None], other=0)
        dots = tl.dot(x.to(tl.float16), w.to(tl.float16))
        scale, offset = _scale_and_offset(header, stored, BITS, LINES)
        sums += dots * load(factors + 2 * at, present)[:, None] * scale[None, :]
        if BITS == 4:
            sums += load(factors + 2 * at + 1, present)[:, None] * offset[None, :]
    wanted = (row < rows)[None, :]
    y += which[:, None] * y_stride
    _finish(y, sums, bias, row[None, :], wanted, present[:, None] & wanted)


@triton.jit(do_not_specialize=["count"])
def read_rows(
    weight,
    indices,
    y,
    in_range,
    count,
    rows,
    width,
    group_size,
    blocks,
    per_group,
    BITS: tl.constexpr,
    LINES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """An index that is out of range reads nothing, and clears `in_range`."""
    tiles = (width + BLOCK - 1) // BLOCK
    each = program() // tiles * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = tl.load(indices + each, each < count, other=0).to(tl.int64)
    found = (row >= 0) & (row < rows)
    tl.atomic_xchg(in_range, 0, tl.min(found.to(tl.int32)) == 0, sem="relaxed")
    mask = (each < count) & (column < width)
    within = column % group_size
    block = column // group_size * per_group + within // 32
    header, quads = _locate(weight, row, block, blocks, per_group, BITS, LINES)
    words = tl.load(quads + within % (4 * BITS) // 4 * 16, mask & found, other=0)
    scale, offset = _scale_and_offset(header, mask & found, BITS, LINES)
    store(y + each * width + column, _code(words, within % 32, BITS) * scale + offset, mask)
