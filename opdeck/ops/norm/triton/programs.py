"""The norms' programs. One takes ROWS rows at a time, and BLOCK of their columns.

`inputs` is (x, its rows' stride, residual, its stride, weight, bias), and `outputs` is (y, total,
mean, rstd). A pointer that is None is an absent input or an unwanted output.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, narrow, program, store, widen


@triton.jit
def _total(inputs, row, column, mask):
    """What is normalised. A sum is rounded to its dtype first, as it is without fusion."""
    x, x_stride, residual, residual_stride, _, _ = inputs
    values = load(x + row * x_stride + column, mask)
    if residual is not None:
        values += load(residual + row * residual_stride + column, mask)
        values = widen(narrow(values, x.dtype.element_ty))
    return values


@triton.jit
def _affine(values, weight, bias, column, width):
    if weight is not None:
        values *= load(weight + column, column < width)
    if bias is not None:
        values += load(bias + column, column < width)
    return values


@triton.jit
def _row_means(values, width):
    return tl.sum(values, 1, keep_dims=True) / width


@triton.jit(do_not_specialize=["rows"])
def forward(
    inputs, outputs, rows, width, eps, RMS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """For rows that fit in registers, which are read once."""
    _, _, _, _, weight, bias = inputs
    y, total, mean, rstd = outputs
    row = program() * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < width)
    values = _total(inputs, row, column, mask)
    if total is not None:
        store(total + row * width + column, values, mask)
    centre = tl.zeros((ROWS, 1), tl.float32)
    # The second round removes what rounding the mean left behind.
    for _ in tl.static_range(0 if RMS else 2):
        shift = _row_means(values, width)
        values = tl.where(mask, values - shift, 0.0)
        centre += shift
    scale = tl.rsqrt(_row_means(values * values, width) + eps)
    store(y + row * width + column, _affine(values * scale, weight, bias, column, width), mask)
    if mean is not None:
        tl.store(mean + row, centre, row < rows)
        tl.store(rstd + row, scale, row < rows)


@triton.jit
def forward_wide(inputs, outputs, width, eps, RMS: tl.constexpr, BLOCK: tl.constexpr):
    """For one row of any width: a pass for its mean, one for its variance and one to write it."""
    _, _, _, _, weight, bias = inputs
    y, total, mean, rstd = outputs
    row = program()
    end = tl.cast(width, tl.int64)
    lane = tl.arange(0, BLOCK).to(tl.int64)
    shift = 0.0
    if not RMS:
        sums = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, end, BLOCK):
            column = start + lane
            sums += _total(inputs, row, column, column < width)
        shift = tl.sum(sums) / width

    sums = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, end, BLOCK):
        column = start + lane
        values = _total(inputs, row, column, column < width)
        values = tl.where(column < width, values - shift, 0.0)
        sums += values
        squares += values * values
    rest = 0.0 if RMS else tl.sum(sums) / width
    variance = tl.sum(squares) / width - rest * rest
    scale = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)

    for start in range(0, end, BLOCK):
        column = start + lane
        values = _total(inputs, row, column, column < width)
        if total is not None:
            store(total + row * width + column, values, column < width)
        values = _affine((values - shift - rest) * scale, weight, bias, column, width)
        store(y + row * width + column, values, column < width)
    if mean is not None:
        tl.store(mean + row, shift + rest)
        tl.store(rstd + row, scale)


@triton.jit
def _gated(inputs, row, column, mask, SIGMOID: tl.constexpr):
    """Some values, and the same times their gates' activation."""
    x, x_stride, gate, gate_stride = inputs
    values = load(x + row * x_stride + column, mask)
    gates = load(gate + row * gate_stride + column, mask)
    return values, values * ((1.0 if SIGMOID else gates) / (1 + tl.exp(-gates)))


