"""The optimizers' programs. Each takes BLOCK values of a parameter whose step is already counted.

`arrays` points to the parameter, its gradient, three moments, the compensation and the offsets.
FLAGS says which of them are there. `scalars` points to lr_scale, grad_scale, found_inf and the
squared norms, each of which may be None. `factors` are the rate, the gradient's sign, the bounds of
the trust ratio, and then a tuple of the rule's own.

ADVANCE(value, grad, a, b, c, rate, step, own factors, MOMENTS) gives the new value and moments, and
DIRECTION(value, a, b, step, own factors) is None or as rule.py says.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.optimizers import blocks
from opdeck.ops._common.triton import load, narrow, program, store, widen

from .blocks import decode, encode, next_step

MOST = tl.constexpr(256)  # parameters in one launch
_BLOCK = tl.constexpr(blocks.BLOCK)


@triton.jit
def one_minus_exp(t):
    """Near zero, where the subtraction would cancel, by its series."""
    series = 1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * (1 / 720)))))
    return tl.where(t > -0.25, -t * series, 1 - tl.exp(t))


@triton.jit
def _load_moment(arrays, rows, at, mask, N: tl.constexpr, FLAGS: tl.constexpr):
    SIGNED: tl.constexpr = FLAGS[4]
    if FLAGS[0] <= N:
        return tl.zeros(at.shape, tl.float32)
    elif FLAGS[3] == 0:
        return load(arrays[2 + N] + at, mask)
    else:
        code = tl.load(arrays[2 + N] + at, mask, other=0).to(tl.int32)
        offset = tl.load(arrays[6] + tl.ravel(rows) * FLAGS[3] + N).to(tl.int32)[:, None]
        return decode(code, offset, (SIGNED >> N) & 1)


@triton.jit
def _store_moment(arrays, rows, at, mask, values, next, step, N: tl.constexpr, FLAGS: tl.constexpr):
    SIGNED: tl.constexpr = (FLAGS[4] >> N) & 1
    DIVIDED: tl.constexpr = FLAGS[0] > N + 1 and (FLAGS[4] >> N) & 3 == 1  # by `next`: see rule.py
    if FLAGS[0] > N:
        if FLAGS[3] == 0:
            store(arrays[2 + N] + at, values, mask)
        else:
            code, offset = encode(values, next, mask, step, SIGNED, DIVIDED)
            tl.store(arrays[2 + N] + at, code, mask)
            tl.store(arrays[6] + rows * FLAGS[3] + N, offset)


@triton.jit
def _update(
    arrays, rows, mask, step, scalars, factors, squares,
    ADVANCE: tl.constexpr, DIRECTION: tl.constexpr, FLAGS: tl.constexpr,
):  # fmt: skip
    """FLAGS: the moments in use, compensated, unscale, the offsets' columns or 0, the signed
    moments' bits, the second pass. It gives the sums of squares of a first pass."""
    lr_scale, grad_scale, _, _ = scalars
    rate, sign, least, most, own = factors
    at = rows * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    # Every load comes before the first store, so that they are all in flight together.
    value = load(arrays[0] + at, mask)
    a = _load_moment(arrays, rows, at, mask, 0, FLAGS)
    b = _load_moment(arrays, rows, at, mask, 1, FLAGS)
    c = _load_moment(arrays, rows, at, mask, 2, FLAGS)
    if FLAGS[1]:
        value += load(arrays[5] + at, mask)
    if lr_scale is not None:
        rate *= tl.load(lr_scale)
    if FLAGS[5]:
        norm, moved = tl.sqrt_rn(tl.load(squares)), tl.sqrt_rn(tl.load(squares + 1))
        ratio = tl.clamp(norm / moved, least, most, propagate_nan=tl.PropagateNan.ALL)
        ratio = tl.where((norm == 0) | (moved == 0), 1.0, ratio)
        value -= rate * ratio * DIRECTION(value, a, b, step, own)
    else:
        grad = load(arrays[1] + at, mask)
        if grad_scale is not None:
            grad *= tl.div_rn(tl.full((), 1, tl.float32), tl.load(grad_scale))
            if FLAGS[2]:
                store(arrays[1] + at, grad, mask)
        value, a, b, c = ADVANCE(value, grad * sign, a, b, c, rate, step, own, FLAGS[0])
        if FLAGS[3] != 0:  # every thread must have read a block's offset before one writes it
            tl.debug_barrier()
        _store_moment(arrays, rows, at, mask, a, b, step, 0, FLAGS)
        _store_moment(arrays, rows, at, mask, b, c, step, 1, FLAGS)
        _store_moment(arrays, rows, at, mask, c, c, step, 2, FLAGS)
    if DIRECTION is not None and not FLAGS[5]:
        direction = tl.where(mask, DIRECTION(value, a, b, step, own), 0.0)
        return tl.sum(value * value), tl.sum(direction * direction)
    else:
        store(arrays[0] + at, value, mask)
        if FLAGS[1]:
            lost = value - widen(narrow(value, arrays[0].dtype.element_ty))
            store(arrays[5] + at, tl.where(tl.abs(lost) < float("inf"), lost, 0.0), mask)
        return tl.zeros((), tl.float32), tl.zeros((), tl.float32)


