"""Adam's programs. Each takes BLOCK values of one parameter, whose step is already counted.

`arrays` points to the parameter, its gradient, its two moments, and then to the greatest second
moment and the compensation if AMSGRAD and COMPENSATED say that there are such. `scalars` points to
lr_scale, grad_scale and found_inf, each of which may be None.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._triton import load, narrow, program, store, widen

MOST = tl.constexpr(256)  # parameters in one launch


@triton.jit
def _one_minus_exp(t):
    """Near zero, where the subtraction would cancel, by its series."""
    series = 1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * (1 / 720)))))
    return tl.where(t > -0.25, -t * series, 1 - tl.exp(t))


@triton.jit
def _update(arrays, at, mask, step, scalars, factors, FLAGS: tl.constexpr):
    AMSGRAD: tl.constexpr = FLAGS[0]
    COMPENSATED: tl.constexpr = FLAGS[1]
    UNSCALE: tl.constexpr = FLAGS[2]
    lr_scale, grad_scale, _ = scalars
    rate, sign, coupled, decoupled, beta1, gain1, beta2, gain2, log1, log2, eps = factors
    # Every load comes before the first store, so that they are all in flight together.
    value = load(arrays[0] + at, mask)
    grad = load(arrays[1] + at, mask)
    first = load(arrays[2] + at, mask)
    second = load(arrays[3] + at, mask)
    if AMSGRAD:
        highest = load(arrays[4] + at, mask)
    if COMPENSATED:
        value += load(arrays[5] + at, mask)
    if lr_scale is not None:
        rate *= tl.load(lr_scale)
    if grad_scale is not None:
        grad *= tl.div_rn(tl.full((), 1, tl.float32), tl.load(grad_scale))
        if UNSCALE:
            store(arrays[1] + at, grad, mask)

    grad *= sign
    if coupled != 0:
        grad += coupled * value
    # Interpolating from the nearer end is exact when beta1 is 0 or 1.
    first = tl.where(gain1 < 0.5, first + (grad - first) * gain1, grad - (grad - first) * beta1)
    second = second * beta2 + gain2 * grad * grad
    store(arrays[2] + at, first, mask)
    store(arrays[3] + at, second, mask)
    if AMSGRAD:
        second = tl.maximum(highest, second, propagate_nan=tl.PropagateNan.ALL)
        store(arrays[4] + at, second, mask)

    deviation = tl.sqrt_rn(second) * tl.rsqrt(_one_minus_exp(step * log2)) + eps
    value = value * (1 - rate * decoupled) - rate / _one_minus_exp(step * log1) * (
        first / deviation
    )
    store(arrays[0] + at, value, mask)
    if COMPENSATED:
        lost = value - widen(narrow(value, arrays[0].dtype.element_ty))
        store(arrays[5] + at, tl.where(tl.abs(lost) < float("inf"), lost, 0.0), mask)


@triton.jit
def _update_block(
    arrays, step, size, block, scalars, factors, FLAGS: tl.constexpr, BLOCK: tl.constexpr
):
    _, _, found_inf = scalars
    count = tl.load(step)
    if found_inf is None or tl.load(found_inf) == 0:
        # A mask that may end anywhere forbids wide accesses, so only the last block has one.
        # That block goes in parts, since an address for each value would fill the registers.
        if (block + 1) * BLOCK <= size:
            at = block * BLOCK + tl.arange(0, BLOCK)
            whole = tl.full((BLOCK,), 1, tl.int1)
            _update(arrays, at, whole, count, scalars, factors, FLAGS)
        else:
            for start in range(block * BLOCK, size, BLOCK // 8):
                part = start + tl.arange(0, BLOCK // 8).to(tl.int64)
                _update(arrays, part, part < size, count, scalars, factors, FLAGS)


@triton.jit
def one_tensor(arrays, step, size, scalars, factors, FLAGS: tl.constexpr, BLOCK: tl.constexpr):
    _update_block(arrays, step, size, program(), scalars, factors, FLAGS, BLOCK)


@triton.jit
def _aligned(address, like):
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit(do_not_specialize=["count"])
def many_tensors(like, table, count, scalars, factors, FLAGS: tl.constexpr, BLOCK: tl.constexpr):
    """`table` has a column for each of `count` parameters, whose arrays have the types of `like`.

    Its rows: the first program, the size, the step's address and the six arrays' addresses.
    """
    each = tl.arange(0, MOST)
    begun = (each < count) & (tl.load(table + each, each < count, other=0) <= program())
    column = table + (tl.sum(begun.to(tl.int32)) - 1)
    block = program() - tl.load(column)
    size = tl.load(column + count)
    step = tl.load(column + 2 * count).to(tl.pointer_type(tl.float32))
    arrays = (
        _aligned(column + 3 * count, like[0]),
        _aligned(column + 4 * count, like[1]),
        _aligned(column + 5 * count, like[2]),
        _aligned(column + 6 * count, like[3]),
        _aligned(column + 7 * count, like[4]),
        _aligned(column + 8 * count, like[5]),
    )
    _update_block(arrays, step, size, block, scalars, factors, FLAGS, BLOCK)


@triton.jit(do_not_specialize=["count"])
def count_steps(table, count, found_inf):
    """Adds one to each step of `many_tensors`' table, before that runs."""
    each = tl.arange(0, MOST)
    steps = tl.load(table + 2 * count + each, each < count, other=0).to(tl.pointer_type(tl.float32))
    if found_inf is None or tl.load(found_inf) == 0:
        tl.store(steps, tl.load(steps, each < count, other=0.0) + 1, each < count)