@triton.jit(do_not_specialize=["items"])
def gated(
    inputs,
    weight,
    y,
    items,
    groups,
    size,
    eps,
    GATE_FIRST: tl.constexpr,
    SIGMOID: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Takes ROWS of all the rows' groups: a pass for their means, and one to write them.

    Here `inputs` is (x, its rows' stride, gate, its stride).
    """
    item = program() * ROWS + tl.arange(0, ROWS)[:, None]
    row, first = item // groups, item % groups * size
    lane = tl.arange(0, BLOCK)[None, :]
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, tl.cast(size, tl.int64), BLOCK):
        mask = (item < items) & (start + lane < size)
        plain, product = _gated(inputs, row, first + start + lane, mask, SIGMOID)
        squares += product * product if GATE_FIRST else plain * plain
    scale = tl.rsqrt(_row_means(squares, size) + eps)
    for start in range(0, tl.cast(size, tl.int64), BLOCK):
        mask = (item < items) & (start + lane < size)
        values = _gated(inputs, row, first + start + lane, mask, SIGMOID)[1] * scale
        if weight is not None:
            values *= load(weight + first + start + lane, mask)
        store(y + item * size + start + lane, values, mask)


@triton.jit
def backward_means(saved, means, width, BLOCK: tl.constexpr):
    """The two means over a row that its input gradient needs, where `backward` sees only a part."""
    grad, grad_stride, x, x_stride, mean, rstd, weight = saved
    row = program()
    centre = tl.load(mean + row)
    scale = tl.load(rstd + row)
    sums = tl.zeros((BLOCK,), tl.float32)
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tl.cast(width, tl.int64), BLOCK):
        column = start + tl.arange(0, BLOCK).to(tl.int64)
        scaled = load(grad + row * grad_stride + column, column < width)
        scaled = _affine(scaled, weight, None, column, width)
        sums += scaled
        products += scaled * ((load(x + row * x_stride + column, column < width) - centre) * scale)
    tl.store(means + 2 * row, tl.sum(sums) / width)
    tl.store(means + 2 * row + 1, tl.sum(products) / width)


@triton.jit(do_not_specialize=["rows", "parts"])
def backward(
    saved,
    grad_sum,
    grad_sum_stride,
    means,
    grad_x,
    weight_parts,
    bias_parts,
    rows,
    width,
    parts,
    RMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Takes every `parts`-th tile of its columns, and sums the parameters' gradients in registers.

    Each program writes sums of its own, so there are no atomics and every run gives the same bits.
    """
    grad, grad_stride, x, x_stride, mean, rstd, weight = saved
    part = program() % parts
    column = program() // parts * BLOCK + tl.arange(0, BLOCK)[None, :]
    weight_sums = tl.zeros((ROWS, BLOCK), tl.float32)
    bias_sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(part * ROWS, rows, parts * ROWS):
        each = first + tl.arange(0, ROWS).to(tl.int64)
        row = each[:, None]
        mask = (row < rows) & (column < width)
        grads = load(grad + row * grad_stride + column, mask)
        shift = load(mean + each, each < rows)[:, None]
        scale = load(rstd + each, each < rows)[:, None]
        normed = (load(x + row * x_stride + column, mask) - shift) * scale
        weight_sums += grads * normed
        bias_sums += grads
        if grad_x is not None:
            scaled = _affine(grads, weight, None, column, width)
            if means is None:
                centre = _row_means(scaled, width)
                slope = _row_means(scaled * normed, width)
            else:
                centre = load(means + 2 * each, each < rows)[:, None]
                slope = load(means + 2 * each + 1, each < rows)[:, None]
            if not RMS:
                scaled -= centre
            result = (scaled - normed * slope) * scale
            if grad_sum is not None:
                result += load(grad_sum + row * grad_sum_stride + column, mask)
            store(grad_x + row * width + column, result, mask)
    at = part * width + column
    if weight_parts is not None:
        tl.store(weight_parts + at, tl.sum(weight_sums, 0, keep_dims=True), column < width)
    if bias_parts is not None:
        tl.store(bias_parts + at, tl.sum(bias_sums, 0, keep_dims=True), column < width)