@triton.jit
def _update_block(
    arrays, step, size, block, index, partials, scalars, factors,
    ADVANCE: tl.constexpr, DIRECTION: tl.constexpr, FLAGS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _, _, found_inf, squares = scalars
    ROWS: tl.constexpr = BLOCK // _BLOCK
    count = tl.load(step)
    if squares is not None:
        squares += 2 * index
    if found_inf is None or tl.load(found_inf) == 0:
        # A mask that may end anywhere forbids wide accesses, so only the last block has one.
        # That block goes in parts, since an address for each value would fill the registers.
        if (block + 1) * BLOCK <= size:
            rows = block * ROWS + tl.arange(0, ROWS)[:, None]
            whole = tl.full((ROWS, _BLOCK), 1, tl.int1)
            own, moved = _update(
                arrays, rows, whole, count, scalars, factors, squares, ADVANCE, DIRECTION, FLAGS
            )
        else:
            own, moved = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
            for start in range(block * BLOCK, size, _BLOCK):
                row = start // _BLOCK + tl.zeros((1, 1), tl.int64)
                mask = row * _BLOCK + tl.arange(0, _BLOCK)[None, :] < size
                more = _update(
                    arrays, row, mask, count, scalars, factors, squares, ADVANCE, DIRECTION, FLAGS
                )
                own, moved = own + more[0], moved + more[1]
        if partials is not None:
            tl.store(partials + 2 * program(), own)
            tl.store(partials + 2 * program() + 1, moved)


@triton.jit(do_not_specialize=["index"])
def one_tensor(
    arrays, step, size, index, partials, scalars, factors,
    ADVANCE: tl.constexpr, DIRECTION: tl.constexpr, FLAGS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _update_block(
        arrays, step, size, program(), index, partials, scalars, factors,
        ADVANCE, DIRECTION, FLAGS, BLOCK,
    )  # fmt: skip


@triton.jit
def _aligned(address, like):
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit(do_not_specialize=["count"])
def many_tensors(
    like, table, count, partials, scalars, factors,
    ADVANCE: tl.constexpr, DIRECTION: tl.constexpr, FLAGS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`table` has a column for each of `count` parameters, whose arrays have the types of `like`.

    Its rows: the first program, the size, the place in the call, the step's address and the seven
    arrays' addresses.
    """
    each = tl.arange(0, MOST)
    begun = (each < count) & (tl.load(table + each, each < count, other=0) <= program())
    column = table + (tl.sum(begun.to(tl.int32)) - 1)
    block = program() - tl.load(column)
    size, index = tl.load(column + count), tl.load(column + 2 * count)
    step = tl.load(column + 3 * count).to(tl.pointer_type(tl.float32))
    arrays = (
        _aligned(column + 4 * count, like[0]),
        _aligned(column + 5 * count, like[1]),
        _aligned(column + 6 * count, like[2]),
        _aligned(column + 7 * count, like[3]),
        _aligned(column + 8 * count, like[4]),
        _aligned(column + 9 * count, like[5]),
        tl.load(column + 10 * count).to(like[6].dtype),
    )
    _update_block(
        arrays, step, size, block, index, partials, scalars, factors,
        ADVANCE, DIRECTION, FLAGS, BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def count_steps(table, count, found_inf, CODED: tl.constexpr):
    """Adds one to each step of `many_tensors`' table, before that runs."""
    each = tl.arange(0, MOST)
    steps = tl.load(table + 3 * count + each, each < count, other=0).to(tl.pointer_type(tl.float32))
    if found_inf is None or tl.load(found_inf) == 0:
        taken = tl.load(steps, each < count, other=0.0)
        tl.store(steps, next_step(taken) if CODED else taken + 1, each < count)


@triton.jit
def count_coded_step(step, found_inf):
    """The same for `one_tensor` with 8-bit moments."""
    if found_inf is None or tl.load(found_inf) == 0:
        tl.store(step, next_step(tl.load(step)))


@triton.jit(do_not_specialize=["count", "size", "index"])
def add_squares(partials, squares, found_inf, table, count, size, index, BLOCK: tl.constexpr):
    """A program for each parameter of the table, or for one. Atomic sums would differ by rank."""
    if table is not None:
        partials += 2 * tl.load(table + program())
        size, index = tl.load(table + count + program()), tl.load(table + 2 * count + program())
    if found_inf is None or tl.load(found_inf) == 0:
        total, pairs = tl.zeros((MOST, 2), tl.float32), tl.cdiv(size, BLOCK)
        for start in range(0, pairs, MOST):
            each = start + tl.arange(0, MOST)[:, None]
            total += tl.load(
                partials + 2 * each + tl.arange(0, 2)[None, :], each < pairs, other=0.0
            )
        tl.store(squares + 2 * index + tl.arange(0, 2), tl.sum(total, 0))
