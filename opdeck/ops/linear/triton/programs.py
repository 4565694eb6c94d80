"""The linear op's programs for a weight in tiles, which they read in words of 4 bytes.

`F` is the weight's `Format`. A row has `blocks` blocks of 32 columns. A rounded input is int8
`codes` [blocks, 32] and `factors` [blocks, 2]: the step, and the sum of the block's values.

Words are `[splits, rows, 4 quads, blocks]`, and their values have a last dimension of 4 columns.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from opdeck.ops._common.triton import INTERPRETED, load, operand, program, store, widen
from opdeck.ops.quantizer.triton.programs import find_grid, round_to_codes

from .layer_programs import inputs_of, layer_of, place_of, store_results

# Looks the eight codes of `$1` up in the bytes of `$2` to `$5`. `$6` chooses four of the results.
_LOOK_UP = tl.constexpr(
    "{ .reg .b32 at, later, a, b, first, second;"
    " and.b32 at, $1, 0x77777777; shr.u32 later, $1, 1;"
    " and.b32 later, later, 0x44444444; or.b32 later, later, 0x32103210;"
    " prmt.b32 a, $2, $3, at; prmt.b32 b, $4, $5, at; prmt.b32 first, a, b, later;"
    " shr.u32 at, at, 16; shr.u32 later, later, 16;"
    " prmt.b32 a, $2, $3, at; prmt.b32 b, $4, $5, at; prmt.b32 second, a, b, later;"
    " prmt.b32 $0, first, second, $6; }"
)
# Each byte of `$4` below the first byte of `$5`.
_SPREAD = tl.constexpr(
    "{ .reg .b32 a, b; prmt.b32 a, $4, $5, 0x4140; prmt.b32 b, $4, $5, 0x4342;"
    " mov.b32 {$0, $1}, a; mov.b32 {$2, $3}, b; }"
)


@triton.jit
def _looked_up(words, HALF: tl.constexpr, F: tl.constexpr):
    """The table's levels for the low or the high half of each byte."""
    zeros = tl.zeros_like(words)
    a, b, c, d = zeros + F.table_0, zeros + F.table_1, zeros + F.table_2, zeros + F.table_3
    if not INTERPRETED and tl.target_info.is_cuda():
        operands = [words, a, b, c, d, zeros + (0x7531 if HALF else 0x6420)]
        return tl.inline_asm_elementwise(_LOOK_UP, "=r,r,r,r,r,r,r", operands, tl.int32, True, 1)
    else:
        levels = zeros
        for shift in tl.static_range(0, 32, 8):
            code = words >> shift + 4 * HALF
            is_first = code & 4 == 0
            word = tl.where(code & 8 == 0, tl.where(is_first, a, b), tl.where(is_first, c, d))
            levels |= (word >> (code & 3) * 8 & 255) << shift
        return levels


@triton.jit
def _spliced(quads, DTYPE: tl.constexpr):
    """1024 in fp16 or 128 in bf16, plus each byte: their last bits count for one."""
    TOP: tl.constexpr = 0x64 if tl.float16 == DTYPE else 0x43
    if not INTERPRETED and tl.target_info.is_cuda():
        operands = [quads, tl.full(quads.shape, TOP, tl.int32)]
        types: tl.constexpr = (tl.int16, tl.int16, tl.int16, tl.int16)
        a, b, c, d = tl.inline_asm_elementwise(_SPREAD, "=h,=h,=h,=h,r,r", operands, types, True, 1)
    else:
        even, odd = quads & 0xFF00FF | TOP * 0x1000100, quads >> 8 & 0xFF00FF | TOP * 0x1000100
        a, b, c, d = even, odd, even >> 16, odd >> 16
    halves = tl.join(tl.join(a, c), tl.join(b, d)).to(tl.int16)
    halves = tl.reshape(halves, (quads.shape[0], quads.shape[1], 4, quads.shape[3], 4))
    values = halves.to(DTYPE, bitcast=True)
    if INTERPRETED:
        values = widen(values)
    return values


