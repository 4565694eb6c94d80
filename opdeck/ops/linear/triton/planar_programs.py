"""The linear op's programs for a weight in planes, which planes.py describes.

The weight is the first operand of each dot, which tensor cores take from registers. So its words
go from memory to the product by a mask and a subtraction, and no value changes threads.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import INTERPRETED, load, operand, program, store, widen

from .layer_programs import inputs_of, layer_of, place_of, store_results


@triton.constexpr_function
def _ptx(shift, mask, base):
    """`a >> shift & mask | base` for both halves of a register. 0xEA is the table of a & b | c."""
    return f"shr.u32 $0, $1, {shift}; lop3.b32 $0, $0, {mask * 0x10001}, {base * 0x10001}, 0xEA;"


@triton.jit
def _spliced(words, SHIFT: tl.constexpr, MASK: tl.constexpr, DTYPE: tl.constexpr):
    """1024 in fp16 or 128 in bf16, plus a field of each word: their last bits count for one."""
    BASE: tl.constexpr = 0x6400 if tl.float16 == DTYPE else 0x4300
    if not INTERPRETED and tl.target_info.is_cuda():  # its compiler takes the halves one at a time
        bits = tl.inline_asm_elementwise(
            _ptx(SHIFT, MASK, BASE), "=r,r", [words], tl.int16, True, 2
        )
    else:
        bits = words >> SHIFT & MASK | BASE
    values = bits.to(DTYPE, bitcast=True)
    if INTERPRETED:
        values = widen(values)
    return values


@triton.jit
def _codes(words, PLANE: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    if BITS == 4:
        return _spliced(words, PLANE * 4, 15, DTYPE) - (1024 if tl.float16 == DTYPE else 128)
    else:  # the top bit counts against the others
        return _spliced(words, PLANE * 8, 127, DTYPE) - _spliced(words, PLANE * 8, 128, DTYPE)


@triton.jit
def _scale_and_offset(grid, at, mask, BITS: tl.constexpr):
    if BITS == 8:
        return load(grid + at, mask), 0.0
    elif grid.dtype.element_ty == tl.bfloat16:
        pair = tl.load(grid.to(tl.pointer_type(tl.int32)) + at, mask, other=0)
        scale = (pair << 16).to(tl.float32, bitcast=True)
        return scale, (pair & -0x10000).to(tl.float32, bitcast=True)
    else:
        return load(grid + 2 * at, mask), load(grid + 2 * at + 1, mask)


@triton.jit(do_not_specialize=["inputs", "input_tiles"])
def multiply(
    x,
    x_stride,
    factors,
    weights,
    grids,
    biases,
    places,
    y,
    y_stride,
    inputs,
    input_tiles,
    width,
    runs,
    groups,
    routes,
    expert_tiles,
    PER_GROUP: tl.constexpr,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """ROWS of one layer's rows times INPUTS of x's, with the runs dealt to SPLITS warps.

    - With `factors`, x is int8 codes as `round_input` gives them.
    - A group has PER_GROUP blocks, or 0 if it is the whole row.
    - RAGGED: the last iteration of the loop reaches past `width`.
    - With one input there is no dot: each of a block's 32 columns keeps a sum of its own.
    """
    PLANES: tl.constexpr = 16 // BITS
    DTYPE: tl.constexpr = x.dtype.element_ty if factors is None else tl.float16
    tile, part = program() // input_tiles, program() % input_tiles  # neighbours share a weight
    weight, grid = layer_of(tile, weights, places), layer_of(tile, grids, places)
    first, column, rows = place_of(tile, places)
    expert, start, end = inputs_of(part, inputs, routes, INPUTS)
    if start >= end:
        return
    row = (tile - first) * ROWS + tl.arange(0, ROWS)[:, None]
    stored = tl.minimum(row // 16, (rows - 1) // 16) + expert * expert_tiles
    which = start + tl.arange(0, INPUTS)[None, :]

    lane = tl.arange(0, 32)
    words_at = weight + (stored * runs * 16 + row % 16) * 32 + lane[None, :]
    grid_at = stored * groups * 16 + row % 16
    COLUMNS: tl.constexpr = 32 if INPUTS == 1 else INPUTS
    x_lane = lane[None, :] if INPUTS == 1 else lane[:, None]
    x_at = x + which * x_stride + x_lane
    if INPUTS == 1:  # each row loads x for itself, or the weights would have to change threads
        x_at = tl.broadcast_to(x_at, (ROWS, 32))
    if SPLITS == 1:
        split, sums = 0, tl.zeros((ROWS, COLUMNS), tl.float32)
    else:
        split = tl.arange(0, SPLITS)[:, None, None]
        sums = tl.zeros((SPLITS, ROWS, COLUMNS), tl.float32)
    for first_run in range(0, runs, SPLITS):
        run = first_run + split
        words = tl.load(words_at + (tl.minimum(run, runs - 1) if RAGGED else run) * 512)
        for plane in tl.static_range(PLANES):
            block = run * PLANES + plane
            present = which < end
            if RAGGED:
                present &= block * 32 + x_lane < width
            values = operand(tl.load(x_at + block * 32, present, other=0), DTYPE)
            codes = _codes(words, plane, BITS, tl.float16 if INPUTS == 1 else DTYPE)
            if PER_GROUP or BITS == 4:
                group = block // PER_GROUP if PER_GROUP else 0
                if RAGGED:
                    group = tl.minimum(group, groups - 1)
                if INPUTS == 1:  # with a last dimension, a thread would load it for each column
                    own = tl.max(grid_at + group * 16, -1)
                    scale, offset = _scale_and_offset(grid, own, own >= 0, BITS)
                    scale = tl.expand_dims(scale, -1)
                    if BITS == 4:
                        offset = tl.expand_dims(offset, -1)
                else:
                    scale, offset = _scale_and_offset(grid, grid_at + group * 16, row >= 0, BITS)
            if factors is not None:
                at = factors + 2 * (which * (x_stride // 32) + block)
                counts = (which < end) & (block * 32 < width)
            if INPUTS == 1:
                terms = widen(codes)
                if PER_GROUP or BITS == 4:
                    terms = terms * scale + offset
                sums += terms * (widen(values) if factors is None else values * load(at, counts))
            elif factors is not None:
                dots = tl.dot(codes, values) * load(at, counts)
                sums += dots * scale if PER_GROUP or BITS == 4 else dots
                if BITS == 4:
                    sums += offset * load(at + 1, counts)
            else:
                if BITS == 4:
                    codes = codes * operand(scale, DTYPE) + operand(offset, DTYPE)
                elif PER_GROUP:
                    codes *= operand(scale, DTYPE)
                sums = tl.dot(operand(codes, DTYPE), values, sums)

    if INPUTS == 1:
        sums = tl.sum(sums, -1, keep_dims=True)
    total = sums if SPLITS == 1 else tl.sum(sums, 0)
    if BITS == 8 and not PER_GROUP:
        total *= load(grid + grid_at, row >= 0)
    y += which * y_stride + column
    store_results(y, total, biases, places, first, row, rows, which < end)


@triton.jit(do_not_specialize=["first", "count"])
def read_runs(
    weight,
    grid,
    indices,
    first,
    y,
    in_range,
    count,
    rows,
    width,
    runs,
    groups,
    PER_GROUP: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One run of some rows. An index that is out of range reads nothing, and clears `in_range`.

    Without `indices`, the rows are those from `first` on.
    """
    each = program() // runs * ROWS + tl.arange(0, ROWS)[:, None]
    run, lane = program() % runs, tl.arange(0, 32)[None, :]
    if indices is None:
        row, found = first + each, each < count
    else:
        row = tl.load(indices + each, each < count, other=0).to(tl.int64)
        found = (row >= 0) & (row < rows)
        tl.atomic_xchg(in_range, 0, tl.min(found.to(tl.int32)) == 0, sem="relaxed")
    at = ((row // 16 * runs + run) * 16 + row % 16) * 32 + lane
    words = tl.load(weight + at, found, other=0)
    for plane in tl.static_range(16 // BITS):
        block = run * (16 // BITS) + plane
        group = tl.minimum(block // PER_GROUP, groups - 1) if PER_GROUP else 0
        at = (row // 16 * groups + group) * 16 + row % 16
        scale, offset = _scale_and_offset(grid, at, found, BITS)
        values = _codes(words, plane, BITS, tl.float16).to(tl.float32) * scale + offset
        column = block * 32 + lane
        store(y + each * width + column, values, (each < count) & (column < width))
