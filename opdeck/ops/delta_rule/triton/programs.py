"""The gated delta rule's program. A tensor comes as a pair of its pointer and its strides."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, program, store


@triton.jit
def _of_head(tensor, sequence, token, head):
    start, strides = tensor
    return start + sequence * strides[0] + token * strides[1] + head * strides[2]


@triton.jit
def _row(tensor, sequence, token, head, index, size):
    return load(_of_head(tensor, sequence, token, head) + index * tensor[1][3], index < size)


@triton.jit
def _in_state(tensor, sequence, head, row, column):
    start, strides = tensor
    start += sequence * strides[0] + head * strides[1]
    return start + row[:, None] * strides[2] + column[None, :] * strides[3]


@triton.jit(do_not_specialize=["tokens"])
def advance(
    inputs,
    states,
    output,
    tokens,
    sizes,
    scale,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Keeps some columns of one head's state in registers, and takes them through every token.

    Without an `EPSILON`, queries and keys are used as they are.
    """
    query, key, value, log_decay, beta = inputs
    heads, group_size, key_size, value_size = sizes
    tiles = tl.cdiv(value_size, COLUMNS)
    sequence, head = program() // tiles // heads, program() // tiles % heads
    row = tl.arange(0, ROWS).to(tl.int64)
    column = program() % tiles * COLUMNS + tl.arange(0, COLUMNS)
    mask = (row[:, None] < key_size) & (column[None, :] < value_size)
    in_memory = _in_state(states, sequence, head, row, column)
    state = load(in_memory, mask)
    for token in range(tl.cast(tokens, tl.int64)):
        q = _row(query, sequence, token, head // group_size, row, key_size)
        k = _row(key, sequence, token, head // group_size, row, key_size)
        v = _row(value, sequence, token, head, column, value_size)
        if EPSILON is not None:
            q *= tl.rsqrt(tl.sum(q * q) + EPSILON)
            k *= tl.rsqrt(tl.sum(k * k) + EPSILON)
        state *= tl.exp(load(_of_head(log_decay, sequence, token, head), True))
        rate = load(_of_head(beta, sequence, token, head), True)
        change = (v - tl.sum(k[:, None] * state, 0)) * rate
        state = tl.where(row[:, None] < key_size, state + k[:, None] * change[None, :], 0.0)
        at = ((sequence * tokens + token) * heads + head) * value_size + column
        store(output + at, tl.sum(q[:, None] * state, 0) * scale, column < value_size)
    tl.store(in_memory, state, mask)