@triton.jit
def _in_rows(values):
    """`[splits, rows, the rest]`, or a matrix if there is one split."""
    REST: tl.constexpr = values.shape[2] * values.shape[3] * values.shape[4]
    if values.shape[0] == 1:
        return tl.reshape(values, (values.shape[1], REST))
    else:
        return tl.reshape(values, (values.shape[0], values.shape[1], REST))


@triton.jit
def _locate(block, F: tl.constexpr):
    """The words at which a block's units, header and codes start in its tile."""
    span, group = block // 8, block // F.per_group if F.per_group else block * 0
    before = (span + 1) * F.unit_words + group * F.header_words
    header = before + group * (F.per_group * F.block_words)
    return span * F.span_words, header, before + F.header_words + block * F.block_words


@triton.jit
def _as_if_loaded(values, anywhere, never):
    """The same values. Triton keeps a dot's operand in the threads that need it, and out of shared
    memory, only if it is made of loads and constants alone."""
    return tl.load(anywhere + tl.zeros_like(values), never, other=values)


@triton.jit
def _levels(at, quads_in_line, HALF: tl.constexpr, F: tl.constexpr, DTYPE: tl.constexpr):
    """Of one half of a block, whose first word is `at`. A code counts from the middle one."""
    quad, own_quad = quads_in_line
    if F.bits == 8:
        quads = tl.load(at + (HALF * 4 + quad) * 16)
    elif F.has_table:
        quads = _looked_up(tl.load(at + quad * 16), HALF, F)
    else:
        quads = tl.load(at + quad * 16) >> HALF * 4 & 0x0F0F0F0F
    if F.bits == 5:
        quads |= (tl.load(at + 4 * 16) >> (HALF * 4 + own_quad) & 0x01010101) << 4
    if F.bits == 6:
        quads |= (tl.load(at + (4 + HALF) * 16) >> own_quad * 2 & 0x03030303) << 4
    if F.bits == 8 or F.has_table:  # the top bit counts against the others
        return _spliced(quads & 0x7F7F7F7F, DTYPE) - _spliced(quads & ~0x7F7F7F7F, DTYPE)
    else:
        return _spliced(quads, DTYPE) - ((1024 if tl.float16 == DTYPE else 128) + F.middle)


