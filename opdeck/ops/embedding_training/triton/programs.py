"""The programs that pool bags and update rows."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, program, store


@triton.jit
def pool(
    like, descriptors, tables, rows, places, factors, offsets, is_bad, result, BLOCK: tl.constexpr
):
    """One program for each bag. `like` gives the tables' dtype, and `descriptors` their memory."""
    if offsets is None:
        start, end = program(), program() + 1
    else:
        start, end = tl.load(offsets + program()), tl.load(offsets + program() + 1)
    if (tl.load(is_bad) == 0) & (start < end):
        own = descriptors + 4 * tl.load(tables + start)
        width, values, columns = tl.load(own), tl.load(own + 1).to(like.dtype), tl.arange(0, BLOCK)
        total, mask = tl.zeros((BLOCK,), tl.float32), columns < width
        for i in range(start, end):
            total += load(values + tl.load(rows + i) * width + columns, mask) * tl.load(factors + i)
        tl.store(result + tl.load(places + start) + columns, total, mask)


@triton.jit
def _rounded(values, chances, dtype: tl.constexpr):
    CUT: tl.constexpr = 13 if dtype == tl.float16 else 16
    size = tl.abs(values)
    lift = tl.where((size < 6.103515625e-05) & (CUT == 13), 6.103515625e-05, 0.0)  # for subnormals
    bits = (size + lift).to(tl.uint32, bitcast=True) + (chances.to(tl.uint32) >> (32 - CUT))
    size = (bits >> CUT << CUT).to(tl.float32, bitcast=True) - lift
    return tl.where(values == values, tl.where(values < 0, -size, size), values)


@triton.jit
def update(
    like, descriptors, tables, rows, places, factors, order, runs, is_bad, grad, steps, lr, numbers,
    RULE: tl.constexpr, ADVANCE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each sorted index. Only the first of each run of equal rows updates it."""
    start, end = tl.load(runs + 2 * program()), tl.load(runs + 2 * program() + 1)
    if (tl.load(is_bad) == 0) & (start == program()):
        table, row = (
            tl.load(tables + tl.load(order + start)),
            tl.load(rows + tl.load(order + start)),
        )
        own, columns = descriptors + 4 * table, tl.arange(0, BLOCK)
        width, step = tl.load(own), tl.load(steps)
        total, mask, at = tl.zeros((BLOCK,), tl.float32), columns < width, row * width + columns
        for i in range(start, end):
            use = tl.load(order + i)
            total += load(grad + tl.load(places + use) + columns, mask) * tl.load(factors + use)
        values = tl.load(own + 1).to(like.dtype) + at
        first = tl.load(own + 2).to(tl.pointer_type(tl.float32))
        second = tl.load(own + 3).to(tl.pointer_type(tl.float32))
        value = load(values, mask)
        if ADVANCE is None:
            eps, decay = numbers
            if decay != 0:
                total += decay * value
            if RULE == 2:
                squares = tl.load(first + row) + tl.sum(total * total) / width
                tl.debug_barrier()  # every thread must have read it
                tl.store(first + row, squares)
                total /= tl.sqrt_rn(squares) + eps
            value -= lr * total
        else:
            a = load(first + at, mask)
            b = load(second + at, mask) if RULE == 3 else a
            value, a, b, _ = ADVANCE(value, total, a, b, b, lr, step.to(tl.float32), numbers, 2)
            store(first + at, a, mask)
            if RULE == 3:
                store(second + at, b, mask)
        if like.dtype.element_ty != tl.float32:
            chances = tl.randint(step + (table << 32), at.to(tl.int32))
            value = _rounded(value, chances, like.dtype.element_ty)
        store(values, value, mask)