@triton.jit
def _item(at, RUN: tl.constexpr, lines, BYTES: tl.constexpr):
    """A line's, with its sign, in that run of 16. Only whole words are loaded ahead of use."""
    line, own_line = lines
    word = tl.load(at + RUN * 4 * BYTES + line // (4 // BYTES))
    return word << (~own_line & 4 // BYTES - 1) * (8 * BYTES) >> 32 - 8 * BYTES


@triton.jit
def _half_float(at, RUN: tl.constexpr, lines):
    return _item(at, RUN, lines, 2).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _float(units, header, lines, HALF: tl.constexpr, WHICH: tl.constexpr, F: tl.constexpr):
    """A group's scale, or with WHICH its offset."""
    RUN: tl.constexpr = WHICH * F.in_header + HALF % F.in_header
    if F.is_paired:
        return (tl.load(header + lines[0]) >> 16 * WHICH << 16).to(tl.float32, bitcast=True)
    elif F.scale_bytes == 4:
        return tl.load(header + RUN * 16 + lines[0]).to(tl.float32, bitcast=True)
    elif F.scale_bytes == 2:
        return _half_float(header, RUN, lines)
    elif F.unit_words:
        return _item(header, RUN, lines, 1).to(tl.float32) * _half_float(units, WHICH, lines)
    else:  # the two smallest powers are subnormal
        power = _item(header, RUN, lines, 1) & 255
        return tl.where(power < 2, power + 1 << 21, power - 1 << 23).to(tl.float32, bitcast=True)


@triton.jit
def _numbers(units, header, lines, HALF: tl.constexpr, F: tl.constexpr):
    """A group's scale, and its offset or zero point if it has one."""
    scale = _float(units, header, lines, HALF, 0, F)
    second = scale
    if F.has_offsets:
        second = _float(units, header, lines, HALF, 1, F)
    if F.has_zero_points:
        zeros = header + 4 * F.in_header * F.scale_bytes
        second = (_item(zeros, HALF % F.in_header, lines, 1) & 255).to(tl.float32)
    return tl.expand_dims(scale, -1), tl.expand_dims(second, -1)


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


@triton.jit(do_not_specialize=["inputs", "input_tiles"])
def multiply_tiles(
    x,
    x_stride,
    factors,
    weights,
    biases,
    places,
    y,
    y_stride,
    inputs,
    input_tiles,
    width,
    blocks,
    tile_bytes,
    routes,
    expert_tiles,
    F: tl.constexpr,
    BLOCKS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """As the planes' `multiply`. Each split takes BLOCKS blocks an iteration, half at a time.

    A dot takes their columns by quad and then by block. So a thread of a tensor core keeps to one
    of four blocks, and works out only that one's scale. With `factors`, BLOCKS is 1.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty if factors is None else tl.float16
    LEVELS: tl.constexpr = tl.float16 if INPUTS == 1 else DTYPE
    tile, part = program() // input_tiles, program() % input_tiles  # neighbours share a weight
    first, column, rows = place_of(tile, places)
    expert, start, end = inputs_of(part, inputs, routes, INPUTS)
    if start >= end:
        return
    first_row, which = (tile - first) * ROWS, start + tl.arange(0, INPUTS)[None, :]

    row, quad = tl.arange(0, ROWS)[None, :, None, None], tl.arange(0, 4)[None, None, :, None]
    stored = tl.minimum(first_row // 16 + row // 16, (rows - 1) // 16) + expert * expert_tiles
    words = (layer_of(tile, weights, places) + stored * tile_bytes).to(tl.pointer_type(tl.int32))
    lines, quads = (row % 16, row % 16), (quad, quad)
    if INPUTS > 1:
        anywhere, never = weights[0].to(tl.pointer_type(tl.int32)), inputs < 0
        lines = row % 16, _as_if_loaded(row % 16, anywhere, never)
        quads = quad, _as_if_loaded(quad, anywhere, never)
    block_offsets = tl.arange(0, SPLITS)[:, None, None, None] * BLOCKS + tl.arange(0, BLOCKS)

    COLUMNS: tl.constexpr = 16 * BLOCKS if INPUTS == 1 else INPUTS
    lane = tl.arange(0, 16 * BLOCKS)
    lane = lane // 4 % BLOCKS * 32 + lane // (4 * BLOCKS) * 4 + lane % 4 if BLOCKS > 1 else lane
    lane = lane[None, :] if INPUTS == 1 else lane[:, None]
    x_at = x + which * x_stride + lane
    if INPUTS == 1:  # each row loads x for itself, or the weights would have to change threads
        x_at = tl.broadcast_to(x_at, (ROWS, COLUMNS))
    if SPLITS == 1:
        split, sums = 0, tl.zeros((ROWS, COLUMNS), tl.float32)
    else:
        split = tl.arange(0, SPLITS)[:, None, None]
        sums = tl.zeros((SPLITS, ROWS, COLUMNS), tl.float32)
    for first_block in range(0, blocks, SPLITS * BLOCKS):
        block = first_block + block_offsets
        units, header, codes = _locate(tl.minimum(block, blocks - 1) if RAGGED else block, F)
        own = first_block + split * BLOCKS
        if factors is not None:
            at, counts = factors + 2 * (which * blocks + own), (which < end) & (own < blocks)
        for half in tl.static_range(2):
            present = which < end
            if RAGGED:
                present &= own * 32 + half * 16 + lane < width
            values = operand(tl.load(x_at + own * 32 + half * 16, present, other=0), DTYPE)
            levels = _levels(words + codes + lines[0], quads, half, F, LEVELS)
            scale, second = _numbers(words + units, words + header, lines, half, F)
            if F.has_zero_points:  # which is exact
                levels -= operand(second - F.middle, LEVELS)
            offset = second + F.middle * scale
            if INPUTS == 1:
                terms, values = widen(levels) * scale, widen(values)
                if F.has_offsets:
                    terms += offset
                sums += _in_rows(terms) * (values if factors is None else values * load(at, counts))
            elif factors is not None:
                sums += tl.dot(_in_rows(levels), values) * load(at, counts) * _in_rows(scale)
                if F.has_offsets and F.in_header == 2:
                    total = tl.sum(widen(values), len(values.shape) - 2, keep_dims=True)
                    sums += _in_rows(offset) * (total * load(at, counts))
                elif F.has_offsets and half == 0:
                    sums += _in_rows(offset) * load(at + 1, counts)
            else:
                levels *= operand(scale, DTYPE)
                if F.has_offsets:
                    levels += operand(offset, DTYPE)
                sums = tl.dot(_in_rows(operand(levels, DTYPE)), values, sums)

    if INPUTS == 1:
        sums = tl.sum(sums, -1, keep_dims=True)
    sums = sums if SPLITS == 1 else tl.sum(sums, 0)
    y, of_y = y + which * y_stride + column, first_row + tl.arange(0, ROWS)[:, None]
    store_results(y, sums, biases, places, first, of_y, rows, which < end)


@triton.jit(do_not_specialize=["first", "count"])
def read_rows(
    weight,
    indices,
    first,
    y,
    in_range,
    count,
    rows,
    width,
    group_size,
    blocks,
    tile_bytes,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Some blocks of some rows, each group of which has `group_size` columns of y.

    Without `indices`, the rows are those from `first` on. An index that is out of range clears
    `in_range`, and another row is read in its place.
    """
    runs = (blocks + BLOCKS - 1) // BLOCKS
    start, row = program() // runs * ROWS, tl.arange(0, ROWS)[None, :, None, None]
    if indices is None:  # `first` is a multiple of 16, so a tile's lines are read together
        tile, line = tl.minimum((first + start) // 16 + row // 16, (rows - 1) // 16), row % 16
    else:
        index = tl.load(indices + start + row, start + row < count, other=0).to(tl.int64)
        found = (index >= 0) & (index < rows)
        tl.atomic_xchg(in_range, 0, tl.min(found.to(tl.int32)) == 0, sem="relaxed")
        index = tl.where(found, index, 0)
        tile, line = index // 16, (index % 16).to(tl.int32)
    words = (weight + tile * tile_bytes).to(tl.pointer_type(tl.int32))
    block = tl.program_id(0) % runs * BLOCKS + tl.arange(0, BLOCKS)[:, None, None]
    units, header, codes = _locate(tl.minimum(block, blocks - 1)[:, :, :, None], F)
    group = block // F.per_group if F.per_group else block * 0
    each, quad = start + tl.arange(0, ROWS)[:, None], tl.arange(0, 4)[None, None, :, None]
    for half in tl.static_range(2):
        levels = widen(_levels(words + codes + line, (quad, quad), half, F, tl.float16))
        scale, second = _numbers(words + units, words + header, (line, line), half, F)
        if F.has_offsets or F.has_zero_points:
            values = (levels + F.middle) * scale + (second if F.has_offsets else -second * scale)
        else:
            values = levels * scale
        within = (block - group * F.per_group) * 32 + half * 16 + tl.arange(0, 16)[None, :]
        column = group * group_size + within
        mask = (each < count) & (within < group_size) & (column < width)
        store(y + each * width + column, _in_rows(values), mask)
